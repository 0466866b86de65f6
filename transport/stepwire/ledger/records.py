"""Small JSON values that belong to a session, and are erased with it."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    ColumnElement,
    Connection,
    Insert,
    Select,
    and_,
    bindparam,
    delete,
    or_,
    select,
    update,
)

from stepwire.ledger.database import Database
from stepwire.ledger.schema import records, sessions, starting_with
from stepwire.wire.message import json_text

_MAX_LISTED_KEYS = 500

# Each turn runs these, and to build a statement takes longer than to run it.
_IN_SESSION = select(records).filter_by(session=bindparam("session"))
_ONE = _IN_SESSION.filter_by(kind=bindparam("kind"), key=bindparam("key"))
_OLDEST_FIRST = _IN_SESSION.order_by(records.c.created_at, records.c.key)
_OLDEST_FIRST_OF_KIND = _OLDEST_FIRST.filter_by(kind=bindparam("kind"))


class Record(NamedTuple):
    """`created_at` is in Unix microseconds."""

    session: str
    kind: str
    key: str
    owner: str | None
    created_at: int
    value: Any


class Records:
    """The table of records. Only values are encrypted: keep content out of the other fields."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def put(
        self, session: str, kind: str, key: str, value: Any, *, owner: str | None = None
    ) -> None:
        """Store a value. A record that exists keeps its owner and its time of creation."""

        def write(connection: Connection) -> None:
            connection.execute(self._upsert("body"), self._row(session, kind, key, value, owner))

        await self._database.run(write)

    def write(self, connection: Connection, session: str, kind: str, key: str, value: Any) -> None:
        """`put`, within a transaction."""
        connection.execute(self._upsert("body"), self._row(session, kind, key, value, None))

    def read(self, connection: Connection, session: str, kind: str, key: str) -> Record | None:
        """`get`, within a transaction."""
        row = connection.execute(_ONE, {"session": session, "kind": kind, "key": key}).first()
        return self._record(row) if row else None

    async def put_if_absent(
        self, session: str, kind: str, key: str, value: Any, *, owner: str | None = None
    ) -> Record:
        """Store a value unless the key has one. Returns the record that won."""

        def write(connection: Connection) -> Record:
            # An update that changes nothing is how to be given the existing row atomically.
            keep = self._upsert("key").returning(records)
            row = self._row(session, kind, key, value, owner)
            return self._record(connection.execute(keep, row).one())

        return await self._database.run(write)

    async def set_owner(self, session: str, kind: str, owner: str) -> None:
        """Store a record that has only an owner."""
        row = self._row(session, kind, "", None, owner)
        await self._database.run(lambda db: db.execute(self._upsert("owner"), row))

    async def claim(self, session: str, kind: str, rank: str) -> bool:
        """Take a lock that only a higher `rank` can take away. Returns whether `rank` holds it."""

        def write(connection: Connection) -> bool:
            take = self._upsert("owner", where=records.c.owner <= rank).returning(records.c.owner)
            return bool(connection.scalar(take, self._row(session, kind, "", None, rank)) == rank)

        return await self._database.run(write)

    async def change(
        self, session: str, changes: Mapping[tuple[str, str], Any], claim: tuple[str, str]
    ) -> bool:
        """Put values by kind and key, deleting those that are None: all of them, or none.

        Returns False, and does nothing, unless the `claim` (its kind and rank) still holds.
        """
        lock, rank = claim

        def write(connection: Connection) -> bool:
            held = update(records).where(*_matching(session, lock), records.c.owner == rank)
            if not connection.execute(held.values(owner=rank)).rowcount:
                return False
            gone, rows = [], []
            for (kind, key), value in changes.items():
                if value is None:
                    gone.append({"gone_kind": kind, "gone_key": key})
                else:
                    rows.append(self._row(session, kind, key, value, None))
            if gone:
                of_kind = delete(records).filter_by(session=session, kind=bindparam("gone_kind"))
                connection.execute(of_kind.filter_by(key=bindparam("gone_key")), gone)
            if rows:
                connection.execute(self._upsert("body"), rows)
            return True

        return await self._database.run(write)

    async def of_kinds(self, session: str, kinds: Sequence[str]) -> list[Record]:
        query = select(records).where(records.c.session == session, records.c.kind.in_(kinds))
        return await self._read(query) if kinds else []

    async def of_keys(self, session: str, kind: str, keys: Collection[str]) -> list[Record]:
        """The records with these keys, in one query however many they are."""
        query = select(records).where(*_matching(session, kind))
        if len(keys) <= _MAX_LISTED_KEYS:
            query = query.where(records.c.key.in_(keys))
        return [each for each in await self._read(query) if each.key in keys] if keys else []

    async def of_sessions(self, names: Sequence[str], kind: str) -> list[Record]:
        return await self._read(
            select(records).where(records.c.session.in_(names), records.c.kind == kind)
        )

    async def get(self, session: str, kind: str, key: str) -> Record | None:
        return await self._database.run(lambda db: self.read(db, session, kind, key))

    async def in_session(self, session: str, kind: str | None = None) -> list[Record]:
        """A session's records, or those of one kind, oldest first."""
        query = _OLDEST_FIRST if kind is None else _OLDEST_FIRST_OF_KIND
        return await self._read(query, session=session, kind=kind)

    async def owned_by(self, owner: str, kind: str, *, limit: int | None = None) -> list[Record]:
        """An owner's records of one kind, across sessions, newest first."""
        query = select(records).where(records.c.kind == kind, records.c.owner == owner)
        query = query.order_by(records.c.created_at.desc(), records.c.session, records.c.key)
        return await self._read(query.limit(limit))

    async def oldest_of_owners(
        self,
        prefixes: Sequence[str],
        kind: str,
        *,
        sessions: str,
        after: tuple[int, str],
        limit: int,
    ) -> list[Record]:
        """Records of one kind whose owners start with any of `prefixes`, oldest first.

        Args:
            sessions: What their sessions' names start with.
            after: The time of creation and the key of the record that they follow.
        """
        owner, created_at, key = records.c.owner, records.c.created_at, records.c.key
        ranges = (and_(records.c.kind == kind, *starting_with(owner, each)) for each in prefixes)
        query = select(records).where(
            or_(*ranges),
            *starting_with(records.c.session, sessions),
            or_(created_at > after[0], and_(created_at == after[0], key > after[1])),
        )
        return await self._read(query.order_by(created_at, key).limit(limit))

    async def outdated(self, session: str) -> list[str]:
        """The sessions that were saved or erased past a serial that a record of `session` notes.

        Such a record has the other session's name as its kind, and the serial as its owner.
        """
        query = select(records.c.kind).join(sessions, sessions.c.session == records.c.kind)
        query = query.where(
            records.c.session == session, sessions.c.complete_through > records.c.owner
        )
        return await self._database.run(lambda db: list(db.scalars(query.distinct())))

    async def delete(
        self, session: str, kind: str, key: str | None = None, *, owner: str | None = None
    ) -> bool:
        """Delete one record, or all of a kind, or only those of `owner`. False if none matched."""
        statement = delete(records).where(*_matching(session, kind, key))
        if owner is not None:
            statement = statement.where(records.c.owner == owner)
        return await self._database.run(lambda db: db.execute(statement).rowcount > 0)

    async def _read(self, query: Select[Any], **values: object) -> list[Record]:
        return await self._database.run(lambda db: [*map(self._record, db.execute(query, values))])

    def _upsert(self, column: str, where: ColumnElement[bool] | None = None) -> Insert:
        """An INSERT that, if the record exists, sets only one of its columns."""
        insert = self._database.insert(records)
        return insert.on_conflict_do_update(
            index_elements=list(records.primary_key),
            set_={column: insert.excluded[column]},
            where=where,
        )

    def _row(
        self, session: str, kind: str, key: str, value: Any, owner: str | None
    ) -> dict[str, object]:
        body = self._database.encrypt(json_text(value).encode(), session)
        row = (session, kind, key, owner, time.time_ns() // 1000, body)
        return dict(zip(records.c.keys(), row, strict=True))

    def _record(self, row: Any) -> Record:
        value = orjson.loads(self._database.decrypt(row.body, row.session))
        return Record(row.session, row.kind, row.key, row.owner, row.created_at, value)


def _matching(session: str, kind: str | None, key: str | None = None) -> list[ColumnElement[bool]]:
    wanted = {"session": session, "kind": kind, "key": key}
    return [records.c[name] == value for name, value in wanted.items() if value is not None]
