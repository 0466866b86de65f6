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

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def prepare() -> None:
    """Call before the slow imports, so that a stop that comes during them is a clean one too."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(0))


def run_until_stopped(server: Coroutine[Any, Any, None]) -> None:
    """The first signal cancels `server`, which drains. A second one exits at once."""
    # Does nothing if the app has set up logging of its own.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")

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
