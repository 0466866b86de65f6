"""Each session's settled messages, and the files that they refer to.

Messages are stored in segments, which never span the start of a turn.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import orjson
from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, insert, select, update

from stepwire.errors import LimitExceeded
from stepwire.ledger.database import Database
from stepwire.ledger.schema import files, segments, sessions, starting_with
from stepwire.limits import Limits
from stepwire.wire.message import Entry, Message, Page
from stepwire.wire.values import File

_SEGMENTS_PER_READ = 16
_SEGMENTS_PER_PIECE = 100

# Each turn runs these, and to build a statement takes longer than to run it.
_OF_SESSION = sessions.c.session == bindparam("name")
_CURSOR = select(sessions.c.complete_through).where(_OF_SESSION)
_ADVANCE = update(sessions).where(_OF_SESSION).values(complete_through=bindparam("serial"))
_ADD_SEGMENTS = insert(segments)
_ANY_SEGMENT_THROUGH = (
    select(segments.c.serial)
    .where(segments.c.session == bindparam("name"), segments.c.serial <= bindparam("serial"))
    .limit(1)
)


class Turns:
    """The table of segments, and how far each session is saved."""

    def __init__(self, database: Database) -> None:
        self._database = database
        row = database.insert(sessions)
        self._lock = row.on_conflict_do_update(
            index_elements=["session"], set_={"session": row.excluded.session}
        ).returning(sessions.c.complete_through)

    async def append(
        self,
        session: str,
        after: str,
        entries: Sequence[Entry],
        then: Callable[[Connection], None] | None = None,
    ) -> bool:
        """Add what the ledger lacks of `entries`, which are all that counted after a serial.

        False if the ledger ends before that serial, since adding them would leave a hole.
        If any is added, `then` is called in the same transaction.
        """

        def write(connection: Connection) -> bool:
            through = self.lock(connection, session)
            if through < after:
                return False
            if new := [entry for entry in entries if entry.message.serial > through]:
                rows = [self._row(session, segment) for segment in _split(new)]
                connection.execute(_ADD_SEGMENTS, rows)
                self.advance(connection, session, new[-1].message.serial)
                if then:
                    then(connection)
            return True

        return await self._database.run(write)

    async def page(
        self, session: str, *, since: str = "", before: str = "", turns: int | None = None
    ) -> Page:
        """The turns before a serial: the last `turns`, or those from the serial `since` on.

        By default, all of them, up to the newest.
        """
        if self._database.is_default and self._database.is_absent:
            return Page()  # a job that only looks must not begin a ledger
        read = partial(self.read, session=session, before=before)
        if turns:
            return await self._database.run(partial(read, turns=turns))
        # In pieces, or reading a long session would hold a thread until it passed for an outage.
        read = partial(read, limit=_SEGMENTS_PER_PIECE)
        page = piece = await self._database.run(partial(read, since=since))
        while piece.messages and (last := page.messages[-1].serial) < page.complete_through:
            piece = await self._database.run(partial(read, since=last + "!"))
            if not piece.has_older:  # the session was erased meanwhile
                return await self.page(session, since=since, before=before)
            page.messages += piece.messages
            page.complete_through = piece.complete_through
        return page

    def read(
        self,
        connection: Connection,
        session: str,
        *,
        since: str = "",
        before: str = "",
        turns: int | None = None,
        limit: int | None = None,
    ) -> Page:
        """`page` within a transaction or, with `limit`, only its first so many segments."""
        if not (through := connection.scalar(_CURSOR, {"name": session})):
            return Page()
        # Whatever is appended meanwhile is left out, so that the page agrees with its cursor.
        within = [segments.c.session == session, segments.c.serial <= through]
        if before:
            within.append(segments.c.serial < before)
        start = _start_of_last(connection, within, turns) if turns else since
        bodies = select(segments.c.body).where(*within, segments.c.serial >= start)
        messages = [
            Message.from_ably(raw)
            for body in connection.scalars(bodies.order_by(segments.c.serial).limit(limit)).all()
            for raw in orjson.loads(self._database.decrypt(body, session))
            if not before or raw["serial"] < before
        ]
        older = select(segments.c.serial).where(*within, segments.c.serial < start).limit(1)
        return Page(messages, bool(start and connection.scalar(older)), through)

    async def segment_serials(self, session: str) -> list[str]:
        """Where each of a session's segments begins, oldest first."""
        query = select(segments.c.serial).filter_by(session=session).order_by(segments.c.serial)
        return await self._database.run(lambda connection: [*connection.scalars(query)])

    async def segments(self, session: str, serials: Sequence[str]) -> list[bytes]:
        """The first few of these segments, each as a JSON list of messages in Ably's form."""
        wanted = segments.c.session == session, segments.c.serial.in_(serials[:_SEGMENTS_PER_READ])
        query = select(segments.c.body).where(*wanted).order_by(segments.c.serial)
        return await self._database.run(
            lambda db: [self._database.decrypt(body, session) for body in db.scalars(query)]
        )

    async def sessions_named(self, prefix: str, suffix: str) -> list[str]:
        """The sessions with any turn whose names begin and end so."""
        name = segments.c.session
        within = starting_with(name, prefix)
        query = select(name).where(*within, name.endswith(suffix, autoescape=True)).distinct()
        found = await self._database.run(lambda connection: connection.scalars(query).all())
        return [each for each in found if each.endswith(suffix)]  # SQLite's LIKE ignores case

    def drop(self, connection: Connection, session: str, through: str) -> int:
        """Delete and count the segments up to a serial, and never take them in again."""
        self.advance(connection, session, max(through, self.lock(connection, session)))
        doomed = segments.c.session == session, segments.c.serial <= through
        return connection.execute(delete(segments).where(*doomed)).rowcount

    def was_erased(self, connection: Connection, session: str, serial: str) -> bool:
        """Whether the session was erased after a message. Shuts out its other writers."""
        return self.lock(connection, session) >= serial and not connection.scalar(
            _ANY_SEGMENT_THROUGH, {"name": session, "serial": serial}
        )

    def lock(self, connection: Connection, session: str) -> str:
        """Shut out the session's other writers, and give the serial that it is complete through."""
        row = {"session": session, "complete_through": ""}
        through: str = connection.execute(self._lock, row).scalar_one()
        return through

    def advance(self, connection: Connection, session: str, serial: str) -> None:
        connection.execute(_ADVANCE, {"name": session, "serial": serial})

    def _row(self, session: str, segment: list[Entry]) -> dict[str, object]:
        body = orjson.dumps([entry.message.to_ably() for entry in segment])
        return {
            "session": session,
            "serial": segment[0].message.serial,
            "opens_turn": segment[0].opens_turn,
            "body": self._database.encrypt(body, session),
        }


