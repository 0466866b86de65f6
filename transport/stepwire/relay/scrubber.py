"""Clearing a store's files of deleted text, as soon after a deletion as the cost allows."""

import asyncio
import logging
import time
from contextlib import suppress

from stepwire.relay.stores.base import Store

logger = logging.getLogger("stepwire.relay")

_QUICK_S = 2.0
_PAUSE_FACTOR = 20
_CHECK_S = 60.0


class Scrubber:
    """A scrub rewrites the whole store, so deletions share one, and a slow one earns a pause."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._requested = asyncio.Event()
        self._next_finished = asyncio.Event()
        self._is_pausing = False

    async def request(self) -> None:
        """Ask for a scrub, and wait for it if it is quick."""
        self._requested.set()
        if not self._is_pausing:
            await _wait(self._next_finished, _QUICK_S)

    async def run(self) -> None:
        """It also looks unasked, for a scrub that failed or that a dead relay left undone."""
        while True:
            self._requested.clear()
            finished, self._next_finished = self._next_finished, asyncio.Event()
            began = time.monotonic()
            try:
                await self._store.scrub()
            except Exception as error:
                logger.error("Could not clear the store's files of deleted text yet: %s", error)
            finished.set()
            if (seconds := time.monotonic() - began) > _QUICK_S:
                self._is_pausing = True
                await asyncio.sleep(seconds * _PAUSE_FACTOR)
                self._is_pausing = False
            await _wait(self._requested, _CHECK_S)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
