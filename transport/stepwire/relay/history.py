"""Reading a channel's messages from the store."""

from collections.abc import AsyncIterator

from stepwire.relay.limits import MAX_PAGE
from stepwire.relay.records import (
    END,
    START,
    PageBreak,
    PublishRecord,
    StoredMessage,
    parse_position,
    position_text,
)
from stepwire.relay.stores.base import Store

_SCAN = 500


class HistoryReader:
    """A reader of one channel. Stored messages lag the log by a few appends, which it applies."""

    def __init__(self, store: Store, channel: str) -> None:
        self._store = store
        self._channel = channel

    async def page(
        self, above: str, below: str, limit: int, *, backwards: bool, whole_turns: bool = False
    ) -> tuple[list[StoredMessage], bool]:
        """Up to `limit` messages, and whether more follow. `whole_turns` bends the limit."""
        tip = await self._store.tip(self._channel)
        found = await self._read(above, below, limit + 1, backwards)
        if whole_turns and len(found) > limit:
            limit = await self._align(found, above, limit)
        return await self._up_to_date(found[:limit], tip.settled, tip.head), len(found) > limit

    async def latest(self, serial: str) -> StoredMessage | None:
        tip = await self._store.tip(self._channel)
        if (stored := await self.stored(serial)) is None:
            return None
        return (await self._up_to_date([stored], tip.settled, tip.head))[0]

    async def stored(self, serial: str) -> StoredMessage | None:
        """A message as it is stored. Any text may be given for its serial."""
        if parse_position(serial) is None:
            return None
        body = await self._store.message(self._channel, serial)
        return StoredMessage.load(body) if body else None

    async def scan(self, below: int = END, since: str = "") -> AsyncIterator[StoredMessage]:
        """The messages as they are stored, oldest first, from the serial `since` on."""
        above = position_text(parse_position(since) or START)
        while found := await self._read(above, position_text(below), _SCAN, backwards=False):
            for stored in found:
                if stored.message["serial"] >= since:
                    yield stored
            above = found[-1].message["serial"]

    async def log(self, above: int, below: int = END, limit: int = _SCAN) -> list[PublishRecord]:
        bodies = await self._store.records(self._channel, above, below, limit)
        return [PublishRecord.load(body) for body in bodies]

    async def log_backwards(self) -> AsyncIterator[PublishRecord]:
        below, limit = END, 16
        while bodies := await self._store.records(
            self._channel, START, below, limit, backwards=True
        ):
            for body in bodies:
                yield (record := PublishRecord.load(body))
            below, limit = record.position, _SCAN

    async def _align(self, found: list[StoredMessage], above: str, limit: int) -> int:
        """A page length that ends between turns. Extends `found` past it, if anything is older."""
        # In steps, so that the cost follows the length of a turn and not of the channel.
        while not (length := _page_length(found[:-1], limit, PageBreak.NEW_TURN)):
            if len(found) > MAX_PAGE:
                return _page_length(found[:-1], limit, PageBreak.AT_REST) or limit
            wanted = min(len(found), MAX_PAGE + 1 - len(found))
            older = await self._read(above, found[-1].message["serial"], wanted, backwards=True)
            if not older:
                return len(found)
            found += older
        return length

    async def _read(
        self, above: str, below: str, limit: int, backwards: bool
    ) -> list[StoredMessage]:
        bodies = await self._store.messages(self._channel, above, below, limit, backwards=backwards)
        return [StoredMessage.load(body) for body in bodies]

    async def _up_to_date(
        self, found: list[StoredMessage], settled: int, head: int
    ) -> list[StoredMessage]:
        if settled == head:
            return found
        by_serial = {stored.message["serial"]: stored for stored in found}
        for record in await self.log(settled, head + 1, limit=head - settled):
            change = record.messages[0]
            if stored := by_serial.get(change["serial"]):
                by_serial[change["serial"]] = stored.after(change)
        return list(by_serial.values())


def _page_length(newest_first: list[StoredMessage], limit: int, cut: PageBreak) -> int | None:
    """The longest page within the limit that ends at such a cut, or else the shortest past it."""
    lengths = [n for n, stored in enumerate(newest_first, 1) if stored.cut >= cut]
    return max((n for n in lengths if n <= limit), default=min(lengths, default=None))
