"""Our own frames for appends, and the file in which an SQLite store takes appends first."""

import base64
import shutil
from unittest.mock import ANY, AsyncMock

import pytest

from stepwire.channel.link import EXTENSIONS
from stepwire.relay.protocol import Op
from stepwire.relay.stores import open_store
from stepwire.relay.stores.base import StoreUnavailable
from stepwire.relay.stores.sqlite_file import SqliteFile
from stepwire.wire.identity import AGENT_ID
from tests.integration.relay.support import (
    FORMATS,
    InProcessRelay,
    append,
    play_turn,
    run_event,
    token,
)


async def receipts(client, *appends):
    await client.send(action=Op.APPEND, appends=appends)
    found = []
    while len(found) < len(appends):
        found += (await client.next(Op.APPENDED))["receipts"]
    return sorted(found, key=lambda receipt: receipt["n"])


async def test_a_short_append_meets_the_rules_and_the_checks_of_any_other(sqlite_url):
    async with (
        InProcessRelay(sqlite_url) as relay,
        relay.client(token(AGENT_ID)) as agent,
        relay.client(token("impostor")) as impostor,
    ):
        serial = await play_turn(agent, "chat", 1, end=False)
        texts = ["kept", "\ud800", "x" * 70_000]
        found = await receipts(
            agent,
            *([number, "chat", serial, text] for number, text in enumerate(texts)),
            [3, "[chat", serial, "x"],
            [4, "chat", "", "x"],
        )
        found += await receipts(impostor, [0, "chat", serial, "forged"])
        await agent.publish("chat", run_event("ai-run-end", 1))
        found += await receipts(agent, [5, "chat", serial, "late"])

        codes = [receipt.get("error", {}).get("code") for receipt in found]
        assert codes == [None, 40013, 40009, 40010, 40013, 40900, 40900]
        assert "kept" in await relay.data("chat")


async def test_a_short_append_is_stored_and_delivered_as_a_long_one_is(new_store):
    words = [f"é{number} " for number in range(450)]  # past a settlement, and a move
    keys = base64.b64encode(bytes(32)).decode()
    async with (
        InProcessRelay(new_store(), encryption_keys=keys) as relay,
        relay.client(token(AGENT_ID)) as agent,
        relay.client() as reader,
    ):
        serial = await play_turn(agent, "chat", 1, end=False)
        start = (await reader.attach("chat"))["channelSerial"]
        await agent.publish("chat", append(serial, ""))
        await reader.message()
        await agent.publish("chat", append(serial, "long "))
        for number, word in enumerate(words):
            assert await receipts(agent, [number, "chat", serial, word]) == [{"n": number}]

        long, *short = [await reader.message() for _ in range(len(words) + 1)]
        for word, message in zip(words, short, strict=True):
            assert message == long | {"data": word, "version": ANY}
            assert message["version"] == long["version"] | {"serial": ANY, "timestamp": ANY}
        await reader.attach("chat", channelSerial=start)
        assert await reader.text_until(words[-1]) == (await relay.data("chat"))[-1]
        assert (await relay.data("chat"))[-1].endswith("".join(["long ", *words]))


@pytest.mark.parametrize(
    "appends",
    [None, [7], [[0, "chat", "serial"]], [["0", "a", "b", "c"]], [[0, "a", "b", "c"]] * 2],
    ids=repr,
)
async def test_a_malformed_frame_of_appends_ends_its_connection(sqlite_url, appends):
    async with InProcessRelay(sqlite_url) as relay, relay.client() as agent:
        await agent.send(action=Op.APPEND, appends=appends)

        assert (await agent.next(Op.ERROR))["error"]["code"] == 40000


async def test_only_an_agent_is_offered_our_frames_and_may_send_them(sqlite_url):
    callers = token("ada", {"chat": ["publish", "subscribe"]})
    async with (
        InProcessRelay(sqlite_url) as relay,
        relay.client() as agent,
        relay.client(callers) as caller,
    ):
        await caller.send(action=Op.APPEND, appends=[])

        assert (await caller.next(Op.ERROR))["error"]["code"] == 40000
        assert EXTENSIONS in agent.greeting["connectionDetails"]
        assert EXTENSIONS not in caller.greeting["connectionDetails"]


async def test_the_appends_that_a_killed_relay_left_in_format_1_are_recovered(sqlite_url, tmp_path):
    for ending in (".db", ".db-appends"):
        shutil.copy(FORMATS / f"relay-appends-1{ending}", tmp_path / f"relay{ending}")

    async with InProcessRelay(sqlite_url) as relay:
        assert await relay.data("chat") == ["one two thrée"]


def copy_of(directory, name):
    """The store as a kill would leave it."""
    (copy := directory / name).mkdir()
    for path in directory.glob("relay.db*"):
        shutil.copy(path, copy)
    return copy


async def test_appends_are_recovered_as_far_as_they_follow_on_from_the_database(
    sqlite_url, tmp_path, monkeypatch
):
    async with InProcessRelay(sqlite_url) as relay, relay.client() as agent:
        [serial] = await agent.publish("chat", {"data": ""})
        behind = copy_of(tmp_path, "behind")
        await agent.publish("chat", append(serial, "one "))
        await agent.publish("other", {"data": "which takes that append into the database"})
        for word in ("two ", "three"):
            await agent.publish("chat", append(serial, word))
        whole, torn = copy_of(tmp_path, "whole"), copy_of(tmp_path, "torn")
        await relay.request("DELETE", "/channels/chat")
        erased = copy_of(tmp_path, "erased")

    assert not any(b"three" in path.read_bytes() for path in erased.iterdir())
    entries = (whole / "relay.db-appends").read_bytes()
    (torn / "relay.db-appends").write_bytes(entries[:-1] + b"?")
    for copy in (behind, erased):
        (copy / "relay.db-appends").write_bytes(entries)
    with monkeypatch.context() as patch:
        patch.setattr(SqliteFile, "commit", AsyncMock(side_effect=StoreUnavailable("It is full.")))
        async with InProcessRelay(f"sqlite:///{whole}/relay.db") as relay:
            assert await relay.data("chat") == ["one two three"]
    for copy, data in {
        whole: ["one two three"],
        torn: ["one two "],
        behind: [""],
        erased: [],
    }.items():
        async with InProcessRelay(f"sqlite:///{copy}/relay.db") as relay:
            assert await relay.data("chat") == data


async def test_a_store_that_is_only_read_has_the_appends_that_a_kill_left(sqlite_url, tmp_path):
    async def bodies(**options):
        store = await open_store(f"sqlite:///{killed}/relay.db", **options)
        found = [body async for page in store.bodies() for body in page]
        await store.close()
        return found

    async with InProcessRelay(sqlite_url) as relay, relay.client() as agent:
        [serial] = await agent.publish("chat", {"data": ""})
        await agent.publish("chat", append(serial, "unmoved"))
        killed = copy_of(tmp_path, "killed")
    entries = (killed / "relay.db-appends").read_bytes()

    read = await bodies(read_only=True)

    assert b"unmoved" in entries
    assert (killed / "relay.db-appends").read_bytes() == entries
    assert set(read) == set(await bodies())
