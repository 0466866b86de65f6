"""The signal that tells running work to stop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager


class AbortSignal:
    """A signal to stop, which fires once. `aborted` may be read from any thread."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._fired = asyncio.Event()
        self._callbacks: list[Callable[[], None]] = []

    @property
    def aborted(self) -> bool:
        return self.reason is not None

    def abort(self, reason: str = "cancelled") -> None:
        if self.reason is None:
            self.reason = reason
            self._fired.set()
            for callback in tuple(self._callbacks):
                callback()

    async def wait(self) -> None:
        """Return once the signal has fired."""
        await self._fired.wait()

    @contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        """Within the block, call `callback` when the signal fires, or at once if it has."""
        self._callbacks.append(callback)
        try:
            if self.aborted:
                callback()
            yield
        finally:
            self._callbacks.remove(callback)

    @asynccontextmanager
    async def interrupting(self, grace: float = 0) -> AsyncIterator[None]:
        """Cancel the block `grace` seconds after the signal fires, and carry on below it."""
        deadline, clock = asyncio.timeout(None), asyncio.get_running_loop().time
        try:
            async with deadline:
                with self.calling(lambda: deadline.reschedule(clock() + grace)):
                    yield
        except TimeoutError:
            if not deadline.expired():
                raise
