"""The imitation of hosted Ably."""

import pytest

from stepwire.relay.attachment import RESUMED
from stepwire.relay.protocol import Op
from tests.integration.relay.support import (
    BROWSER,
    InProcessRelay,
    append,
    play_turn,
    run_event,
    token,
)

BURST = [{"data": "x"}] * 50


@pytest.fixture
async def hosted(sqlite_url):
    async with InProcessRelay(sqlite_url, hosted=True) as relay:
        yield relay


async def test_no_rules_no_stamps_and_no_aligned_pages(hosted, channel):
    async with hosted.client() as agent, hosted.client(token("eve", {"*": BROWSER})) as browser:
        await play_turn(agent, channel, 1)
        await browser.publish(channel, run_event("ai-run-end", 1))
        attached = await browser.attach(channel, params={"stepwireRules": "1"})
    pages = await hosted.pages(channel, limit=2, from_serial=attached["channelSerial"])
    assert attached["params"] == {}
    senders = [[message.get("clientId") for message in page] for page in pages]
    assert senders == [["eve", None], [None, None], [None]]


async def test_rates_are_enforced_and_counted(hosted, channel):
    async with hosted.client() as one, hosted.client() as two, hosted.client() as reader:
        await reader.attach(channel)
        await reader.attach(f"{channel}:2")
        await one.publish(channel, *BURST)
        assert (await one.refusal(f"{channel}:2", *BURST)).code == 42911
        assert (await two.refusal(channel, *BURST)).code == 42913
        await hosted.request("POST", f"/channels/{channel}:2/messages", json=BURST)
        assert not (await reader.next(Op.ATTACHED))["flags"] & RESUMED
    for code in ("42911", "42913", "42915"):
        assert await hosted.metric("refusals_total", code=code) == 1


@pytest.mark.parametrize(
    ("window", "expected"), [("500", ["", "a", "bcd", "end"]), ("0", ["", *"abcd", "end"])]
)
async def test_appends_are_rolled_up_and_keep_their_place(hosted, channel, window, expected):
    async with hosted.client(appendRollupWindow=window) as client:
        await client.attach(channel)
        [serial] = await client.publish(channel, {"data": ""})
        for letter in "abcd":
            await client.submit(channel, append(serial, letter))
        await client.submit(channel, {"data": "end"})
        assert [(await client.message())["data"] for _ in expected] == expected
        assert len([await client.reply() for _ in range(5)]) == 5


async def test_a_fast_stream_stays_within_the_rate(hosted, channel):
    async with hosted.client() as client:
        [serial] = await client.publish(channel, {"data": ""})
        for _ in range(300):
            await client.submit(channel, append(serial, "x"))
        for _ in range(300):
            await client.reply()
    assert await hosted.data(channel) == ["x" * 300]


@pytest.mark.parametrize("name", ["plain:chat", "chats:1", "0b7e5c1e-a-bare-name"])
async def test_a_namespace_without_the_rule_has_no_serials(hosted, name):
    async with hosted.client() as client:
        await client.attach(name)
        assert await client.publish(name, {"data": "x"}) == [None]
        assert "serial" not in await client.message()
        assert (await client.refusal(name, append("any", "x"))).code == 93002
    assert "serial" not in (await hosted.history(name))[0]


async def test_namespaces_can_be_chosen(sqlite_url):
    async with (
        InProcessRelay(sqlite_url, hosted=True, namespaces=["support"]) as relay,
        relay.client() as client,
    ):
        assert await client.publish("support:1", {"data": "x"}) != [None]
        assert await client.publish("stepwire:child:1", {"data": "x"}) == [None]


async def test_each_connection_sees_its_own_message_ahead_of_one_that_it_crossed(
    hosted, channel, monkeypatch
):
    monkeypatch.setattr("stepwire.relay.hosted.REGION_DELAY_S", 1)
    async with hosted.client() as one, hosted.client() as two:
        await one.attach(channel)
        attached = await two.attach(channel)
        await one.publish(channel, {"data": "first"})
        await two.publish(channel, {"data": "second"})
        overtaking, late = await two.next(Op.MESSAGE), await two.next(Op.MESSAGE)
        assert [(await one.message())["data"] for _ in range(2)] == ["first", "second"]
    assert [frame["messages"][0]["data"] for frame in (overtaking, late)] == ["second", "first"]
    assert overtaking["channelSerial"] == attached["channelSerial"]  # a resume skips nothing
    assert await hosted.data(channel) == ["first", "second"]


async def test_another_region_cannot_read_history_up_to_an_attachment(hosted):
    async with hosted.client() as client:
        position = (await client.attach("chat:1-elsewhere"))["channelSerial"]
    path = "/channels/chat:1-elsewhere/messages"
    refused = await hosted.request("GET", path, params={"fromSerial": position})
    assert refused.json()["error"]["code"] == 40024
    assert (await hosted.request("GET", path)).json() == []
