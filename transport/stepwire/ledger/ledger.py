"""The ledger, put together."""

from collections.abc import Mapping
from functools import partial

from sqlalchemy import Connection, delete

from stepwire.encryption import Keyring
from stepwire.ledger import schema
from stepwire.ledger.database import Database
from stepwire.ledger.files import Files
from stepwire.ledger.marks import Marks
from stepwire.ledger.records import Records
from stepwire.ledger.turns import Turns

_ERASURES_PER_TRANSACTION = 100


class Ledger:
    """Connects and migrates on first use. With no `url`, it is a file in the working directory.

    Every method raises `LedgerUnavailable` when trying again may work.
    """

    def __init__(self, url: str | None = None, keyring: Keyring | None = None) -> None:
        self.database = Database(url, keyring)
        self.turns = Turns(self.database)
        self.files = Files(self.database, self.turns)
        self.records = Records(self.database)
        self.marks = Marks(self.database, self.records)

    async def check(self) -> None:
        """Raise unless the ledger can be used."""
        await self.database.run(lambda connection: connection.exec_driver_sql("SELECT 1").all())

    async def check_keys(self) -> None:
        """Raise unless we hold the key of whoever last checked. Then leave a mark with ours."""
        await self.records.get(*schema.KEY_MARK)
        await self.records.put(*schema.KEY_MARK, True)

    async def erase(self, session: str, *, through: str = "") -> None:
        """Delete all that the ledger holds of a session, and never take in older messages again."""

        def erase(connection: Connection) -> None:
            self.turns.drop(connection, session, max(through, self.turns.lock(connection, session)))
            _delete_values(connection, session)

        await self.database.run(erase)

    async def purge(self) -> None:
        """After erasing: take the deleted text out of the database's files."""
        await self.database.purge()

    async def erase_turns(self, session: str, *, through: str) -> None:
        """Delete the messages up to a serial, and never take them in again."""
        await self.database.run(partial(self.turns.drop, session=session, through=through))

    async def repeat_erasures(self, erasures: Mapping[str, str]) -> bool:
        """Erase each session through a serial. Returns whether any was still to be erased."""

        def erase(connection: Connection, sessions: list[str]) -> int:
            missed = 0
            for session in sessions:
                if self.turns.lock(connection, session) < erasures[session]:
                    missed += _delete_values(connection, session)  # none can be from after it
                missed += self.turns.drop(connection, session, erasures[session])
            return missed

        names, missed = sorted(erasures), 0  # processes that lock in one order cannot deadlock
        for start in range(0, len(names), _ERASURES_PER_TRANSACTION):
            batch = names[start : start + _ERASURES_PER_TRANSACTION]
            missed += await self.database.run(partial(erase, sessions=batch))
        return missed > 0

    async def close(self) -> None:
        await self.database.close()


def _delete_values(connection: Connection, session: str) -> int:
    return sum(
        connection.execute(delete(table).where(table.c.session == session)).rowcount
        for table in (schema.files, schema.records)
    )
