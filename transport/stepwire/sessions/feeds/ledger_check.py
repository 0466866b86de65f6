"""Making sure that all the processes of a deployment have one ledger, with every deletion made.

The channel service is the one thing that they are sure to share. So one channel there holds marks
that name the ledger in use, and another lists deletions, for a ledger that missed some, as a backup
has. No client's token opens either.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import NamedTuple

from stepwire.channel.link import Link
from stepwire.errors import ChannelUnavailable, ConfigurationError, Refused, StepwireError
from stepwire.ledger import Ledger
from stepwire.wire.identity import AGENT_ID, LEDGER_PREFIX
from stepwire.wire.message import Message

log = logging.getLogger(__name__)

_MARK = "stepwire-ledger"
_WAIT = 2.0
_INTERVAL, _RETRY_INTERVAL = 30.0, 1.0
# Hosted Ably keeps a message for a day or more, but for two minutes if it gives it no serial.
_RENEWAL, _RENEWAL_WITHOUT_SERIAL = 6 * 3600, 45
# A mark's rank has a bit for each sign that its ledger is the real one. That of a replacement
# also holds the time at which it was made, which beats them all.
_HAS_TURNS, _OF_WORKER, _WAS_IN_USE, _LOWEST_RANK = 8, 4, 2, 1

_DELETIONS = f"{LEDGER_PREFIX}deletions"
_DELETION = "stepwire-deleted"
_OVERLAP_MS = 60_000  # servers' clocks differ, so a message may be stamped before an earlier one


class WrongLedger(ConfigurationError):
    """Another ledger is in use. A note says where, since callers may see the message."""


class _Mark(NamedTuple):
    """A process's statement of which ledger it has."""

    id: str
    place: str
    rank: int
    message: Message

    @property
    def is_aging(self) -> bool:
        age = time.time() - self.message.timestamp / 1000
        return age > (_RENEWAL if self.message.serial else _RENEWAL_WITHOUT_SERIAL)


