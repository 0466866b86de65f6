"""Real processes, killed."""

import asyncio
import resource
import sqlite3
import time
from contextlib import closing, suppress

import psycopg
import pytest
import redis
from websockets import ConnectionClosed

from stepwire.errors import ConfigurationError
from stepwire.relay import records, serve
from stepwire.relay.attachment import RESUMED
from tests.integration.relay.support import (
    KEY,
    InProcessRelay,
    RelayProcess,
    append,
    free_port,
    play_turn,
    question,
    run_event,
    with_format_1,
)


@pytest.mark.extended_except("sqlite")
async def test_a_kill_mid_stream_loses_and_repeats_nothing(new_store):
    words = [f"{n} " for n in range(600)]
    with RelayProcess(new_store()) as relay:
        async with relay.client() as writer, relay.client() as reader:
            asked = await writer.publish("chat", question(0, id="base:0"))
            await play_turn(writer, "chat", 1)
            serial = await play_turn(writer, "chat", 2, end=False)
            await reader.attach("chat")
            for number, word in enumerate(words[:-1], 100):
                await writer.submit("chat", append(serial, word), number=number)
            versions = [await writer.reply() for _ in range(50)]
            seen = await reader.text_until(" 20 ")
            relay.stop()
            with suppress(ConnectionClosed):
                while True:
                    versions.append(await writer.reply())
        relay.start()
        assert (await relay.data("chat"))[-1].startswith("".join(words[: len(versions)]))

        async with relay.client(resume=writer.key) as again, relay.client() as watcher:
            attached = await watcher.attach("chat", channelSerial=reader.position)
            for number, word in enumerate(words[40:], 140):
                await again.submit("chat", append(serial, word), number=number)
            resent = [await again.reply() for _ in words[40:]]
            assert resent[: len(versions) - 40] == versions[40:]
            assert attached["flags"] & RESUMED
            assert await watcher.text_until("599 ", seen) == "".join(words)
        async with relay.client() as client:
            assert await client.publish("chat", question(0, id="base:0")) == asked
            assert (await client.refusal("chat", run_event("ai-run-suspend", 1))).code == 40900


@pytest.mark.extended
async def test_a_full_disk_is_refused_until_there_is_room(sqlite_url):
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    with RelayProcess(sqlite_url) as relay:
        async with relay.client() as agent, relay.client() as reader:
            serial = await play_turn(agent, "chat", 1, end=False)
            await reader.attach("chat")
            resource.prlimit(relay.process.pid, resource.RLIMIT_FSIZE, (0, unlimited[1]))
            for lost in (append(serial, "lost"), run_event("ai-run-end", 1)):
                assert (await agent.refusal("chat", lost)).code == 50300

            resource.prlimit(relay.process.pid, resource.RLIMIT_FSIZE, unlimited)
            await agent.publish("chat", append(serial, "kept"))
            assert (await reader.message())["data"] == "kept"
        relay.restart()
        assert await relay.data("chat") == ["question 1", None, "kept"]


async def test_serials_rise_when_the_clock_goes_back(new_store, monkeypatch):
    async with InProcessRelay(new_store()) as relay:
        with monkeypatch.context() as patch:
            tomorrow = records.position_at(time.time() + 86400)
            patch.setattr(records, "position_at", lambda _: tomorrow)
            async with relay.client() as client:
                before = await client.publish("chat", {"data": "x"})
        await relay.request("DELETE", "/channels/chat")
        await relay.restart()
        async with relay.client() as client:
            assert await client.publish("chat", {"data": "x"}) > before


async def test_two_relays_cannot_share_a_file(sqlite_url):
    async with InProcessRelay(sqlite_url) as relay:
        await relay.restart()  # it must hold the lock of an existing file before it first writes
        with pytest.raises(ConfigurationError, match="in use by another relay"):
            await asyncio.wait_for(serve(key=KEY, port=free_port(), store=sqlite_url), 10)


async def test_format_1_is_still_read(new_store):
    store = with_format_1(new_store())
    async with InProcessRelay(store) as relay:
        async with relay.client() as client:
            history = await relay.history("chat")
            assert await client.publish("chat", question(0, id="base:0")) == [history[0]["serial"]]
            await client.publish("chat", append(history[-1]["serial"], " and new"))
        assert await relay.data("chat") == ["question 0", "question 1", None, "old and new"]


async def test_a_newer_format_is_refused(new_store):
    async with InProcessRelay(store := new_store()):
        pass
    if store.startswith("sqlite"):
        with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as database:
            database.execute("PRAGMA user_version = 2")
    elif store.startswith("postgres"):
        with psycopg.connect(store) as connection:
            connection.execute("UPDATE stepwire_relay_meta SET format = 2")
    else:
        with redis.Redis.from_url(store) as client:
            client.hset("stepwire:meta", "format", 2)
    with pytest.raises(ConfigurationError, match="format version 2"):
        await serve(key=KEY, port=free_port(), store=store)
