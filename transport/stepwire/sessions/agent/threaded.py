"""Reading a source that may block, such as a sync SDK's stream, without holding up the loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


class Threaded(AsyncIterator[T]):
    """Takes each item, and finally closes the source, in one thread of its own."""

    def __init__(self, source: Iterable[T]) -> None:
        self._source = source
        self._items = iter(source)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="stepwire-source")
        self._context = copy_context()

    async def __anext__(self) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._context.run, self._take))

    async def aclose(self) -> None:
        """Does not wait: a source that is blocked can be closed only once it returns."""
        if close := getattr(self._source, "close", None):
            self._thread.submit(self._context.run, close)
        self._thread.shutdown(wait=False)

    def _take(self) -> T:
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None