class LedgerCheck:
    """Compares a process's ledger with the one that the marks name.

    The mark of the highest rank wins and, among equals, the first.
    """

    def __init__(self, ledger: Ledger, name: str, link: Callable[[], Awaitable[Link]]) -> None:
        self.serves = False
        """Whether this process serves turns. Only such a one marks its ledger as the one in use."""
        self.is_worker = False
        self.is_confirmed = False
        self.refusal: WrongLedger | None = None
        self._refused = asyncio.Event()
        self._ledger = ledger
        self._channel = f"{LEDGER_PREFIX}name:{name}"
        self._link = link
        self._rank = 0
        self._marks: list[_Mark] = []
        self._has_waited = False
        self._verifying = asyncio.Lock()
        self._checking: asyncio.Task[StepwireError | None] | None = None
        self._watching: asyncio.Task[None] | None = None

    async def verify(self) -> None:
        """Raise if another ledger is in use, or if an outage hides which one is."""
        async with self._verifying:
            try:
                await self._compare()
            except Refused as error:
                raise ConfigurationError(
                    f"The key must allow publish and history on {LEDGER_PREFIX}*: {error}"
                ) from None
        if self.is_confirmed and self.serves:
            await repeat_deletions(await self._link(), self._ledger)

    async def require(self, *, afresh: bool = False) -> None:
        """Raise if another ledger is known to be in use. An outage delays this little, and once."""
        self.watch()
        if afresh or not (self._has_waited or self.is_confirmed):
            await asyncio.wait([checking := self._start_check()], timeout=_WAIT)
            failure = checking.result() if checking.done() and not checking.cancelled() else None
            self._has_waited = not isinstance(failure, ChannelUnavailable)
        if self.refusal:
            raise self.refusal.with_traceback(None)

    def watch(self) -> None:
        """From now on, verify at intervals, and finish the deletions that wait for a vacuum."""
        self._watching = self._watching or asyncio.create_task(self._watch())

    @asynccontextmanager
    async def enforced(self, stop: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """On a refusal, call `stop`, which must end the block. The block then raises it."""
        refusal = None

        async def stop_when_refused() -> None:
            nonlocal refusal
            while not (refusal := self.refusal):
                await self._refused.wait()
            await stop()

        stopping = asyncio.create_task(stop_when_refused())
        try:
            yield
        finally:
            stopping.cancel()
        if refusal:
            raise refusal.with_traceback(None)

    async def replace(self) -> str | None:
        """Make ours the ledger in use. Returns where the one that it replaces is, if any."""
        own_id = await self._ledger.metadata.make_id()
        winner = await self._winner()
        replaced = winner if winner and winner.id != own_id else None
        if replaced or not winner:
            rank = max(int(time.time()), replaced.rank + 1 if replaced else 0)
            await self._mark(own_id, rank | _HAS_TURNS | _OF_WORKER | _WAS_IN_USE | _LOWEST_RANK)
        await self.verify()
        await repeat_deletions(await self._link(), self._ledger)
        return replaced.place if replaced else None

    async def close(self) -> None:
        if self._watching and self.serves and not (self.is_confirmed or self.refusal):
            # A short program leaves its mark too.
            await asyncio.wait([self._start_check()], timeout=_WAIT)
        for task in (self._watching, self._checking):
            if task:
                task.cancel()

    async def _compare(self) -> None:
        winner = await self._winner()
        own_id = await self._ledger.metadata.id()
        if self.serves and not self.refusal and (rank := await self._rank_due(winner, own_id)):
            own_id = await self._ledger.metadata.make_id()
            winner = await self._mark(own_id, rank)
        self.is_confirmed = winner is not None and winner.id == own_id
        if winner and self.is_confirmed:
            self.refusal, self._rank = None, winner.rank | _WAS_IN_USE
            self._refused.clear()
        elif winner:
            self.refusal = self._wrong_ledger(winner)
            self._refused.set()
        if self.refusal:  # it stands even if the channel has lost its marks since
            raise self.refusal.with_traceback(None)

    async def _rank_due(self, winner: _Mark | None, own_id: str | None) -> int | None:
        """The rank of the mark that this process should publish now, if any."""
        has_turns = await self._ledger.metadata.has_turns()
        rank = _LOWEST_RANK | _OF_WORKER * self.is_worker | _HAS_TURNS * has_turns
        if winner and winner.id == own_id:
            newest = [mark for mark in self._marks if mark.id == own_id][-1]
            rank |= winner.rank
            return rank | _WAS_IN_USE if rank > winner.rank or newest.is_aging else None
        # The channel may have lost our mark while we ran, and a newcomer taken its place.
        rank = max(rank, self._rank)
        return rank if winner is None or rank > winner.rank else None

    async def _winner(self) -> _Mark | None:
        link = await self._link()
        if self._marks:
            async with aclosing(link.history(self._channel, page_size=1)) as newest_first:
                if await anext(newest_first, None) != self._marks[-1].message:
                    self._marks = []
        if not self._marks:
            found = [_read(message) async for message in link.history(self._channel)]
            self._marks = [mark for mark in reversed(found) if mark]
        return max(self._marks, key=lambda mark: mark.rank, default=None)

    async def _mark(self, ledger_id: str, rank: int) -> _Mark | None:
        """Publish a mark, and give the one that wins after it."""
        data = {"id": ledger_id, "place": self._ledger.database.description, "rank": rank}
        await (await self._link()).publish(self._channel, [Message(name=_MARK, data=data)])
        return await self._winner()

    def _start_check(self) -> asyncio.Task[StepwireError | None]:
        async def check() -> StepwireError | None:
            was_refused = self.refusal
            try:
                await self.verify()
            except StepwireError as error:
                if error is self.refusal and self.serves and not was_refused:
                    log.error("%s", " ".join([str(error), *error.__notes__]))
                return error
            return None

        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(check())
        return self._checking

    async def _watch(self) -> None:
        while True:
            is_known = self.is_confirmed or self.refusal or (self._has_waited and not self.serves)
            await asyncio.sleep(_INTERVAL if is_known else _RETRY_INTERVAL)
            await asyncio.wait([self._start_check()])
            if self.is_confirmed and self.serves:
                try:
                    await self._ledger.vacuum_if_due()
                except StepwireError as error:
                    log.warning("Could not clear the ledger's file of deleted text yet. %s", error)

    def _wrong_ledger(self, winner: _Mark) -> WrongLedger:
        error = WrongLedger(
            "The processes on this channel service have different ledgers. "
            "Give them all the same STEPWIRE_LEDGER."
        )
        error.add_note(
            f"This one has {self._ledger.database.description}, and others use {winner.place}. "
            "Keep the one that holds your conversations. If that is this one, run "
            "`stepwire use-ledger` here. For a separate app, set STEPWIRE_LEDGER_NAME."
        )
        return error


def _read(message: Message) -> _Mark | None:
    match message:
        case Message(data={"id": str(ledger_id), "place": str(place), "rank": int(rank)}):
            if (message.name, message.client_id) == (_MARK, AGENT_ID):
                return _Mark(ledger_id, place, rank, message)
    return None


async def announce_deletion(link: Link, session: str, through: str) -> None:
    data = {"session": session, "through": through}
    await link.publish(_DELETIONS, [Message(name=_DELETION, data=data)])


async def repeat_deletions(link: Link, ledger: Ledger) -> None:
    """Carry out the deletions that were announced since the ledger last did so."""
    async with aclosing(link.history(_DELETIONS, page_size=1)) as newest_first:
        newest = await anext(newest_first, None)
    if newest is None or newest.timestamp <= (done := await ledger.metadata.deletions_through()):
        return
    deletions: dict[str, str] = {}
    async with aclosing(link.history(_DELETIONS)) as newest_first:
        async for message in newest_first:
            if message.timestamp < done - _OVERLAP_MS:
                break
            match message.data:
                case {"session": str(session), "through": str(through)}:
                    if (message.name, message.client_id) == (_DELETION, AGENT_ID):
                        deletions[session] = max(through, deletions.get(session, ""))
    had_missed_any = await ledger.repeat_erasures(deletions)
    await ledger.metadata.note_deletions_through(newest.timestamp)
    if had_missed_any:
        await ledger.purge()
