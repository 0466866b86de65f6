"""Attachments and large values. A file is found only through the session that it was stored in."""

from collections.abc import Iterable

from sqlalchemy import Connection, select

from stepwire.ledger.database import Database
from stepwire.ledger.schema import files
from stepwire.ledger.turns import Turns
from stepwire.wire.references import File


class Files:
    def __init__(self, database: Database, turns: Turns) -> None:
        self._database = database
        self._turns = turns

    async def put(self, session: str, file: File, *, as_of: str = "") -> None:
        """Store a file, unless the session was erased after the message with serial `as_of`."""

        def write(connection: Connection) -> None:
            if as_of and self._turns.was_erased(connection, session, as_of):
                return
            body = self._database.seal(file.media_type.encode() + b"\n" + file.content, session)
            row = self._database.insert(files).values(session=session, id=file.id, body=body)
            connection.execute(row.on_conflict_do_nothing())

        await self._database.run(write)

    async def get(self, session: str, file_id: str) -> File | None:
        return await self._database.run(lambda connection: self._read(connection, session, file_id))

    async def get_until(self, session: str, ids: Iterable[str], max_bytes: int) -> dict[str, File]:
        """The files that exist, by id, in the order given and for as long as they fit."""

        def read(connection: Connection) -> dict[str, File]:
            found, room = {}, max_bytes
            for file_id in ids:
                if file := self._read(connection, session, file_id):
                    if (room := room - len(file.content)) < 0:
                        break
                    found[file_id] = file
            return found

        return await self._database.run(read)

    async def ids(self, session: str) -> list[str]:
        query = select(files.c.id).where(files.c.session == session).order_by(files.c.id)
        return await self._database.run(lambda connection: [*connection.scalars(query)])

    def _read(self, connection: Connection, session: str, file_id: str) -> File | None:
        query = select(files.c.body).where(files.c.session == session, files.c.id == file_id)
        if (stored := connection.scalar(query)) is None:
            return None
        media_type, _, content = self._database.unseal(stored, session).partition(b"\n")
        return File(content, media_type.decode())
