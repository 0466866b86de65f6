"""What the `Sessions` service promises, asked of the service itself and through each protocol.

A new protocol adds a driver to `DRIVERS`. A driver raises the service's own errors.
"""

import asyncio
import json
from contextlib import AsyncExitStack, aclosing, contextmanager
from dataclasses import replace
from uuid import uuid4

import httpx
import pytest

from stepwire import Caller
from stepwire.errors import GatewayError, InvalidInput, Refused
from stepwire.wire.identity import child_session
from stepwire_temporal.gateway import events
from stepwire_temporal.gateway.auth import Forbidden, NotFound, NotOwner
from stepwire_temporal.gateway.caller_session import CallAnswer
from stepwire_temporal.gateway.sessions import Sessions
from stepwire_temporal.testing.model import Cut, Gate, Hang, ToolCall
from tests.apps import own
from tests.apps.agents import agent
from tests.integration.threads.support import asking, authorize
from tests.support import calls, publish_only, texts

pytestmark = pytest.mark.stack(agent, authorize=authorize)

ALICE, BOB = Caller("alice"), Caller("bob")


def headers(caller):
    return {"x-user": caller.id, "x-rights": " ".join(caller.rights)}


class ServiceDriver:
    def __init__(self, stack, sessions, cleanup):
        self.sessions = sessions

    async def send(self, name, caller, text):
        async with self.sessions.open(name, caller) as session:
            return (await session.send(text)).id

    async def approve(self, name, caller):
        async with self.sessions.open(name, caller) as session:
            return (
                await session.answer({calls(session)[-1]["toolCallId"]: CallAnswer("approved")})
            ).id

    async def cancel(self, name, caller, run_id):
        async with self.sessions.open(name, caller) as session:
            await session.cancel(run_id)

    async def read(self, name, caller):
        async with self.sessions.open(name, caller) as session:
            return texts(session)

    async def delete(self, name, caller):
        await self.sessions.delete(name, caller)

    async def follow(self, name, caller, invocation_id):
        """The text of each step that stands, after each change."""
        said = {}
        async with self.sessions.open(name, caller) as session:
            async for _, event in session.follow(session.invocation(invocation_id)):
                match event:
                    case events.PartStarted(part={"type": "text"}):
                        said[event.attempt, event.index] = ""
                    case events.PartDelta() if (event.attempt, event.index) in said:
                        said[event.attempt, event.index] += event.text
                    case events.StepWithdrawn():
                        said = {key: text for key, text in said.items() if key[0] != event.attempt}
                yield list(said.values())


class NativeDriver:
    """Our own client, which publishes to the channel and then calls `/api`."""

    def __init__(self, stack, sessions, cleanup):
        self.stack = stack

    @contextmanager
    def translating(self):
        try:
            yield
        except GatewayError as error:
            assert error.status == 403
            raise (NotOwner if "no access" in str(error) else Forbidden)(str(error)) from None
        except Refused as error:  # the channel checks rights before the gateway can
            raise (Forbidden if "may not" in str(error) else Refused)(str(error)) from None

    async def call(self, name, caller, action):
        with self.translating():
            return await action(await self.stack.client(name, headers=headers(caller)))

    async def send(self, name, caller, text):
        return await self.call(name, caller, lambda client: client.send(text))

    async def approve(self, name, caller):
        async def approve(client):
            await client.approve(calls(client)[-1]["toolCallId"])
            await client.until(lambda: len(client.runs[-1].openings) > 1)
            return client.runs[-1].invocation_id

        return await self.call(name, caller, approve)

    async def cancel(self, name, caller, run_id):
        await self.call(name, caller, lambda client: client.cancel(run_id))

    async def read(self, name, caller):
        with self.translating():
            return texts(await self.stack.client(name, headers=headers(caller)))

    async def delete(self, name, caller):
        await self.call(name, caller, lambda client: client.delete())

    async def follow(self, name, caller, invocation_id):
        client = await self.stack.client(name, headers=headers(caller))
        async with aclosing(client.updates()) as updates:
            while True:
                run = next((run for run in client.runs if run.invocation_id == invocation_id), None)
                parts = [part for each in (run.messages if run else ()) for part in each["parts"]]
                is_over = run and run.status != "active"  # it may change during the yield
                yield [part["text"] for part in parts if part["type"] == "text"]
                if is_over:
                    return
                await anext(updates)


