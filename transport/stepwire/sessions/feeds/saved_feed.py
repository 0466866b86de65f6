"""The agent's feed, which also keeps its session in the ledger and reads files from it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import orjson

from stepwire.channel.connection import Connection
from stepwire.errors import LedgerUnavailable, Refused, StepwireError
from stepwire.fold.conversation import Update
from stepwire.ledger import Ledger
from stepwire.ledger.conversations import Summary
from stepwire.sessions.feeds import losses
from stepwire.sessions.feeds.feed import CROSSING_TIME, backoff
from stepwire.sessions.feeds.summary import summarize
from stepwire.sessions.feeds.windowed_feed import WindowedFeed
from stepwire.wire.events import Closing, RunEnd, RunStart
from stepwire.wire.identity import CHILD_PREFIX
from stepwire.wire.message import SAVED, Entry, Message
from stepwire.wire.values import File, referenced_id

log = logging.getLogger(__name__)

Write = Callable[[], Awaitable[None]]

_WAIT, _REPORT_WAIT = 5.0, 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0

_INDEX_DELAY = 0.2
"""Seconds after a run's start, so that the write does not compete with the model's request."""

_MAX_BACKLOG = 100
"""Past this many messages, the end of any step saves: a cold worker reads little of a long run."""


class Saver:
    """Writes to the ledger in the background. It repeats each until that works."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._failing: set[object] = set()

    @property
    def is_failing(self) -> bool:
        return bool(self._failing)

    def start(self, session: str, write: Write, *, quiet: bool = False) -> asyncio.Future[bool]:
        """Gives whether the first try worked. `write` must be safe to repeat."""
        first_try: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._repeat(session, write, first_try, quiet))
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

    async def _repeat(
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
        for pause in backoff(_FIRST_PAUSE, _LONGEST_PAUSE):
            await asyncio.sleep(pause)
            with suppress(StepwireError):
                await write()
                break
        self._failing.remove(write)


class SavedFeed(WindowedFeed):
    """A feed that copies what has settled to the ledger, and ends the runs that were lost."""

    _shows_part = False  # a model would answer without the rest
    _may_lag = True

    def __init__(self, connection: Connection, name: str, ledger: Ledger, saver: Saver) -> None:
        super().__init__(connection, name, ledger)
        self._saver = saver
        self._next_save_at = _MAX_BACKLOG
        self._reported = ""
        self._indexed_through = ""

    @property
    def is_outgrown(self) -> bool:
        return super().is_outgrown and not self._saver.is_failing  # a new one needs the ledger

    async def save(self) -> bool:
        """Copy what has settled to the ledger. False if that has to wait for an outage to end."""
        if self._buffer.backlog:
            return await self._saver.save(self.name, self.write_settled)
        await self._report_saved()  # whoever saved it may have died before it could
        return True

    async def keep(self, file: File) -> None:
        """Store a file, or else go on trying in the background."""
        write = partial(self.ledger.files.put, self.name, file, as_of=self._buffer.last_serial)
        await self._saver.save(self.name, write)

    async def write_settled(self) -> None:
        """One attempt at `save`."""
        await self._consult_ledger()
        if not await self._append():
            await self.reload()  # the ledger has gone back in time, as after a restore
            if not (await self._append() or self._is_detached):
                raise LedgerUnavailable(f"The ledger keeps losing session {self.name}.")
        await self._report_saved()

    @property
    def unindexed(self) -> Summary | None:
        """Its summary, if this process has not stored that. A sub-agent's session has none."""
        if self._buffer.last_serial <= self._indexed_through or self._lacks_ledger:
            return None
        return None if self.name.startswith(CHILD_PREFIX) else summarize(self._buffer)

    async def index(self) -> None:
        """Bring the session's row in the index of conversations up to date."""
        if summary := self.unindexed:
            await self.ledger.conversations.put(self.name, summary)
            self._indexed_through = summary.serial

    def index_soon(self) -> None:
        """`index`, in the background and through any outage."""
        self._saver.start(self.name, self._index_after_delay, quiet=True)

    async def _index_after_delay(self) -> None:
        await asyncio.sleep(_INDEX_DELAY)
        if self._buffer.backlog:  # or else a save has written the row
            await self.index()

    async def index_if_new(self) -> None:
        """List a session from its first message on, though no worker may take that for a while."""
        if not self.conversation.runs_by_id:
            await self._saver.report(self.name, self.index)

    async def end_if_lost(self, run_id: str, invocation_id: str) -> None:
        """For a workflow that opened a run, and may be the only one left to know that it did."""

        def is_known() -> bool:
            run = self.conversation.runs_by_id.get(run_id)
            return bool(run and any(o.invocation_id == invocation_id for o in run.openings))

        if not is_known():
            await self.refresh()
        is_deleted = self.conversation.state.last_serial and not self._buffer.first_serial
        if not (is_known() or is_deleted):
            await self._publish_endings([RunStart(run_id=run_id, invocation_id=invocation_id)])

    async def reload(self) -> None:
        # A save may outlast the feed, and attaching then would take the channel from its successor.
        if not self._is_detached:
            await super().reload()

    async def _append(self) -> bool:
        entries = await self._settled()  # on hosted Ably this waits for late messages
        buffer = self._buffer
        if entries:
            write, summary = self.ledger.conversations.write, self.unindexed
            index = partial(write, session=self.name, summary=summary) if summary else None
            if not await self.ledger.turns.append(self.name, buffer.saved_through, entries, index):
                return False
            buffer.mark_saved(entries[-1].message.serial)
        self._next_save_at = buffer.backlog + _MAX_BACKLOG
        if snapshot := self._due_snapshot():
            put = partial(self.ledger.snapshots.put, self.name, snapshot, as_of=snapshot["through"])
            self._saver.start(self.name, put, quiet=True)
        return True

    async def _settled(self) -> list[Entry]:
        """What can be saved. The ledger only grows, so nothing earlier may be yet to come."""
        if self.enforces_rules or not self._buffer.backlog:
            return self._buffer.settled()
        through = self.conversation.state.last_serial
        await asyncio.sleep(CROSSING_TIME)
        await self._read_again(await self._connection.link(), self._buffer.saved_through)
        return [entry for entry in self._buffer.settled() if entry.message.serial <= through]

    async def _report_saved(self) -> None:
        """Tell the relay how far the ledger goes: its retention removes nothing past that."""
        if self.enforces_rules and self._saved_through > self._reported:
            await self._saver.report(self.name, self._send_report)

    async def _send_report(self) -> None:
        serial, link = self._saved_through, await self._connection.link()
        await link.publish(self.name, [Message(name=SAVED, data=serial, ephemeral=True)])
        self._reported = serial

    @property
    def _saved_through(self) -> str:
        """With no backlog, all that follows the ledger's last message did not count."""
        if self._buffer.backlog or self._lacks_ledger:
            return self._buffer.saved_through
        return self.conversation.state.last_serial

    def _end_lost(self, starts: list[RunStart], missed_ends: list[RunEnd]) -> None:
        async def write() -> None:
            if not self._is_detached:
                await self._publish_endings(starts, missed_ends)
                await self.write_settled()

        self._saver.start(self.name, write)

    async def _publish_endings(
        self, starts: Sequence[RunStart], missed_ends: Sequence[RunEnd] = ()
    ) -> None:
        """Safe to repeat, and for several processes to do at once."""
        for end in missed_ends:
            with suppress(Refused):
                await self.publish(losses.repeat_of(end))
        for start in starts:
            for batch in losses.closing_batches(self.conversation, start):
                with suppress(Refused):
                    await self.publish(*batch)

    async def _fold_held(self) -> None:
        if self._is_detached:
            return
        try:
            await self._recall_while(lambda: False)
        except StepwireError as error:
            log.warning("Session %s waits for its older turns. %s", self.name, error)
            raise

    def _notify(self, update: Update | None) -> None:
        super()._notify(update)
        if len(self._buffer.held) == 1:
            self._saver.start(self.name, self._fold_held, quiet=True)
        backlog = self._buffer.backlog
        # Not while it folds a history, or each save would have that read again.
        is_due = backlog >= self._next_save_at and not self._syncing.locked()
        if is_due and update and isinstance(update.event, Closing):
            self._next_save_at = backlog + _MAX_BACKLOG
            self._saver.start(self.name, self.write_settled)


async def resolve_value(feed: SavedFeed, value: Any) -> Any:
    """`value` or, if that is a reference, what it stands for."""
    if (file_id := referenced_id(value)) is None:
        return value

    async def read() -> File:
        if file := await feed.ledger.files.get(feed.name, file_id):
            return file
        raise LedgerUnavailable(
            "The ledger lacks a large value. Every worker and gateway needs the same "
            "STEPWIRE_LEDGER."
        )

    return orjson.loads((await feed.with_retries(read)).content)
