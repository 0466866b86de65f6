"""The agent's feed, which also keeps its session in the ledger."""

from functools import partial

from stepwire.channel.connection import Connection
from stepwire.errors import LedgerUnavailable
from stepwire.fold.conversation import Update
from stepwire.ledger import Ledger
from stepwire.sessions.feeds import losses
from stepwire.sessions.feeds.buffer import FoldBuffer
from stepwire.sessions.feeds.feed import Feed
from stepwire.sessions.feeds.saver import Saver
from stepwire.wire.events import Closing, RunEnd, RunStart
from stepwire.wire.history import SAVED
from stepwire.wire.message import Message
from stepwire.wire.references import File

_MAX_BACKLOG = 100
"""Past this many messages, the end of any step saves: a cold worker reads little of a long run."""


class SavedFeed(Feed):
    def __init__(self, connection: Connection, name: str, ledger: Ledger, saver: Saver) -> None:
        super().__init__(connection, name, partial(ledger.turns.page, name))
        self.ledger = ledger
        self._saver = saver
        self._next_save_at = _MAX_BACKLOG
        self._is_retired = False
        self._reported = ""

    async def save(self) -> bool:
        """Copy what has settled to the ledger. False if that has to wait for an outage to end."""
        if self._mirror.backlog:
            return await self._saver.save(self.name, self.write_settled)
        await self._report_saved()  # whoever saved it may have died before it could
        return True

    async def keep(self, file: File) -> None:
        """Store a file, or else go on trying in the background."""
        write = partial(self.ledger.files.put, self.name, file, as_of=self._mirror.last_serial)
        await self._saver.save(self.name, write)

    async def write_settled(self) -> None:
        """One attempt at `save`."""
        await self._consult_ledger()
        if not await self._append():
            await self.reload()  # the ledger has gone back in time, as after a restore
            if not (await self._append() or self._is_retired):
                raise LedgerUnavailable(f"The ledger keeps losing session {self.name}.")
        await self._report_saved()

    async def detach(self) -> None:
        self._is_retired = True
        await super().detach()

    async def reload(self) -> None:
        # A save may outlast the feed, and attaching then would take the channel from its successor.
        if not self._is_retired:
            await super().reload()

    async def _append(self) -> bool:
        entries = await self._settled()  # on hosted Ably this waits for late messages
        mirror = self._mirror
        if entries:
            if not await self.ledger.turns.append(self.name, mirror.saved_through, entries):
                return False
            mirror.mark_saved(entries[-1].message.serial)
        self._next_save_at = mirror.backlog + _MAX_BACKLOG
        return True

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
        if self._mirror.backlog or self._is_doubted:
            return self._mirror.saved_through
        return self.conversation.state.last_serial

    def _end_lost(self, starts: list[RunStart], missed_ends: list[RunEnd]) -> None:
        async def write() -> None:
            if not self._is_retired:
                await losses.end_on_channel(self, starts, missed_ends)
                await self.write_settled()

        self._saver.start(self.name, write)

    def _new_mirror(self, saved_through: str = "") -> FoldBuffer:
        return FoldBuffer(keeps_unsaved=True, saved_through=saved_through)

    def _notify(self, update: Update | None) -> None:
        super()._notify(update)
        backlog = self._mirror.backlog
        if backlog >= self._next_save_at and update and isinstance(update.event, Closing):
            self._next_save_at = backlog + _MAX_BACKLOG
            self._saver.start(self.name, self.write_settled)