class ThreadDriver:
    def __init__(self, stack, sessions, cleanup):
        self.http = httpx.AsyncClient(base_url=f"{stack.gateway.url}/threads", timeout=30)
        cleanup.push_async_callback(self.http.aclose)

    async def call(self, method, path, caller, **options):
        response = await self.http.request(method, path, headers=headers(caller), **options)
        if error := {403: Forbidden, 404: NotOwner, 409: Refused}.get(response.status_code):
            raise error(response.json()["error"])
        return response.raise_for_status().content and response.json()

    async def send(self, name, caller, text):
        body = {"input": asking(text)}
        return (await self.call("POST", f"/{name}/runs", caller, json=body))["run_id"]

    async def approve(self, name, caller):
        body = {"command": {"resume": True}}
        return (await self.call("POST", f"/{name}/runs", caller, json=body))["run_id"]

    async def cancel(self, name, caller, run_id):
        await self.call("POST", f"/{name}/runs/{run_id}/cancel", caller)

    async def read(self, name, caller):
        values = (await self.call("GET", f"/{name}/state", caller))["values"]
        return [message["content"] for message in values.get("messages", [])]

    async def delete(self, name, caller):
        await self.call("DELETE", f"/{name}", caller)

    async def follow(self, name, caller, invocation_id):
        said, path = {}, f"/{name}/runs/{invocation_id}/stream?stream_mode=messages-tuple"
        async with self.http.stream("GET", path, headers=headers(caller)) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: ["):
                    chunk, _ = json.loads(line.removeprefix("data: "))
                    if chunk["type"] == "remove":
                        del said[chunk["id"]]
                    elif chunk["type"] == "AIMessageChunk" and chunk["content"]:
                        said[chunk["id"]] = said.get(chunk["id"], "") + chunk["content"]
                yield list(said.values())


DRIVERS = {"service": ServiceDriver, "native": NativeDriver, "threads": ThreadDriver}


def service(stack, settings=None):
    app = replace(agent, task_queue=stack.task_queue)
    return aclosing(Sessions(app, settings=settings or stack.settings))


@pytest.fixture
async def sessions(stack):
    async with service(stack) as sessions:
        yield sessions


@pytest.fixture(params=DRIVERS)
async def driver(request, stack, sessions):
    async with AsyncExitStack() as cleanup:
        yield DRIVERS[request.param](stack, sessions, cleanup)


async def created(sessions, name=None):
    """A session that Alice owns."""
    async with sessions.open(name or str(uuid4()), ALICE) as session:
        assert await session.create({"topic": "shop"})
        return session.name


async def last(stream):
    return [each async for each in stream][-1]


async def until(stream, wanted):
    async for each in stream:
        if each == wanted:
            return
    pytest.fail(f"The stream ended without showing {wanted}.")


async def test_a_reply_is_followed_through_a_retry_and_then_read(stack, sessions, driver):
    name, gate = await created(sessions), Gate()
    stack.model.on("Tell", ["Lost", gate, Cut()], ["Whole ", "story."])

    run_id = await driver.send(name, ALICE, "Tell")
    stream = driver.follow(name, ALICE, run_id)
    await until(stream, ["Lost"])
    gate.open()

    assert await last(stream) == ["Whole story."]
    assert await last(driver.follow(name, ALICE, run_id)) == ["Whole story."]
    assert await driver.read(name, ALICE) == ["Tell", "Whole story."]


@pytest.mark.extended_except("service")
async def test_an_approval_takes_its_right_and_counts_once(stack, sessions, driver, journal):
    name = await created(sessions)
    stack.model.on("Refund", ToolCall("refund", {"order": "42"}), "Refunded.")
    assert await last(driver.follow(name, ALICE, await driver.send(name, ALICE, "Refund"))) == []

    with pytest.raises(Forbidden):
        await driver.approve(name, Caller("alice", ["read", "send", "cancel"]))
    resumed = await driver.approve(name, ALICE)

    assert await last(driver.follow(name, ALICE, resumed)) == ["Refunded."]
    with pytest.raises(Refused, match=r"already decided|no interrupt"):
        await driver.approve(name, ALICE)
    assert journal.entries("refund")[0]["order"] == "42"
    assert len(journal.entries("refund")) == 1


@pytest.mark.extended_except("threads")
async def test_a_run_is_cancelled_and_only_then_its_session_deleted(stack, sessions, driver):
    name, story = await created(sessions), stack.model.on("Tell", ["Once", Hang()])
    limited = Caller("alice", ["read", "approve"])
    with pytest.raises(Forbidden):
        await driver.send(name, limited, "Tell")
    run_id = await driver.send(name, ALICE, "Tell")
    stream = driver.follow(name, ALICE, run_id)
    await until(stream, ["Once"])

    with pytest.raises(Forbidden):
        await driver.cancel(name, limited, run_id)
    with pytest.raises(Refused, match="in progress"):
        await driver.delete(name, ALICE)
    await driver.cancel(name, ALICE, run_id)

    assert await last(stream) == ["Once"]
    await story.requests[0].wait_for_disconnect()
    with pytest.raises(Forbidden):
        await driver.delete(name, limited)
    await driver.delete(name, ALICE)
    assert not await sessions.list(owner=ALICE.id)
    assert (await sessions.export(name, ALICE))["messages"] == []


@pytest.mark.stack(workers=0)
async def test_a_bare_uuid_is_its_owners_and_authorize_decides_any_other_name(sessions, driver):
    private, shared = await created(sessions), await created(sessions, "acme:support")

    for attempt in (
        driver.read(private, BOB),
        driver.read(child_session(private, "run", "call"), BOB),
        driver.send(private, BOB, "Hi"),
        driver.delete(private, BOB),
    ):
        with pytest.raises(NotOwner):
            await attempt
    assert await driver.read(private, ALICE) == await driver.read(shared, ALICE) == []
    assert await driver.read(shared, BOB) == []
    assert {info.name for info in await sessions.list(owner=ALICE.id)} == {shared, private}
    assert not await sessions.list(owner=BOB.id)


@pytest.mark.parametrize("hosted", [False, True], ids=["relay", "hosted"])
async def test_writes_are_the_callers_own_and_open_no_connection(start_stack, journal, hosted):
    stack = await start_stack(agent, gateways=0, hosted=hosted)
    stack.model.on("Look", ToolCall("lookup", {"key": "k"}), "Found it.")
    proxy = await stack.proxy(stack.relay)
    settings = stack.settings.model_copy(update={"relay_url": proxy.url})

    async def ask(sessions, caller, text):
        async with sessions.open("shared", caller) as session:
            await session.wait(await session.send(text))

    async with service(stack, settings) as sessions:
        await ask(sessions, ALICE, "Hi")
        connections = proxy.connections
        for number in range(8):
            async with sessions.open("shared", Caller(f"user-{number}")) as session:
                await session.cancel(f"no-such-run-{number}")
        await ask(sessions, BOB, "Look")

    assert proxy.connections - connections <= 2  # requests that overlap each need a kept socket
    assert journal.entries("lookup")[0]["caller"] == "bob"


async def test_a_message_that_is_sent_again_starts_nothing_twice(stack, sessions):
    async def send(caller=ALICE, text="Hi", **options):
        async with sessions.open("again", caller) as session:
            handle = await session.send(text, message_id="first", **options)
            await session.wait(handle)
            return handle.id

    raced = await asyncio.gather(send(), send(), send())

    assert {*raced, await send(), await send(overlap="reject")} == {raced[0]}
    for different in (send(text="Bye"), send(BOB)):
        with pytest.raises(Refused, match="is taken"):
            await different
    async with sessions.open("again", ALICE) as session:
        assert (texts(session), len(stack.model.requests)) == (["Hi", "OK."], 1)
        assert session.messages[0]["id"] == "first"
        with pytest.raises(InvalidInput, match="message's id"):
            await session.send("Hi", message_id="")
        with pytest.raises(NotFound):
            session.invocation("nothing")


async def test_an_edit_starts_a_branch(stack, sessions):
    stack.model.on("Bye", "Farewell.")
    async with sessions.open("branches", ALICE) as session:
        await session.wait(await session.send("Hi", message_id="first"))

        await session.wait(await session.send("Bye", edits="first"))
        assert texts(session) == ["Bye", "Farewell."]


async def test_a_run_is_steered_and_stopped_with_findings(stack, sessions):
    stack.model.on("Dig", ["So far", gate := Gate()])
    deeper = stack.model.on("Deeper", ["Deep", Hang()])
    async with sessions.open("dig", ALICE) as session:
        handle = await session.send("Dig")
        await gate.reached()
        assert (await session.steer("Deeper")).run_id == handle.run_id
        gate.open()
        await deeper.wait_for_request(1)

        run_id, findings = await session.stop("Enough.", wait=True)

        assert (run_id, findings) == (handle.run_id, handle.run.findings)
        assert (handle.run.stop_reason, bool(findings)) == ("Enough.", True)


async def test_a_message_overlaps_only_with_work_that_is_ahead_of_it(stack, sessions):
    stack.model.on("Tell", ["Once", gate := Gate()])
    stack.model.on("Refund", ToolCall("refund", {"order": "42"}))

    async def send(text, overlap, caller=ALICE):
        async with sessions.open("busy", caller) as session:
            return (await session.send(text, overlap=overlap)).id

    raced = await asyncio.gather(*(send("Tell", "reject") for _ in "abc"), return_exceptions=True)
    (taken,) = (each for each in raced if not isinstance(each, Refused))
    await gate.reached()
    with pytest.raises(Forbidden, match="cancel"):
        await send("Refund", "interrupt", Caller("alice", ["read", "send"]))

    async with sessions.open("busy", ALICE) as session:
        await session.wait(waiting := await session.send("Refund", overlap="interrupt"))
        assert (session.invocation(taken).status, waiting.status) == ("cancelled", "suspended")
        await session.wait(after := await session.send("Hi", overlap="reject"))
        assert after.status == "complete"


@pytest.mark.extended
@pytest.mark.stack(workers=0)
async def test_an_old_message_is_in_the_way_only_if_it_has_a_workflow(stack, sessions, monkeypatch):
    monkeypatch.setattr("stepwire_temporal.gateway.caller_session._LAUNCH_MS", -60_000)
    await publish_only(await stack.client("old", headers=headers(ALICE)), "Never brought here")

    async with sessions.open("old", ALICE) as session:
        handle = await session.send("First", overlap="reject")
        with pytest.raises(Refused, match="in progress"):
            await session.send("Second", overlap="reject")

        await session.cancel()
        await session.wait(handle)
        assert handle.status == "cancelled"


@pytest.mark.parametrize(("app", "takes_them"), [(agent, True), (own.app, False)])
async def test_readers_are_told_whether_the_app_takes_steer_and_stop(start_stack, app, takes_them):
    stack = await start_stack(app, authorize=authorize, workers=0)
    url = f"{stack.gateway.url}/api/token?sessionName=any"

    async with httpx.AsyncClient(headers=headers(Caller("reader", ["read"]))) as api:
        token = (await api.get(url)).json()

    assert token["capabilities"] == {"steer": takes_them, "stop": takes_them}
