"""What a ledger knows of itself. None of it is sealed, so it outlasts any encryption key."""

from uuid import uuid4

from sqlalchemy import Connection, select

from stepwire.ledger.database import Database
from stepwire.ledger.records import Records
from stepwire.ledger.schema import OWN_SESSION, records, segments

_ID, _DELETIONS = "id", "deletions"


class Marks:
    def __init__(self, database: Database, records: Records) -> None:
        self._database = database
        self._records = records

    async def id(self) -> str | None:
        """The ledger's id, once it has one. Asking creates no file."""
        return None if self._database.is_absent else await self._read(_ID)

    async def make_id(self) -> str:
        """The ledger's id, which is made now if it has none."""
        if not (known := await self._read(_ID)):
            made = await self._records.put_if_absent(OWN_SESSION, _ID, "", None, owner=uuid4().hex)
            known = str(made.owner)
        return known

    async def is_unused(self) -> bool:
        """Whether it has no id and no turn."""
        any_turn = select(segments.c.serial).limit(1)
        return self._database.is_absent or not (
            await self.id() or await self._database.run(lambda db: db.scalar(any_turn))
        )

    async def deletions_through(self) -> int:
        """When, in Unix ms, the newest deletion that it has carried out was announced."""
        return int(await self._read(_DELETIONS) or 0)

    async def note_deletions_through(self, timestamp: int) -> None:
        await self._records.claim(OWN_SESSION, _DELETIONS, f"{timestamp:016d}")

    async def _read(self, kind: str) -> str | None:
        def read(connection: Connection) -> str | None:
            query = select(records.c.owner).filter_by(session=OWN_SESSION, kind=kind, key="")
            owner: str | None = connection.scalar(query)
            return owner

        return await self._database.run(read)
