"""Deleted text is in none of the store's files."""

import asyncio
import random
import sqlite3
from contextlib import closing, suppress
from itertools import count

import pytest
import redis

from stepwire.relay.records import END, position_text
from stepwire.relay.stores import open_store, sqlite_file
from stepwire.relay.stores.base import Commit
from tests.integration.relay.support import InProcessRelay, append, free_port, with_format_1
from tests.servers import Valkey
from tests.support import eventually


def on_disk(directory):
    content = b""
    for path in directory.rglob("*"):
        with suppress(IsADirectoryError, FileNotFoundError):
            content += path.read_bytes()
    return content


async def write_secret(relay):
    async with relay.client() as client:
        await client.publish("other", {"data": "kept"})
        [serial] = await client.publish("chat", {"data": "a secret"})
        await client.publish("chat", append(serial, "a long secret " * 2000))


class Writer:
    """Writes channels side by side, and keeps what the store should hold."""

    def __init__(self, store, channels):
        self.store = store
        self.records = {name: [] for name in channels}
        self.messages = {name: {} for name in channels}
        self._random = random.Random(1)
        self._positions = count(1)

    async def write(self):
        name, position = self._random.choice(list(self.records)), next(self._positions)
        body = f"<{name}>".encode() * self._random.randint(30, 300)
        serials = [position_text(position), *list(self.messages[name])[-1:]]
        messages = {self._random.choice(serials): body}
        self.records[name].append(body)
        self.messages[name] |= messages
        await self.store.commit(name, Commit(0, [(position, body)], messages, settled=position))

    async def erase(self, name):
        del self.records[name], self.messages[name]
        await self.store.erase(name)

    async def assert_intact(self):
        for name, records in self.records.items():
            assert await self.store.records(name, 0, END, 10_000) == records
            messages = await self.store.messages(name, "", "~", 10_000)
            assert messages == list(self.messages[name].values())


async def test_sqlite_files_are_clear_when_the_deletion_is_answered(sqlite_url, tmp_path):
    async with InProcessRelay(sqlite_url) as relay:
        await write_secret(relay)
        assert b"secret" in on_disk(tmp_path)
        await relay.request("DELETE", "/channels/chat")
        assert b"secret" not in on_disk(tmp_path)
        assert await relay.data("other") == ["kept"]


@pytest.mark.parametrize("table", ["log", "messages"])
async def test_a_deletion_clears_stray_copies_in_pages_that_are_in_use(sqlite_url, tmp_path, table):
    async with InProcessRelay(sqlite_url) as relay, relay.client() as client:
        await client.publish("other", {"data": "kept"})
    # SQLite leaves such a copy only now and then, as it moves a row, so this one is planted.
    with closing(sqlite3.connect(tmp_path / "relay.db", isolation_level=None)) as database:
        database.execute("PRAGMA secure_delete = OFF")
        database.execute(f"INSERT INTO {table} (channel, body) VALUES ('chat', 'a secret')")
        database.execute(f"DELETE FROM {table} WHERE channel = 'chat'")
    async with relay:
        assert b"secret" in on_disk(tmp_path)
        await relay.request("DELETE", "/channels/chat")
        assert b"secret" not in on_disk(tmp_path)
        assert await relay.data("other") == ["kept"]


@pytest.mark.parametrize("steps", [3, 12, 30, 60, 1000])
async def test_a_scrub_loses_no_write_and_outlasts_a_restart(
    sqlite_url, tmp_path, monkeypatch, steps
):
    monkeypatch.setattr(sqlite_file, "_SLICE_ROWS", 10)
    writer = Writer(store := await open_store(sqlite_url), ["a", "b", "c", "d"])
    for _ in range(200):
        await writer.write()
    await writer.erase("a")
    scrubbing = asyncio.create_task(store.scrub())
    for step in range(steps):
        await (writer.erase("b") if step == 2 else writer.write())
        if scrubbing.done():
            scrubbing.result()
            break
    scrubbing.cancel()
    await asyncio.wait([scrubbing])
    await writer.assert_intact()
    assert await store.records("b", 0, END, 1) == []
    await store.close()

    writer.store = await open_store(sqlite_url)
    await writer.store.scrub()
    await writer.assert_intact()
    await writer.store.close()
    with closing(sqlite3.connect(tmp_path / "relay.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("SELECT * FROM unscrubbed").fetchall() == [(0,)]
        assert not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'spare'").fetchall()


async def test_an_older_file_is_cleared_of_its_earlier_deletions(sqlite_url, tmp_path):
    with_format_1(sqlite_url)
    with closing(sqlite3.connect(tmp_path / "relay.db", isolation_level=None)) as database:
        database.execute("PRAGMA secure_delete = OFF")
        database.execute("INSERT INTO messages VALUES ('gone', '', ?)", [b"secret " * 10_000])
        database.execute("DELETE FROM messages WHERE channel = 'gone'")
    assert b"secret" in on_disk(tmp_path)
    async with InProcessRelay(sqlite_url) as relay:
        assert b"secret" not in on_disk(tmp_path)
        await relay.request("DELETE", "/channels/other")
        assert (await relay.data("chat"))[:2] == ["question 0", "question 1"]


async def test_valkey_writes_its_files_anew(tmp_path):
    with Valkey(tmp_path, free_port(), "--rdbcompression", "no") as valkey:
        async with InProcessRelay(store := valkey.new_url()) as relay:
            await write_secret(relay)
            with redis.Redis.from_url(store) as server:
                server.save()
            assert b"secret" in (tmp_path / "dump.rdb").read_bytes()
            assert b"secret" in on_disk(tmp_path / "appendonlydir")
            await relay.request("DELETE", "/channels/chat")

            async def cleared():
                return b"secret" not in on_disk(tmp_path)

            await eventually(cleared)
        valkey.kill()
        valkey.start()
        async with InProcessRelay(store) as relay:
            assert await relay.data("other") == ["kept"]
