"""Removing what a relay has stored: turns that have expired, and the traces of deleted text."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from stepwire.fold.rules import COUNT, Rules
from stepwire.relay.history import HistoryReader
from stepwire.relay.records import LogTail, PageBreak, StoredMessage, position_text
from stepwire.relay.stores.base import Store
from stepwire.wire.events import Cancel, Malformed
from stepwire.wire.message import Message

logger = logging.getLogger("stepwire.relay")

_QUICK_S = 2.0
_PAUSE_FACTOR = 20
_CHECK_S = 60.0


@dataclass(slots=True)
class Expiry:
    """What may be removed from a channel."""

    boundary: str = ""
    """The start of the last turn before which everything may go."""
    is_total: bool = False
    """Whether that last turn may go too, unless its run is still open."""
    awaits_ledger: bool = False
    """Whether more could go if the ledger had it."""
    first_unsaved: str = ""
    """The first message that may go though the ledger lacks it."""


async def find_expiry(
    history: HistoryReader, tail: LogTail, cutoff: int, saved: str | None, unsaved_cutoff: int
) -> Expiry:
    """Read up to the first message that must stay.

    Args:
        cutoff: The position before which a message has expired.
        saved: The serial up to which the ledger has the channel, or None to go by age alone.
        unsaved_cutoff: The position before which a message no longer waits for the ledger.
    """
    expiry, rules = Expiry(), Rules()
    async for stored in history.scan():
        serial = stored.message["serial"]
        version = tail.open.get(serial, stored).version
        if stored.cut == PageBreak.NEW_TURN:
            expiry.boundary = serial
        if version >= position_text(cutoff):
            return expiry
        if saved is not None and _belongs_in_ledger(stored, rules) and serial > saved:
            if version >= position_text(unsaved_cutoff):
                expiry.awaits_ledger = True
                return expiry
            expiry.first_unsaved = expiry.first_unsaved or serial
    expiry.is_total = True
    return expiry


def _belongs_in_ledger(stored: StoredMessage, rules: Rules) -> bool:
    """The ledger takes what counts. Not knowing the turns that have expired, this errs to yes."""
    event, verdict = rules.apply(Message.from_ably(stored.message))
    if isinstance(event, Cancel):  # one that came too late is common, and no save follows it
        return verdict is COUNT
    return not isinstance(event, Malformed | None)


class StoreScrubber:
    """The task that clears a store's files. Deletions share a scrub; a slow one earns a pause."""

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
