"""The store for one relay: an SQLite file, with group commit."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from stepwire.errors import ConfigurationError
from stepwire.relay.records import position_text
from stepwire.relay.stores.append_file import AppendFile, path_beside
from stepwire.relay.stores.base import PAGE_BODIES, Body, Commit, Listener, StoreUnavailable, Tip
from stepwire.relay.stores.sqlite_file import SqliteFile, scrub

_TRIM_ROWS = 2000
_ROWS_PER_MOVE = 400
_MOST_UNMOVED = 10_000
_INSERT_RECORDS = "INSERT INTO log VALUES (?, ?, ?)"
_MOVE_RECORDS = "INSERT OR IGNORE INTO log VALUES (?, ?, ?)"  # a failed move may have landed
_INSERT_IDS = "INSERT OR REPLACE INTO ids VALUES (?, ?, ?)"
_UPSERT_MESSAGES = (
    "INSERT INTO messages VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET body = excluded.body"
)
_UPSERT_CHANNELS = (
    "INSERT INTO channels VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET settled = excluded.settled"
)
_UPSERT_SAVED = (
    "INSERT INTO saved SELECT name, ?2 FROM channels WHERE name = ?1"
    " ON CONFLICT DO UPDATE SET serial = max(serial, excluded.serial)"
)
_KEYS = {"log": "position", "messages": "serial"}
_IS_SETTLED = "position <= (SELECT settled FROM channels WHERE name = channel)"


class SqliteStore:
    """A `Store` that holds its file's lock, so that no other relay can move a channel's head."""

    def __init__(self, file: SqliteFile, floor: int, sync_each_commit: bool) -> None:
        self._file = file
        self._floor = floor
        self._syncs_each_commit = sync_each_commit
        self._appends: AppendFile | None = None
        self._wipes = 0
        """How many calls are waiting for the append file to be empty."""
        self._waiting: list[tuple[str, Commit, asyncio.Future[None]]] = []
        self._writer: asyncio.Task[None] | None = None
        self._mover: asyncio.Task[None] | None = None

    @classmethod
    async def open(
        cls, path: Path, *, sync_each_commit: bool = False, read_only: bool = False
    ) -> Self:
        file = SqliteFile(path, read_only=read_only)
        [(floor,)] = await file.scan(
            "SELECT max(floor, (SELECT ifnull(max(position), 0) FROM log),"
            " (SELECT ifnull(max(settled), 0) FROM channels)) FROM erased"
        )
        store = cls(file, floor, sync_each_commit)
        if not read_only or path_beside(path).exists():
            try:
                await store._take_over(AppendFile(path, read_only=read_only))
            except (OSError, StoreUnavailable) as error:
                await file.close()
                raise ConfigurationError(f"Cannot open the store {path}: {error}.") from error
        return store

    async def tip(self, channel: str) -> Tip:
        unmoved = max(self._unmoved(channel), default=0)
        [(last, settled)] = await self._file.look_up(
            "SELECT (SELECT max(position) FROM log WHERE channel = ?1),"
            " (SELECT settled FROM channels WHERE name = ?1)",
            channel,
        )
        return Tip(max(unmoved, last or 0, settled or 0), settled or 0, self._floor)

    async def commit(self, channel: str, commit: Commit) -> bool:
        needs_more = commit.messages or commit.ids or commit.settled or commit.saved or commit.sync
        is_append = len(commit.records) == 1 and not needs_more
        if is_append and self.append_at_once(channel, commit.after, *commit.records[0]):
            return True
        if commit.records or commit.saved or commit.sync:
            await self._write_soon(channel, commit)
        if commit.sync or self._syncs_each_commit:
            await self._file.sync()
        return True

    def append_at_once(self, channel: str, after: int, position: int, body: bytes) -> bool:
        appends = self._appends
        if not appends or self._syncs_each_commit or self._wipes:
            return False
        if len(appends.rows) >= _MOST_UNMOVED:
            return False  # so it waits for the database, and hears if that fails
        if len(appends.rows) >= _ROWS_PER_MOVE and not (self._mover or self._file.is_busy):
            self._mover = asyncio.create_task(self._move_appends())
        self._floor = max(self._floor, position)
        return appends.add(after, (position, channel, body))

    async def records(
        self, channel: str, above: int, below: int, limit: int, *, backwards: bool = False
    ) -> list[bytes]:
        found = {key: body for key, body in self._unmoved(channel).items() if above < key < below}
        found.update(await self._range("log", backwards, channel, above, below, limit))
        return [found[position] for position in sorted(found, reverse=backwards)[:limit]]

    async def messages(
        self, channel: str, above: str, below: str, limit: int, *, backwards: bool = False
    ) -> list[bytes]:
        rows = await self._range("messages", backwards, channel, above, below, limit)
        return [body for _, body in rows]

    async def message(self, channel: str, serial: str) -> bytes | None:
        sql = "SELECT body FROM messages WHERE channel = ? AND serial = ?"
        return next((body for (body,) in await self._file.look_up(sql, channel, serial)), None)

    async def serials(self, channel: str, ids: Sequence[str]) -> dict[str, str]:
        sql = f"SELECT id, serial FROM ids WHERE channel = ? AND id IN ({','.join('?' * len(ids))})"
        return dict(await self._file.look_up(sql, channel, *ids))

    async def saved(self, channel: str) -> str:
        rows = await self._file.look_up("SELECT serial FROM saved WHERE channel = ?", channel)
        return next((serial for (serial,) in rows), "")

    async def begun_before(self, position: int) -> list[str]:
        rows = await self._file.scan("SELECT name FROM channels WHERE oldest < ?", position)
        return [name for (name,) in rows]

    async def expire(self, channel: str, below: int) -> None:
        await self._file.change(
            {"channel": channel, "position": below, "serial": position_text(below)},
            "DELETE FROM messages WHERE channel = :channel AND serial < :serial",
            "DELETE FROM ids WHERE channel = :channel AND serial < :serial",
            f"DELETE FROM log WHERE channel = :channel AND position < :position AND {_IS_SETTLED}",
            "UPDATE channels SET oldest = :position WHERE name = :channel",
        )

    async def erase(self, channel: str, head: int | None = None) -> None:
        if head is not None and head != (await self.tip(channel)).head:
            return
        await self._wipe_append_file()
        await self._file.change(
            {"channel": channel, "floor": self._floor, "is_deletion": head is None},
            "DELETE FROM messages WHERE channel = :channel",
            "DELETE FROM ids WHERE channel = :channel",
            "DELETE FROM log WHERE channel = :channel",
            "DELETE FROM channels WHERE name = :channel",
            "DELETE FROM saved WHERE channel = :channel",
            "UPDATE erased SET floor = :floor",
            "UPDATE unscrubbed SET erasures = erasures + :is_deletion",
        )
        if head is None:
            await self._file.empty_journal()

    async def scrub(self) -> None:
        await scrub(self._file)

    async def trim_logs(self, below: int) -> None:
        sql = (
            "DELETE FROM log WHERE position IN (SELECT position FROM log"
            f" WHERE position < :below AND {_IS_SETTLED} LIMIT {_TRIM_ROWS})"
        )
        # In slices, so that commits get their turn in between.
        while await self._file.change({"below": below}, sql) == _TRIM_ROWS:
            pass

    async def bodies(self) -> AsyncIterator[list[Body]]:
        if self._appends and self._appends.is_read_only:
            yield [Body(channel, position, body) for position, channel, body in self._appends.rows]
        await self._wipe_append_file()
        for table, key in _KEYS.items():
            sql = (
                f"SELECT channel, {key}, body FROM {table} WHERE (channel, {key}) > (?, ?)"
                f" ORDER BY channel, {key} LIMIT {PAGE_BODIES}"
            )
            after = ("", 0)
            while rows := await self._file.scan(sql, *after):
                yield [Body(*row) for row in rows]
                after = rows[-1][:2]

    async def replace(self, changes: Sequence[tuple[Body, bytes]]) -> int:
        table = "log" if isinstance(changes[0][0].key, int) else "messages"
        sql = f"UPDATE {table} SET body = ? WHERE channel = ? AND {_KEYS[table]} = ? AND body = ?"
        count = await self._file.change_each(sql, [(new, *old) for old, new in changes])
        await self._file.change({}, "UPDATE unscrubbed SET erasures = erasures + 1")
        return count

    def watch(self, channel: str, listener: Listener) -> None:
        """There is no other relay to hear of."""

    def unwatch(self, channel: str) -> None:
        """There is no other relay to hear of."""

    async def ping(self) -> None:
        await self._file.look_up("SELECT floor FROM erased")

    async def close(self) -> None:
        while task := self._mover or self._writer:
            await task
        if appends := self._appends:
            with suppress(StoreUnavailable):  # then the next process moves its rows
                await self._wipe_append_file()
            self._appends = None
            appends.close()
        await self._file.close()

    async def _take_over(self, appends: AppendFile) -> None:
        """Take up what a killed process had yet to move, as far as it follows on."""
        self._appends = appends
        try:
            for after, (position, channel, body) in appends.left_over():
                if (await self.tip(channel)).head == after:
                    appends.rows.append((position, channel, body))
                    self._floor = max(self._floor, position)
        except BaseException:
            appends.close()
            raise
        with suppress(StoreUnavailable):  # on a full disk they stay, and can be read
            await self._wipe_append_file()

    def _unmoved(self, channel: str) -> dict[int, bytes]:
        """Call it before reading the database, since they may move there during the read."""
        rows = self._appends.rows if self._appends else ()
        return {position: body for position, name, body in rows if name == channel}

    async def _move_appends(self) -> None:
        try:
            with suppress(StoreUnavailable):  # the file still has them
                await self._write_soon("", Commit(after=0))
        finally:
            self._mover = None

    async def _wipe_append_file(self) -> None:
        if (appends := self._appends) and not appends.is_read_only:
            self._wipes += 1
            try:
                if appends.rows:
                    await self._write_soon("", Commit(after=0))
                appends.wipe()
            finally:
                self._wipes -= 1

    async def _write_soon(self, channel: str, commit: Commit) -> None:
        stored = asyncio.get_running_loop().create_future()
        self._waiting.append((channel, commit, stored))
        self._writer = self._writer or asyncio.create_task(self._write_groups())
        await stored

    async def _write_groups(self) -> None:
        """One transaction for all that arrived in a turn of the event loop."""
        while self._waiting:
            group, self._waiting = self._waiting, []
            failure = None
            try:
                await self._write([(channel, commit) for channel, commit, _ in group])
            except Exception as error:
                failure = error
            for _, _, stored in group:
                if stored.cancelled():
                    continue
                if failure:
                    stored.set_exception(failure)
                else:
                    stored.set_result(None)
        self._writer = None

    async def _range(self, table: str, backwards: bool, *values: Any) -> list[Any]:
        key = _KEYS[table]
        sql = (
            f"SELECT {key}, body FROM {table} WHERE channel = ? AND {key} > ? AND {key} < ?"
            f" ORDER BY {key} {'DESC' if backwards else 'ASC'} LIMIT ?"
        )
        return await self._file.scan(sql, *values)

    async def _write(self, group: list[tuple[str, Commit]]) -> None:
        records: list[tuple[int, str, bytes]] = []
        messages: list[tuple[str, str, bytes]] = []
        ids: list[tuple[str, str, str]] = []
        channels, saved = [], []
        for channel, commit in group:
            records += [(position, channel, body) for position, body in commit.records]
            messages += [(channel, *message) for message in commit.messages.items()]
            ids += [(channel, *known) for known in commit.ids.items()]
            if commit.settled:
                channels.append((channel, commit.records[0][0], commit.settled))
            if commit.saved:
                saved.append((channel, commit.saved))
        if records:
            self._floor = max(self._floor, max(records)[0])
        moving = self._appends.rows.copy() if self._appends else []
        await self._file.commit(
            {
                _MOVE_RECORDS: moving,
                _INSERT_RECORDS: records,
                _UPSERT_MESSAGES: messages,
                _INSERT_IDS: ids,
                _UPSERT_CHANNELS: channels,
                _UPSERT_SAVED: saved,
            }
        )
        if self._appends:
            self._appends.note_moved(len(moving))
