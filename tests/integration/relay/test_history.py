import asyncio

import pytest

from stepwire.relay.attachment import HAS_BACKLOG, RESUMED
from stepwire.relay.protocol import Op
from tests.integration.relay.support import BROWSER, append, play_turn, run_event, token


def data_of(pages):
    return [[message["data"] for message in page] for page in pages]


async def test_plain_history_obeys_limit_direction_and_times(any_relay, channel):
    async with any_relay.client() as client:
        for letter in "abcde":
            await client.publish(channel, {"data": letter})
            await asyncio.sleep(0.002)  # each gets its own millisecond
    times = [message["timestamp"] for message in await any_relay.history(channel)]

    assert data_of(await any_relay.pages(channel, limit=2)) == [["e", "d"], ["c", "b"], ["a"]]
    between = await any_relay.pages(channel, direction="forwards", start=times[1], end=times[3])
    assert data_of(between) == [["b", "c", "d"]]


@pytest.mark.parametrize(
    ("limit", "lengths"),
    [
        (3, [4, 13, 4, 4]),
        (4, [4, 13, 4, 4]),
        (16, [4, 13, 8]),
        (10, [4, 13, 8]),
        (20, [17, 8]),
        (25, [25]),
    ],
)
async def test_pages_until_attach_hold_whole_turns(any_relay, channel, limit, lengths):
    async with any_relay.client() as client:
        for turn, outputs in enumerate([1, 1, 10, 1]):
            await play_turn(client, channel, turn, outputs)
        attached = await client.attach(channel)
        await play_turn(client, channel, "after the attach")
    pages = await any_relay.pages(channel, limit=limit, from_serial=attached["channelSerial"])
    assert [len(page) for page in pages] == lengths
    assert {page[-1]["name"] for page in pages} == {"ai-input"}


async def test_a_turn_longer_than_the_largest_page_is_cut_at_the_limit(relay, channel):
    async with relay.client() as client:
        await client.publish(channel, run_event("ai-run-start", 1))
        for _ in range(5):
            await client.publish(channel, *[{"data": "x"}] * 220)
        attached = await client.attach(channel)
    pages = await relay.pages(channel, limit=200, fromSerial=attached["channelSerial"])
    assert [len(page) for page in pages] == [200, 901]


@pytest.mark.parametrize(
    "query", ["limit=0", "limit=1001", "limit=x", "direction=up", "start=-1", "fromSerial=x"]
)
async def test_a_bad_query_is_refused(relay, query):
    response = await relay.request("GET", f"/channels/any/messages?{query}")
    assert (response.status_code, response.headers["X-Ably-Errorcode"]) == (400, "40003")


@pytest.mark.parametrize(("rewind", "expected"), [("2", ["b", "c+"]), ("1m", ["a", "b", "c+"])])
async def test_rewind_sends_the_latest_versions(any_relay, channel, rewind, expected):
    async with any_relay.client() as client:
        serials = await client.publish(channel, *({"data": letter} for letter in "abc"))
        await client.publish(channel, append(serials[-1], "+"))
        await client.publish(channel, {"data": "passing", "extras": {"ephemeral": True}})
        attached = await client.attach(channel, params={"rewind": rewind})
        assert attached["flags"] & HAS_BACKLOG
        assert [(await client.message())["data"] for _ in expected] == expected


async def test_erasing_needs_all_rights_and_tells_the_viewers(any_relay, channel):
    path = f"/channels/{channel}"
    async with any_relay.client() as client:
        old = await play_turn(client, channel, 1)
        await client.attach(channel)
        refused = await any_relay.request("DELETE", path, token("alice", {channel: BROWSER}))
        assert refused.status_code == 401
        assert (await any_relay.request("DELETE", path)).status_code == 204

        assert not (await client.next(Op.ATTACHED))["flags"] & RESUMED
        assert await any_relay.history(channel) == []
        assert await play_turn(client, channel, 1) > old
        assert (await client.message())["name"] == "ai-input"


@pytest.mark.parametrize(("count", "more"), [(0, False), (8, False), (9, True)])
async def test_an_attach_can_bring_the_last_messages(any_relay, channel, count, more):
    async with any_relay.client() as client:
        for number in range(count):
            await client.publish(channel, {"data": str(number)})
        recent = (await client.attach(channel, params={"stepwireRecent": "1"}))["recent"]
    newest_first = [str(number) for number in reversed(range(count))]
    assert data_of([recent["messages"]]) == [newest_first[:8]]
    assert recent["more"] is more
