"""Writes to the ledger that outlast its outages, and that nobody has to wait long for."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from stepwire.errors import StepwireError

log = logging.getLogger(__name__)

Write = Callable[[], Awaitable[None]]

_WAIT, _REPORT_WAIT = 5.0, 1.0
_FIRST_RETRY, _LAST_RETRY = 0.25, 10.0


class Saver:
    """Repeats each write until it works, for as long as the process lives."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._failing: set[object] = set()

    def start(self, session: str, write: Write, *, quiet: bool = False) -> asyncio.Future[bool]:
        """Gives whether the first try worked. `write` must be safe to repeat."""
        first_try: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._insist(session, write, first_try, quiet))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return first_try

    async def save(self, session: str, write: Write) -> bool:
        """Whether `write` has worked by now. If not, it goes on in the background."""
        first_try = self.start(session, write)
        await asyncio.wait([first_try], timeout=_WAIT)
        return first_try.done() and first_try.result()

    async def report(self, session: str, write: Write) -> None:
        """Like `save`, for a write whose delay loses nothing."""
        await asyncio.wait([self.start(session, write, quiet=True)], timeout=_REPORT_WAIT)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _insist(
        self, session: str, write: Write, first_try: asyncio.Future[bool], quiet: bool
    ) -> None:
        try:
            await write()
        except StepwireError as error:
            if not quiet:
                message = "Could not save session %s yet, and will keep trying. %s"
                log.error(message, session, error, extra={"session": session})
            first_try.set_result(False)
        else:
            first_try.set_result(True)
            return
        if write in self._failing:
            return
        self._failing.add(write)
        pause = _FIRST_RETRY
        while write in self._failing:
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LAST_RETRY)
            try:
                await write()
            except StepwireError:
                continue
            self._failing.remove(write)
