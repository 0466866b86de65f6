"""Running a server until it is told to stop."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import uvloop

from stepwire_temporal.cli.terminal import inert

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(super().format(record))  # errors quote what users and models wrote

    def formatException(self, exc_info: Any) -> str:
        # A provider's failure is no bug, and our frames would only bury its message.
        if getattr(exc_info[1], "type", None) == "ModelError":
            return str(exc_info[1])
        return super().formatException(exc_info)


def prepare() -> None:
    """Call before the slow imports, so that a stop that comes during them is a clean one too."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(0))


def run_until_stopped(server: Coroutine[Any, Any, None]) -> None:
    """The first signal cancels `server`, which drains. A second one exits at once."""
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])  # does nothing if the app has set up its own logging

    async def supervise() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(server)

        def drain() -> None:
            task.cancel()
            for number in _STOP_SIGNALS:
                loop.add_signal_handler(number, os._exit, 128 + number)

        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, drain)
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(supervise())


async def announce(service: AbstractAsyncContextManager[None], line: str) -> None:
    """Run one service, and print `line` when it is ready."""
    async with service:
        print(line, flush=True)
        await asyncio.Future()