def _split(entries: list[Entry]) -> Iterator[list[Entry]]:
    starts = [index for index, entry in enumerate(entries) if entry.opens_turn or not index]
    for start, end in zip(starts, [*starts[1:], len(entries)], strict=True):
        yield entries[start:end]


def _start_of_last(connection: Connection, within: list[ColumnElement[bool]], turns: int) -> str:
    openings = select(segments.c.serial).where(*within, segments.c.opens_turn)
    newest_first = openings.order_by(segments.c.serial.desc())
    return connection.scalar(newest_first.offset(turns - 1).limit(1)) or ""


class Files:
    """Attachments and large values. Each is found only through the session that stored it."""

    def __init__(self, database: Database, turns: Turns) -> None:
        self._database = database
        self._turns = turns

    async def put(
        self, session: str, file: File, *, as_of: str = "", limits: Limits | None = None
    ) -> None:
        """Store a file, unless the session was erased after the message with serial `as_of`.

        With `limits`, a new file that the session has no room for raises `LimitExceeded`.
        """

        def write(connection: Connection) -> None:
            if as_of and self._turns.was_erased(connection, session, as_of):
                return
            if limits:
                self._require_room(connection, session, file, limits)
            body = self._database.encrypt(file.media_type.encode() + b"\n" + file.content, session)
            row = self._database.insert(files).values(session=session, id=file.id, body=body)
            connection.execute(row.on_conflict_do_nothing())

        await self._database.run(write)

    async def get(self, session: str, file_id: str) -> File | None:
        return await self._database.run(lambda connection: self._read(connection, session, file_id))

    async def view(self, session: str, file_id: str) -> tuple[str, memoryview] | None:
        """A file's media type and content, without the copy that a `File` takes."""
        return await self._database.run(lambda db: self._view(db, session, file_id))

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

    def _require_room(
        self, connection: Connection, session: str, file: File, limits: Limits
    ) -> None:
        others = files.c.session == session, files.c.id != file.id
        self._turns.lock(connection, session)
        query = select(func.count(), func.sum(func.length(files.c.body))).where(*others)
        count, size = connection.execute(query).one()
        is_full = count >= limits.session_files
        is_full |= (size or 0) + len(file.content) > limits.session_file_bytes
        kept = select(files.c.id).filter_by(session=session, id=file.id)
        if is_full and not connection.scalar(kept):
            raise LimitExceeded(
                f"This session has no room for the file: it holds at most {limits.session_files:,} "
                f"files, and {limits.session_file_bytes:,} bytes of them."
            )

    def _read(self, connection: Connection, session: str, file_id: str) -> File | None:
        found = self._view(connection, session, file_id)
        return found and File(bytes(found[1]), found[0])

    def _view(
        self, connection: Connection, session: str, file_id: str
    ) -> tuple[str, memoryview] | None:
        query = select(files.c.body).where(files.c.session == session, files.c.id == file_id)
        if (stored := connection.scalar(query)) is None:
            return None
        body = self._database.decrypt(stored, session)
        end = body.index(b"\n")
        return body[:end].decode(), memoryview(body)[end + 1 :]
