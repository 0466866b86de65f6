"""Why `AblyLink` goes past the `ably` package's public API. If one fails, its workaround can go."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from ably import AblyRealtime
from ably.types.message import Message
from websockets import ConnectionClosed

from stepwire import Settings
from stepwire.channel import ably as ably_link
from stepwire.channel.connection import open_link
from stepwire.channel.tokens import agent_token
from stepwire.relay.connection import RealtimeConnection
from stepwire.relay.protocol import Op
from stepwire_temporal.testing.proxy import Proxy
from tests.integration.relay.support import KEY, TIMEOUT, ServedRelay, token


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    store = f"sqlite:///{tmp_path_factory.mktemp('hosted')}/relay.db"
    with ServedRelay(store, hosted=True) as relay:
        yield relay


@asynccontextmanager
async def stock_client(url):
    endpoint = f"{url.removeprefix('http://')}/"
    options = {"fallback_hosts": [], "connectivity_check_url": f"{url}/time", "tls": False}
    client = AblyRealtime(token=token(), endpoint=endpoint, queue_messages=False, **options)
    await client.connection.once_async("connected")
    yield client
    await client.close()


async def test_a_channel_object_drops_a_frame_over_one_message(hosted, channel):
    async with stock_client(hosted.url) as client:
        stock, heard = client.channels.get(channel), asyncio.Queue()
        await stock.subscribe(lambda message: heard.put_nowait(message.name))

        await stock.publish([Message("error"), Message("in the same frame")])
        await stock.publish("in the next frame", None)

        assert await asyncio.wait_for(heard.get(), TIMEOUT) == "in the next frame"


async def test_a_channel_object_hides_its_position_and_attaches_again_for_history(hosted, channel):
    async with stock_client(hosted.url) as client:
        await (stock := client.channels.get(channel)).attach()
        states = []
        stock.on(lambda change: states.append(change.current))

        await stock.history()

        assert "attaching" in states
        assert not [name for name in dir(stock) if "serial" in name and not name.startswith("_")]
        assert not hasattr(stock, "properties")


async def test_a_dropped_client_reconnects_and_logs_what_it_had_sent(hosted, channel, caplog):
    async with Proxy(hosted.url) as proxy, stock_client(proxy.url) as client:
        async with hosted.client() as watcher:
            await watcher.attach(channel)
            await proxy.hold(replies_only=True)
            publishing = asyncio.create_task(client.channels.get(channel).publish("n", "private"))
            await watcher.message()

        await proxy.cut()
        await proxy.release()
        with suppress(ConnectionClosed):
            await publishing
        if client.connection.state != "connected":
            await client.connection.once_async("connected")

    assert proxy.connections == 2
    assert "private" in caplog.text


@pytest.mark.parametrize("error", [None, {"code": 50300, "statusCode": 503, "message": "Busy."}])
async def test_our_link_notices_a_farewell_that_the_package_ignores(hosted, monkeypatch, error):
    async def get_token():
        return agent_token(Settings(key=KEY, relay_url=hosted.url).require_channel())

    def say_farewell(connection, frame):
        connection.send({"action": Op.DISCONNECTED, "error": error})

    monkeypatch.setattr(ably_link, "_PING_SECONDS", 0.2)
    link = await open_link(get_token)
    monkeypatch.setattr(RealtimeConnection, "_handle", say_farewell)

    await link.detach("any")

    await asyncio.wait_for(link.lost.wait(), 3)
    await link.close()
