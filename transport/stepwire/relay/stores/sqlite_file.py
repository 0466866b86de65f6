"""The relay's SQLite file: its format, and its thread.

Whatever may wait for the disk runs in the thread. A commit with no `fsync`, or a key's look-up,
takes less time than the trip there, so it skips the trip while the thread is idle.
"""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from stepwire.errors import ConfigurationError
from stepwire.relay.stores.base import FORMAT_VERSION, StoreUnavailable

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"stpw")
_ROWS_PER_CHECKPOINT = 2000
_SCHEMA = f"""
BEGIN;
CREATE TABLE channels (name TEXT PRIMARY KEY, oldest INTEGER, settled INTEGER) WITHOUT ROWID;
CREATE TABLE log (position INTEGER PRIMARY KEY, channel TEXT, body BLOB);
CREATE INDEX log_by_channel ON log (channel, position);
CREATE TABLE messages (channel TEXT, serial TEXT, body BLOB, PRIMARY KEY (channel, serial));
CREATE TABLE ids (channel TEXT, id TEXT, serial TEXT, PRIMARY KEY (channel, id)) WITHOUT ROWID;
CREATE TABLE erased (floor INTEGER);
INSERT INTO erased VALUES (0);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class SqliteFile:
    """Every failure after it has opened is a `StoreUnavailable`."""

    def __init__(self, path: Path, sync_each_commit: bool) -> None:
        self._syncs = sync_each_commit
        self._thread = ThreadPoolExecutor(1, "relay-store")
        self._last_job: Future[Any] | None = None
        self._checkpointed_at = 0
        self._connect(path)

    async def look_up(self, sql: str, *values: Any) -> list[Any]:
        return await self._briefly(lambda: self._db.execute(sql, values).fetchall())

    async def scan(self, sql: str, *values: Any) -> list[Any]:
        return await self._in_thread(lambda: self._db.execute(sql, values).fetchall())

    async def commit(self, rows_by_statement: Mapping[str, Sequence[Any]]) -> None:
        def write() -> None:
            with self._db:
                self._db.execute("BEGIN")
                for sql, rows in rows_by_statement.items():
                    self._db.executemany(sql, rows)

        await self._changing((self._in_thread if self._syncs else self._briefly)(write))

    async def delete(self, values: Mapping[str, Any], *statements: str) -> int:
        """Run the statements as one transaction. Returns how many rows they changed."""

        def write() -> int:
            with self._db:
                self._db.execute("BEGIN")
                return sum(self._db.execute(sql, values).rowcount for sql in statements)

        return await self._changing(self._in_thread(write))

    async def close(self) -> None:
        await self._in_thread(self._db.close)
        self._thread.shutdown()

    async def _changing(self, change: Awaitable[T]) -> T:
        try:
            result = await change
        except StoreUnavailable:
            self._checkpoint()  # on a full disk, the journal's own space can be used again
            raise
        if self._db.total_changes - self._checkpointed_at >= _ROWS_PER_CHECKPOINT:
            self._checkpoint()
        return result

    def _checkpoint(self) -> None:
        """Nobody waits for it. If it fails, so will a commit."""

        def copy_journal() -> None:
            self._db.execute("PRAGMA wal_checkpoint")
            # The next write starts the journal again, with an `fsync`, so it is made here too.
            self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

        self._checkpointed_at = self._db.total_changes
        self._last_job = self._thread.submit(copy_journal)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        job: Future[T] = self._thread.submit(_translating, work)
        self._last_job = job
        # Shielded, since a job that was cancelled would look as if all before it were done.
        return await asyncio.shield(asyncio.wrap_future(job))

    async def _briefly(self, work: Callable[[], T]) -> T:
        if self._last_job and not self._last_job.done():
            return await self._in_thread(work)
        return _translating(work)

    def _connect(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                path, timeout=1, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare(path)
            except BaseException:
                self._db.close()
                raise
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise ConfigurationError(f"{path} is in use by another relay.") from error
            raise ConfigurationError(f"Cannot open the store {path}: {error}.") from error

    def _prepare(self, path: Path) -> None:
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION_ID:
            raise ConfigurationError(f"{path} is some other database, not a relay's store.")
        if version > FORMAT_VERSION:
            raise ConfigurationError(
                f"{path} has format version {version}, and this relay reads up to "
                f"{FORMAT_VERSION}. Upgrade stepwire."
            )
        db.execute("PRAGMA journal_mode = WAL")
        db.execute(f"PRAGMA synchronous = {'FULL' if self._syncs else 'NORMAL'}")
        db.execute("PRAGMA wal_autocheckpoint = 0")
        db.executescript("BEGIN EXCLUSIVE; COMMIT" if tables else _SCHEMA)


def _translating(work: Callable[[], T]) -> T:
    try:
        return work()
    except sqlite3.Error as error:
        raise StoreUnavailable(str(error)) from error
