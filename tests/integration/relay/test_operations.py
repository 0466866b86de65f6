import asyncio
import gc
import sqlite3
from contextlib import closing, suppress
from datetime import timedelta

import pytest
from websockets import ConnectionClosed

from stepwire.errors import ConfigurationError
from stepwire.relay import limits, serve
from stepwire.relay.channel import Channel
from stepwire.relay.protocol import Op
from tests.integration.relay.support import KEY, ServedRelay, free_port, play_turn, stream
from tests.support import eventually


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"key": "no-secret"}, "app.key:secret"),
        ({"store": "mysql://user:hunter2@127.0.0.1"}, "postgresql:// or redis://"),
        ({"store": "postgres://user:hunter2@127.0.0.1:port"}, "HOST/DATABASE"),
        ({"store": "postgres://user:@hunter2@127.0.0.1:{closed}"}, "@ as %40"),
        ({"store": "postgres://user:hunter2@127.0.0.1:{closed}"}, "PostgreSQL store .*refused"),
        ({"store": "postgres://127.0.0.1:{closed}?password=hunter2&colour=red"}, "colour"),
        ({"store": "sqlite:///"}, "sqlite:///FILE"),
        ({"store": "sqlite:///{tmp}"}, "Cannot open the store"),
        ({"store": "sqlite:///{tmp}/text"}, "not a database"),
        ({"store": "sqlite:///{tmp}/other.db"}, "some other database"),
        ({"store": "redis://:hunter2@127.0.0.1:port"}, "HOST:PORT"),
        ({"store": "redis://:hunter2@127.0.0.1:{closed}"}, "Cannot use the Redis store"),
        ({"store": "redis://127.0.0.1:{closed}?colour=red"}, "Redis store: .*colour"),
        ({"retention": timedelta(0)}, "retention"),
        ({"origins": "http://localhost"}, "origins must be a list"),
        ({"hosted": "false"}, "hosted must be True or False"),
    ],
)
async def test_a_bad_setting_is_named(setting, cause, tmp_path, sqlite_url):
    (tmp_path / "text").write_text("These are my notes. " * 20)
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE mine (x)")
    settings = {"key": KEY, "port": free_port(), "store": sqlite_url, **setting}
    settings["store"] = settings["store"].format(tmp=tmp_path, closed=free_port())
    with pytest.raises(ConfigurationError, match=cause) as raised:
        await serve(**settings)
    assert "hunter2" not in str(raised.value)


async def test_metrics_are_only_on_the_monitor_port(relay):
    assert (await relay.request("GET", "/metrics")).status_code == 404
    assert "stepwire_relay_connections" in (await relay.monitor("/metrics")).text
    assert (await relay.monitor("/time")).status_code == 404
    for probe in ("/healthz", "/readyz"):
        assert (await relay.monitor(probe)).is_success
        assert (await relay.request("GET", probe)).is_success


@pytest.mark.parametrize("setting", ["port", "monitor_port"])
async def test_a_busy_port_is_named(relay, sqlite_url, setting):
    with pytest.raises(ConfigurationError, match=f"port {relay.port}.*in use"):
        await serve(key=KEY, store=sqlite_url, **{"port": free_port(), setting: relay.port})


async def test_draining_acknowledges_everything_that_it_stores(sqlite_url):
    with ServedRelay(sqlite_url) as relay:
        assert (await relay.request("GET", "/healthz")).is_success
        async with relay.client() as client:
            for n in range(500):
                await client.submit("chat", {"id": str(n)})
            acknowledged = await client.reply()
            restarting = asyncio.create_task(asyncio.to_thread(relay.restart))
            with suppress(ConnectionClosed):
                while True:
                    acknowledged += await client.reply()
            assert client.websocket.close_code == 1012
        await restarting
        assert [message["serial"] for message in await relay.history("chat")] == acknowledged


@pytest.mark.extended_except("sqlite")
async def test_idle_channels_and_silent_sockets_leave_memory(new_store, channel, monkeypatch):
    monkeypatch.setattr(limits, "CLEANUP_S", 0.02)
    monkeypatch.setattr(limits, "IDLE_CHANNEL_S", 0)
    with ServedRelay(new_store()) as relay:
        monkeypatch.setattr(limits, "HEARTBEAT_S", 0.05)
        async with relay.client() as silent:
            await silent.attach(channel)
            await play_turn(silent, channel, 1)
            await silent.next(Op.HEARTBEAT)
            silent.websocket.transport.pause_reading()
            monkeypatch.setattr(limits, "SILENCE_S", 0.1)

            async def empty():
                return await relay.metric("connections") + await relay.metric("channels") == 0

            await eventually(empty)
        monkeypatch.undo()
        gc.collect()
        assert not [o for o in gc.get_objects() if type(o) is Channel and o.name == channel]
        async with relay.client() as client:
            assert (await client.refusal(channel, stream(1))).code == 40900
