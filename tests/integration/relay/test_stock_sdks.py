"""The unmodified Ably SDKs."""

import asyncio
import json

import pytest
from ably import AblyRealtime
from ably.types.message import Message

from tests.integration.relay.support import KEY, TIMEOUT, RelayProcess
from tests.support import ROOT, eventually

SCRIPT = ROOT / "tests" / "stock" / "relay-sdk.mjs"


def ably_python(relay, key=KEY, **options):
    return AblyRealtime(
        key,
        endpoint=f"127.0.0.1:{relay.port}/",
        tls=False,
        fallback_hosts=[],
        use_token_auth=True,
        connectivity_check_url=f"{relay.url}/time",
        realtime_request_timeout=1000,
        disconnected_retry_timeout=100,
        **options,
    )


@pytest.mark.parametrize("binary", [True, False])
async def test_ably_python_publishes_and_pages(relay, channel, binary):
    ably, received = ably_python(relay, use_binary_protocol=binary), asyncio.Queue()
    values = ["text", {"a": [1]}, b"\x00\xff"]
    try:
        chat = ably.channels.get(channel)
        await chat.subscribe(lambda message: received.put_nowait(message.data))
        for value in values:
            await chat.publish("name", value)
        assert [await asyncio.wait_for(received.get(), TIMEOUT) for _ in values] == values
        first = await chat.history(limit=2)
        second = await first.next()
        assert [message.data for message in first.items + second.items] == values[::-1]
        assert not second.has_next()
    finally:
        await ably.close()


@pytest.mark.extended
async def test_ably_python_streams_through_a_kill(sqlite_url):
    words, text = [f"{n} " for n in range(300)], ""

    def follow(message):
        nonlocal text
        text = text + message.data if message.action == 5 else message.data

    async def complete():
        return text.endswith(words[-1])

    with RelayProcess(sqlite_url) as relay:
        ably = ably_python(relay)
        try:
            chat = ably.channels.get("chat")
            await chat.subscribe(follow)
            [serial] = (await chat.publish("text", "")).serials
            appends = [
                asyncio.create_task(chat.append_message(Message(serial=serial, data=word)))
                for word in words
            ]
            await appends[0]
            relay.restart()
            await asyncio.wait_for(asyncio.gather(*appends), TIMEOUT)
            await eventually(complete)
        finally:
            await ably.close()
        assert [text] == await relay.data("chat") == ["".join(words)]


@pytest.mark.parametrize("form", ["json", "msgpack"])
async def test_ably_js(relay, channel, form):
    node = await asyncio.create_subprocess_exec(
        "node", SCRIPT, str(relay.port), KEY, channel, form, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await node.communicate()
    assert json.loads(output) == {
        "live": "one two three",
        "resumed": True,
        "sameConnection": True,
        "pages": [["one two three"], [{"a": 1}]],
        "rewound": "one two three",
        "refusals": [40900, 40013],
        "rules": "1",
    }
