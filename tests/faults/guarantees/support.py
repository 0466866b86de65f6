import asyncio
import json
import re
from contextlib import suppress
from uuid import uuid4

import httpx

from stepwire import Refused
from stepwire.channel.connection import Connection
from stepwire.sessions.client.gateway import GatewayClient
from stepwire.wire.codec import encode
from stepwire.wire.events import Answer, UserPart
from stepwire.wire.message import Message
from stepwire_temporal.testing.model import ToolCall
from tests.support import calls, states, texts

PATIENCE = 60


async def finish(client, run_id):
    return await asyncio.wait_for(client.wait(run_id), PATIENCE)


async def until(client, condition):
    return await asyncio.wait_for(client.until(condition), PATIENCE)


async def shows(client, text):
    """Wait until the last message is `text`."""
    await until(client, lambda: texts(client)[-1:] == [text])


async def polled(ask):
    async with asyncio.timeout(PATIENCE):
        while not (value := await ask()):
            await asyncio.sleep(0.05)
    return value


def outcomes(client):
    """How each run that has ended looks."""
    return {run.id: json.dumps([run.status, run.messages]) for run in client.runs if run.end}


async def awaiting_refund(stack, client, *later_replies):
    """Gives a run that is suspended on an approval, the call's id, and the model's script."""
    script = stack.model.on(
        "Refund", ToolCall("refund", {"order": "42"}), *later_replies or ["Settled."]
    )
    run = await finish(client, await client.send("Refund"))
    assert (run.status, states(client)[-1]) == ("suspended", "approval-requested")
    return run, calls(client)[-1]["toolCallId"], script


async def workflow(stack, workflow_id):
    return (await stack.temporal_client()).get_workflow_handle(workflow_id)


async def workflow_closed(stack, workflow_id):
    """Wait until a workflow has closed, and give its status."""
    handle = await workflow(stack, workflow_id)

    async def status():
        name = (await handle.describe()).status.name
        return name != "RUNNING" and name

    return await polled(status)


async def worker_behind_proxy(stack, target):
    """One more worker, which reaches the `relay` or `temporal` through the proxy that is given."""
    if target == "relay":
        proxy = await stack.proxy(stack.relay)
        return await stack.add_worker(env={"STEPWIRE_RELAY_URL": proxy.url}), proxy
    proxy = await stack.proxy(f"http://{stack.temporal.address}")
    address = proxy.url.removeprefix("http://")
    return await stack.add_worker(env={"TEMPORAL_ADDRESS": address}), proxy


async def refusal_counts(stack):
    """How many errors the relay has sent, by code."""
    async with httpx.AsyncClient() as http:
        metrics = (await http.get(f"{stack.relay.monitor_url}/metrics")).text
    counts = re.findall(r'refusals_total\{code="(\d+)"\} (\S+)', metrics)
    return {int(code): float(count) for code, count in counts if float(count)}


def user_message(text):
    key = str(uuid4())
    part = {"type": "text", "text": text}
    return UserPart(event_id=str(uuid4()), message_id=key, ui_id=key, part=part)


def answer_to(run, call_id, decision, value=None):
    return Answer(
        event_id=str(uuid4()),
        message_id=run.drafts[-1].key,
        run_id=run.id,
        call_id=call_id,
        decision=decision,
        value=value,
    )


class Intruder:
    """A browser's token and a bare connection, with none of a client's manners."""

    def __init__(self, gateway_url, session, headers):
        self.session = session
        self.gateway = GatewayClient(gateway_url, session, headers)
        self.connection = Connection(self.gateway.token)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        await self.connection.close()
        await self.gateway.close()

    async def publish(self, event, *, channel=None):
        message = event if isinstance(event, Message) else encode(event)
        await (await self.connection.link()).publish(channel or self.session, [message])

    async def is_stored(self, event):
        """The relay turns a forgery away. Hosted Ably stores it, for each reader to refuse."""
        with suppress(Refused):
            await self.publish(event)
            return True
        return False

    async def ask(self, event):
        """Publish and POST."""
        await self.publish(event)
        return await self.gateway.invoke(event.event_id)
