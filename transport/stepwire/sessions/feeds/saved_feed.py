"""The agent's feed, which also keeps its session in the ledger."""

from functools import partial

from stepwire.channel.connection import Connection
from stepwire.errors import LedgerUnavailable
from stepwire.fold.conversation import Update
from stepwire.ledger import Ledger
from stepwire.sessions.feeds.feed import Feed
from stepwire.sessions.feeds.mirror import Mirror
from stepwire.sessions.feeds.saver import Saver
from stepwire.wire.events import Closing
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

    async def save(self) -> bool:
        """Copy what has settled to the ledger. False if that has to wait for an outage to end."""
        return not self._mirror.backlog or await self._saver.save(self.name, self.write_settled)

    async def keep(self, file: File) -> None:
        """Store a file, or else go on trying in the background."""
        conversation = self.conversation

        async def write() -> None:
            if self.conversation is conversation or self._mirror.first_serial:  # not deleted
                await self.ledger.files.put(self.name, file)

        await self._saver.save(self.name, write)

    async def write_settled(self) -> None:
        """One attempt at `save`."""
        await self._consult_ledger()
        if not await self._append():
            await self.reload()  # the ledger has gone back in time, as after a restore
            if not (await self._append() or self._is_retired):
                raise LedgerUnavailable(f"The ledger keeps losing session {self.name}.")

    async def detach(self) -> None:
        self._is_retired = True
        await super().detach()

    async def reload(self) -> None:
        # A save may outlast the feed, and attaching then would take the channel from its successor.
        if not self._is_retired:
            await super().reload()

    async def _append(self) -> bool:
        mirror = self._mirror
        if entries := mirror.settled():
            if not await self.ledger.turns.append(self.name, mirror.saved_through, entries):
                return False
            mirror.mark_saved(entries[-1].message.serial)
        self._next_save_at = mirror.backlog + _MAX_BACKLOG
        return True

    def _new_mirror(self, saved_through: str = "") -> Mirror:
        return Mirror(keeps_unsaved=True, saved_through=saved_through)

    def _notify(self, update: Update | None) -> None:
        super()._notify(update)
        backlog = self._mirror.backlog
        if backlog >= self._next_save_at and update and isinstance(update.event, Closing):
            self._next_save_at = backlog + _MAX_BACKLOG
            self._saver.start(self.name, self.write_settled)
