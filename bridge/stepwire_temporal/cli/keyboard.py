"""The lines that the user types, or pipes in."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable

from prompt_toolkit import PromptSession

Ask = Callable[[str], Awaitable[str]]
"""Shows a prompt and gives the line that answers it. Raises EOFError when there are no more."""


def keyboard() -> Ask:
    return _typed() if sys.stdin.isatty() and sys.stdout.isatty() else _piped()


def _typed() -> Ask:
    session = PromptSession[str]()

    async def ask(prompt: str) -> str:
        try:
            return await session.prompt_async(prompt, handle_sigint=False)
        except KeyboardInterrupt:
            raise EOFError from None

    return ask


def _piped() -> Ask:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def read() -> None:
        # Not `sys.stdin`: the interpreter cannot exit while a thread is blocked on that.
        with os.fdopen(os.dup(0), encoding="utf-8-sig", errors="replace") as source:
            for line in source:
                loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read, daemon=True).start()

    async def ask(prompt: str) -> str:
        if not (line := await lines.get()):
            raise EOFError
        return line

    return ask
