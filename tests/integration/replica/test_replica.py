"""The gateway, the relay and a worker as one app."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI

from stepwire import Caller, ConfigurationError, Settings
from stepwire.channel.relay import WebSocketLink
from stepwire.limits import ANONYMOUS_ID
from stepwire.sessions.feeds.runtime import Runtime
from stepwire.wire.identity import caller_id
from stepwire_temporal import Gateway, Sessions
from stepwire_temporal.gateway.own_relay import store_beside
from stepwire_temporal.runs.plugin import runtime_of
from stepwire_temporal.testing.model import ToolCall
from tests.apps.agents import agent
from tests.integration.relay.test_stock_sdks import ably_python
from tests.support import eventually, texts

APP = "tests.apps.agents:agent"


async def test_a_turn_starts_eagerly_and_only_its_client_opens_a_socket(start_stack, monkeypatch):
    opened_by, initialize = [], WebSocketLink.__init__

    def noting(link, token, renew):
        opened_by.append(caller_id(token.client_id))
        initialize(link, token, renew)

    monkeypatch.setattr(WebSocketLink, "__init__", noting)
    stack = await start_stack(APP, replicas=1)
    stack.model.on("Look it up", ToolCall("lookup", {"key": "a"}), "Found.")
    client = await stack.client()

    run = await client.wait(await client.send("Look it up"))

    assert texts(client) == ["Look it up", "Found."]
    assert opened_by == [ANONYMOUS_ID]
    history = await (await stack.temporal_client()).get_workflow_handle(run.id).fetch_history()
    assert history.events[0].workflow_execution_started_event_attributes.eager_execution_accepted
    await stack.assert_agreement(client)


async def test_ablys_sdks_connect_at_the_root(start_stack, stock):
    stack = await start_stack(APP, replicas=1)
    stack.model.on("Hello", "Hi.")
    client = await stack.client()
    watcher = await stock(stack, client.name)
    relay = SimpleNamespace(url=stack.gateway.url, port=httpx.URL(stack.gateway.url).port)
    ably, heard = ably_python(relay, stack.env["STEPWIRE_KEY"]), []
    try:
        channel = ably.channels.get(client.name)
        await channel.subscribe(lambda message: heard.append(message.name))

        await client.wait(await client.send("Hello"))

        await eventually(lambda: "ai-run-end" in heard and texts(watcher) == ["Hello", "Hi."])
        assert "ai-run-end" in [message.name for message in (await channel.history()).items]
    finally:
        await ably.close()


def site_of(gateway, lifespan=True):
    site = FastAPI(lifespan=gateway.lifespan if lifespan else None)
    site.mount("/v1/agent", gateway)
    return site


async def test_the_kit_serves_a_site_that_is_its_own_relay_and_worker(start_stack):
    stack = await start_stack(APP, workers=0, gateways=0)
    stack.model.on("Hello", "Hi.")

    def create(app):
        return site_of(Gateway(app, allow_anonymous=True, relay=True, worker=True))

    site = await stack.add_site(create, relay=True)
    client = await stack.client(gateway=f"{site.url}/v1/agent")
    await client.wait(await client.send("Hello"))

    assert texts(client) == ["Hello", "Hi."]
    await stack.assert_agreement(client)


@pytest.fixture
async def alone(start_stack, monkeypatch):
    """An environment with Temporal, a key and a ledger, and no relay."""
    stack = await start_stack(APP, workers=0, gateways=0)
    await stack.relay.stop()
    monkeypatch.delenv("STEPWIRE_RELAY_URL")
    stack.agent = replace(agent, task_queue=stack.task_queue)
    return stack


def http_to(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://site")


async def test_its_worker_shares_its_feeds_and_leaves_them_open_at_a_drain(alone):
    gateway = Gateway(alone.agent, allow_anonymous=True, relay=True, worker=True)
    backend = gateway.sessions.backend

    async with gateway.lifespan():
        assert runtime_of((await backend.starter()).temporal) is backend.runtime
        await gateway.drain()

        await backend.runtime.ledger.check()


async def test_a_sites_own_sessions_need_only_the_key(alone):
    gateway = Gateway(alone.agent, allow_anonymous=True, relay=True, worker=True)
    second = Gateway(
        alone.agent,
        allow_anonymous=True,
        relay={"store": "sqlite:///" + str(alone.directory / "second.db")},
    )
    alone.model.on("Hello", "Hi.")

    async with gateway.lifespan(), Sessions(alone.agent) as sessions:
        run_id = await sessions.send("chat:1", "Hello", caller=Caller("ada"))
        assert (await sessions.wait("chat:1", run_id)).status == "complete"
        with pytest.raises(ConfigurationError, match="relay=True to one gateway only"):
            await second.lifespan().__aenter__()

    with pytest.raises(ConfigurationError, match="needs STEPWIRE_RELAY_URL"):
        Sessions(alone.agent)
    with pytest.raises(ConfigurationError, match="one for each lifespan"):
        await gateway.lifespan().__aenter__()


async def test_a_forgotten_lifespan_is_named(alone, caplog):
    gateway = Gateway(alone.agent, allow_anonymous=True, relay=True, worker=True)

    async with http_to(site_of(gateway, lifespan=False)) as http:
        for path in ("readyz", "api/token?sessionName=a"):
            assert (await http.get(f"/v1/agent/{path}")).status_code == 503

    assert "lifespan=gateway.lifespan" in caplog.text


async def test_a_worker_that_fails_fails_both_probes_and_spares_the_site(alone, caplog):
    gateway = Gateway(alone.agent, allow_anonymous=True, relay=True, worker=True)
    other = Settings(ledger=f"sqlite:///{alone.directory / 'other.db'}")

    async with gateway.lifespan(), http_to(gateway) as http:
        assert (await http.get("/readyz")).status_code == 200
        runtime = Runtime(other)
        await runtime.ledger_check.replace()
        await runtime.close()
        temporal = (await gateway.sessions.backend.starter()).temporal
        with pytest.raises(ConfigurationError):
            await runtime_of(temporal).check()  # as it does by itself, twice a minute

        with pytest.raises(ConfigurationError, match="different ledgers"):
            await asyncio.wait_for(gateway.wait(), 30)
        statuses = [(await http.get(path)).status_code for path in ("/healthz", "/readyz", "/time")]

    assert statuses == [503, 503, 200]
    assert "The worker has stopped" in caplog.text


@pytest.mark.parametrize(
    ("ledger", "store"),
    [
        ("sqlite:////data/stepwire-ledger.db", "sqlite:////data/stepwire-relay.db"),
        ("sqlite:////data/chat.sqlite", "sqlite:////data/chat-relay.sqlite"),
        ("sqlite:////data/relay.db", "sqlite:////data/relay-relay.db"),
        (" postgres://a:b%40@db/app?sslmode=require", "postgresql://a:b%40@db/app?sslmode=require"),
    ],
)
def test_the_channel_is_kept_with_the_ledger(ledger, store):
    assert store_beside(Settings(ledger=ledger)) == store
