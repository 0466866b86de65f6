"""The ledger, put together."""

from sqlalchemy import Connection, delete

from stepwire.encryption import Keyring
from stepwire.ledger import schema
from stepwire.ledger.database import Database
from stepwire.ledger.files import Files
from stepwire.ledger.records import Records
from stepwire.ledger.turns import Turns


class Ledger:
    """Connects and migrates on first use. With no `url`, it is a file in the working directory.

    Every method raises `LedgerUnavailable` when trying again may work.
    """

    def __init__(self, url: str | None = None, keyring: Keyring | None = None) -> None:
        self.database = Database(url, keyring)
        self.turns = Turns(self.database)
        self.files = Files(self.database)
        self.records = Records(self.database)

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
            self.turns.advance(
                connection, session, max(through, self.turns.lock(connection, session))
            )
            for table in (schema.segments, schema.files, schema.records):
                connection.execute(delete(table).where(table.c.session == session))

        await self.database.run(erase)

    async def close(self) -> None:
        await self.database.close()
