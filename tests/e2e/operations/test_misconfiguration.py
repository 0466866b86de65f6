"""A process or a client that was set up wrongly says so, and does no harm."""

import asyncio
import base64
import os

import httpx
import pytest
from temporalio.client import Client

from stepwire import ClientSession, GatewayError, InvalidInput, StepwireError
from stepwire.ledger import Ledger
from stepwire_temporal import Gateway
from tests.apps import own
from tests.support import publish_only, texts


async def test_a_worker_with_a_wrong_setting_never_becomes_ready(start_stack, tmp_path):
    stack = await start_stack("tests.apps.own:app", workers=0, gateways=0)

    async def refused(cause, **env):
        with pytest.raises(StepwireError, match=f"Error: .*{cause}") as error:
            await stack.add_worker(env=env)
        assert "Traceback" not in str(error.value)

    await asyncio.gather(
        refused("no namespace 'absent'", TEMPORAL_NAMESPACE="absent"),
        refused("Profile 'absent' not found", TEMPORAL_PROFILE="absent"),
        refused("refused us", STEPWIRE_KEY="test.key:" + "w" * 32),
        refused(
            "cannot be written",
            STEPWIRE_LEDGER=f"sqlite:///{tmp_path}/absent/ledger.db",
            STEPWIRE_LEDGER_NAME="apart",
        ),
    )


@pytest.mark.extended
async def test_a_gateway_on_an_applications_own_temporal_client(start_stack):
    keys = {"STEPWIRE_ENCRYPTION_KEYS": base64.b64encode(os.urandom(32)).decode()}
    stack = await start_stack("tests.apps.own:app", workers=0, env=keys)
    temporal, client = await Client.connect(stack.temporal.address), await stack.client()
    gateway = Gateway(own.app, allow_anonymous=True, temporal=temporal, settings=stack.settings)
    body = {"sessionName": client.name, "inputEventId": await publish_only(client, "Hi")}

    async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway)) as http:
        started = (await http.post("http://gateway/api/chat", json=body)).json()
    handle = temporal.get_workflow_handle(started["invocationId"])
    first = (await handle.fetch_history()).events[0]
    await handle.terminate()

    assert body["inputEventId"].encode() not in first.SerializeToString()
    await gateway.aclose()


@pytest.mark.extended
async def test_deleting_a_message_that_no_worker_took_ends_the_watch(start_stack):
    stack = await start_stack("tests.apps.own:app", workers=0)
    client, temporal = await stack.client(), await stack.temporal_client()
    gateway = Gateway(own.app, allow_anonymous=True, temporal=temporal, settings=stack.settings)
    body = {"sessionName": client.name, "inputEventId": await publish_only(client, "Hi")}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway)) as http:
        started = (await http.post("http://gateway/api/chat", json=body)).json()
    [watch] = gateway._backend.watcher._tasks

    await client.delete()

    await asyncio.wait_for(watch, 30)
    await temporal.get_workflow_handle(started["invocationId"]).terminate()
    await gateway.aclose()


@pytest.mark.extended
async def test_a_client_acts_only_while_connected_and_can_connect_again(start_stack):
    stack = await start_stack("tests.apps.own:app", workers=0)
    proxy = await stack.proxy(stack.gateway)
    url = proxy.url.replace("://", "://ada:hunter2@")
    client = ClientSession(stack.session_name(), gateway=url, headers={"X-Token": "secret\n"})

    with pytest.raises(InvalidInput, match=r"connect\(\) first"):
        await client.send("Too early")
    await proxy.cut(refuse=True)
    with pytest.raises(GatewayError) as error:
        await client.connect()
    assert "hunter2" not in str(error.value)
    await proxy.release()
    async with client:
        await client.send("Hello")
    with pytest.raises(InvalidInput, match=r"connect\(\) first"):
        await client.send("Too late")

    async with client:
        assert texts(client) == ["Hello"]


async def test_a_new_default_ledger_is_announced(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        ledger = Ledger()
        await ledger.check()
        await ledger.close()

    assert caplog.text.count(str(tmp_path / "stepwire-ledger.db")) == 1


async def test_authorize_may_read_the_body_and_its_bugs_are_named(start_stack, caplog):
    stack = await start_stack("tests.apps.own:app", workers=0, gateways=0)

    async def authorize(request, session):
        return {"none": None, "true": True}[(await request.json())["inputEventId"]]

    gateway = Gateway(own.app, authorize=authorize, settings=stack.settings)
    transport = httpx.ASGITransport(gateway)
    async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as http:
        refused, mistyped, raised = [
            await http.post("/api/chat", json={"sessionName": "s", "inputEventId": key})
            for key in ("none", "true", "other")
        ]
    await gateway.aclose()

    assert [each.status_code for each in (refused, mistyped, raised)] == [403, 500, 500]
    assert "authorize failed" in raised.json()["error"]
    assert "must return a Caller" in caplog.text and "KeyError" in caplog.text
