import socket

import pytest
from websockets import ConnectionClosed

from stepwire.relay import limits
from stepwire.relay.attachment import RESUMED
from stepwire.relay.protocol import Op
from stepwire.serving import MAX_HEADER_BYTES
from tests.integration.relay.support import BROWSER, TIMEOUT, append, token


def nested(depth):
    return {"a": nested(depth - 1)} if depth else "x"


@pytest.mark.parametrize(
    ("form", "messages", "code"),
    [
        ("json", [{"data": "x" * 65537}], 40009),
        ("json", [{"data": "é" * 20000}] * 2, 40009),
        ("json", [{}] * 257, 40000),
        ("json", [], 40000),
        ("json", ["text"], 40013),
        ("json", [{"data": "half \ud83d"}], 40013),
        ("json", [{"extras": {"\ud83d": "x"}}], 40013),
        ("json", [{"extras": {"n": float("nan")}}], 40013),
        ("json", [{"extras": {"n": 2**64}}], 40013),
        ("json", [{"extras": nested(65)}], 40013),
        ("json", [{"data": "[" * 65 + "]" * 65, "encoding": "json"}], 40013),
        ("json", [{"data": "{", "encoding": "json"}], 40013),
        ("json", [{"data": "a!", "encoding": "base64"}], 40013),
        ("json", [{"data": "e30=", "encoding": "json/utf-8/base64"}], 40013),
        ("json", [{"extras": {"delta": {}}}], 40032),
        ("json", [{"id": "a"}, {"id": "a"}], 40031),
        ("json", [{"action": 4}], 40013),
        ("json", [{"action": 5}], 40003),
        ("msgpack", [{"extras": {1: "x"}}], 40013),
        ("msgpack", [{"extras": {"raw": b"x"}}], 40013),
    ],
)
async def test_a_bad_publish_costs_only_itself(relay, channel, form, messages, code):
    async with relay.client(format=form) as client:
        assert (await client.refusal(channel, *messages)).code == code
        await client.publish(channel, {"data": "x" * 65536})
    assert len(await relay.history(channel)) == 1


async def test_frames_and_bodies_have_a_size_limit(relay, channel):
    huge = {"data": "x" * limits.MAX_FRAME_BYTES}
    async with relay.client() as client:
        with pytest.raises(ConnectionClosed, match="1009"):
            await client.publish(channel, huge)
    response = await relay.request("POST", f"/channels/{channel}/messages", json=huge)
    assert response.status_code == 413


def test_endless_headers_are_refused(relay):
    with socket.create_connection(("127.0.0.1", relay.port), TIMEOUT) as client:
        client.sendall(b"GET /time HTTP/1.1\r\nX: ".ljust(MAX_HEADER_BYTES + 1, b"x"))
        assert client.recv(12) == b"HTTP/1.1 400"


async def test_a_stream_stops_growing_while_it_still_fits_a_frame(relay, channel):
    async with relay.client() as client:
        [serial] = await client.publish(channel, {"data": ""})
        escaped = "\x01" * 60_000  # six bytes each in JSON
        await client.publish(channel, append(serial, escaped))
        assert (await client.refusal(channel, append(serial, escaped))).code == 40009


async def test_browsers_are_held_to_a_rate_and_the_agent_is_not(relay, channel):
    batch = [{"data": "x"}] * limits.CALLER_BURST
    browser = token("alice", {channel: BROWSER})
    async with relay.client(browser) as one, relay.client(browser) as two, relay.client() as agent:
        await one.publish(channel, *batch)
        assert (await two.refusal(channel, *batch)).code == 42911
        for _ in range(3):
            await agent.publish(channel, *batch)


async def test_a_connection_holds_a_worker_s_channels_and_no_more(relay, channel):
    async with relay.client() as client:
        for n in range(limits.MAX_CHANNELS):
            await client.send(action=Op.ATTACH, channel=f"{channel}:{n}")
        for _ in range(limits.MAX_CHANNELS):
            assert (await client.next(Op.ATTACHED, Op.ERROR))["action"] == Op.ATTACHED
        assert (await client.attach(channel))["error"]["code"] == 90010


@pytest.mark.extended
async def test_a_viewer_that_never_reads_is_dropped_and_catches_up(relay, channel):
    narrow = socket.socket()
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    narrow.connect(("127.0.0.1", relay.port))
    dropped, sent = await relay.metric("slow_readers_total"), 0
    async with relay.client(socket_options={"sock": narrow}) as stalled, relay.client() as client:
        await stalled.attach(channel)
        stalled.websocket.transport.pause_reading()
        await client.attach(channel)
        while await relay.metric("slow_readers_total") == dropped:
            assert sent < 1000
            for _ in range(40):
                await client.publish(channel, {"name": str(sent), "data": "x" * 60_000})
                assert (await client.message())["name"] == str(sent)
                sent += 1

    async with relay.client() as again:
        assert (await again.attach(channel, channelSerial=stalled.position))["flags"] & RESUMED
        assert [int((await again.message())["name"]) for _ in range(sent)] == list(range(sent))
