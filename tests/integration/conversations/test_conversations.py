"""Lists, titles, owners and erasure, as clients and jobs meet them."""

import asyncio
import re
from dataclasses import replace
from uuid import uuid4

import pytest

from stepwire import Caller, ClientConversations, GatewayError, InvalidInput
from stepwire.sessions.feeds.runtime import Runtime
from stepwire_temporal import Sessions, StateView, subagent
from stepwire_temporal.testing.model import Hang, HttpError, ToolCall
from tests.apps.agents import agent
from tests.e2e.docs.test_docs import python_examples
from tests.integration.investigations.support import cards, give
from tests.integration.threads.support import asking, http
from tests.support import ROOT, texts

ANN = Caller("ann")


def authorize(request, session):
    """A name that has a tenant in it is for that tenant's users, and the admin's."""
    if not (user := request.headers.get("x-user")):
        return None
    if session.startswith("closed:") or (session.startswith("acme:") and user == "eve"):
        return None
    rights = ["read"] if user == "viewer" else ["read", "send", "approve", "cancel"]
    return Caller(user, rights, any_owner=user == "admin")


class NotesView(StateView):
    async def state(self, run):
        values, upcoming = await super().state(run)
        return values | {"notes": "not in any message"}, upcoming


pytestmark = pytest.mark.stack(replace(agent.to_app(), state=NotesView()), authorize=authorize)


@pytest.fixture
async def sessions(stack):
    app = replace(agent, task_queue=stack.task_queue)
    async with Sessions(app, settings=stack.settings) as sessions:
        yield sessions


def conversations(stack, user):
    return ClientConversations(stack.gateway.url, headers={"x-user": user})


def shown(page):
    return [(each.name, each.title, each.status) for each in page]


async def test_a_list_has_sessions_however_they_began(stack, sessions, monkeypatch):
    stack.model.on("Refund", ToolCall("refund", {"order": "1"}))
    stack.model.on("Break", HttpError(400))
    story = stack.model.on("Story", ["Once", Hang()])
    hers = conversations(stack, "ann")
    page = await stack.client("acme:page", headers={"x-user": "ann"})
    await page.wait(await page.send("  Two\nlines\x1b " + "long " * 40))
    await sessions.wait("job", await sessions.send("job", "Refund", caller=ANN))
    await sessions.wait("closed:1", await sessions.send("closed:1", "Hi", caller=ANN))
    async with http(stack, "ann") as api:
        body = {"input": asking("Break"), "if_not_exists": "create", "assistant_id": "agent"}
        await api.post("/threads/thread/runs/wait", json=body)
        bob = await stack.client("acme:page", headers={"x-user": "bob"})
        await bob.send("Story")
        await bob.until(lambda: texts(bob)[-1] == "Once")

        title = ("Two lines " + "long " * 14)[:-1] + "…"
        expected = [
            ("acme:page", title, "active"),
            ("thread", "Break", "error"),
            ("job", "Refund", "suspended"),
        ]
        assert shown(await hers.list()) == expected
        first = await hers.list(limit=1)
        assert shown(first) + shown(await hers.list(after=first.next)) == expected
        assert shown(await hers.list(prefix="acme:")) == expected[:1]
        assert not await conversations(stack, "bob").list()
        assert len(await sessions.list(owner="ann")) == 4

        opened, feed = [], Runtime.feed
        with monkeypatch.context() as patch:
            patch.setattr(
                Runtime, "feed", lambda *call, **how: opened.append(call[1]) or feed(*call, **how)
            )
            found = (await api.post("/threads/search", json={"status": "error"})).json()
        assert [each["thread_id"] for each in found] == ["thread"]
        assert "job" not in opened

    await bob.cancel()
    await story.requests[0].wait_for_disconnect()
    await bob.rename(" Bedtime\n<b>story</b> ")
    await bob.wait(await bob.send("Thanks"))
    assert shown(await hers.list(limit=1)) == [("acme:page", "Bedtime <b>story</b>", "idle")]
    await hers.delete("acme:page")
    assert shown(await hers.list()) == expected[1:]


@pytest.mark.stack(agent, authorize=authorize, workers=0)
async def test_refusals_and_a_message_that_no_worker_has_taken(stack, sessions):
    await sessions.send("acme:1", "Hello", caller=ANN)
    hers = conversations(stack, "ann")
    assert shown(await hers.list()) == [("acme:1", "Hello", "idle")]

    for attempt, status, cause in [
        (hers.rename("acme:1", " \n"), 400, "1 to 200 characters"),
        (hers.rename("acme:1", "x" * 201), 400, "1 to 200 characters"),
        (hers.rename("acme:2", "Title"), 404, "no such session"),
        (hers.list(limit=0), 400, "limit"),
        (hers.list(after="nonsense"), 400, "not a cursor"),
        (hers.list(prefix="*"), 400, "not a session name"),
        (conversations(stack, "viewer").rename("acme:1", "Title"), 403, "right to send"),
        (conversations(stack, "eve").rename("acme:1", "Title"), 403, "no access"),
        (conversations(stack, "").list(), 403, "no access"),
    ]:
        with pytest.raises(GatewayError, match=cause) as raised:
            await attempt
        assert raised.value.status == status
    for arguments in ({}, {"name": "acme:1", "owner": "ann"}):
        with pytest.raises(InvalidInput, match="either"):
            await sessions.erase(**arguments)

    assert await sessions.erase("acme:1") == ["acme:1"]
    assert not await hers.list()


async def test_ownership_is_one_rule_on_every_route(stack, sessions):
    private, shared = str(uuid4()), "acme:support"
    async with http(stack, "ann") as api:
        for name in (private, shared):
            await api.post("/threads", json={"thread_id": name, "metadata": {"mood": "low"}})
        body = {"input": asking("Hi"), "assistant_id": "agent", "metadata": {"mood": "low"}}
        await api.post(f"/threads/{shared}/runs/wait", json=body)

    async def view(user, name):
        """What the thread routes show, after checking that the others agree on letting them in."""
        async with http(stack, user) as api:
            query = {"sessionName": name}
            answers = [
                await api.get(f"/threads/{name}"),
                await api.get(f"/threads/{name}/runs"),
                await api.get(f"/threads/{name}/history"),
                await api.get("/api/token", params=query),
                await api.get("/api/session", params=query),
                await api.patch("/api/session", params=query, json={"title": "Title"}),
            ]
        [is_let_in] = {answer.is_success for answer in answers}
        return "".join(answer.text for answer in answers) if is_let_in else None

    assert await view("bob", private) is await view("eve", shared) is None
    assert "low" in await view("admin", private)
    for user in ("ann", "admin"):
        assert re.search(r'"low".*"notes".*"low"', await view(user, shared))
    as_guest = await view("bob", shared)
    assert '"Hi"' in as_guest and not re.search('"low"|"notes"', as_guest)
    assert (await sessions.owner(private), await sessions.owner("other")) == ("ann", None)


async def test_erasing_a_user_stops_their_runs_and_leaves_no_text(stack, sessions):
    story = stack.model.on("Zebra story", ["Once", Hang()])
    stack.model.on("Zebra refund", ToolCall("refund", {"order": "1"}))
    busy = await stack.client("busy", headers={"x-user": "ann"})
    await busy.send("Zebra story")
    await busy.until(lambda: texts(busy)[-1] == "Once")
    await busy.send("Zebra, queued")
    await busy.rename("Zebra title")
    await sessions.wait("waits", await sessions.send("waits", "Zebra refund", caller=ANN))
    unsent = await stack.client("unsent", headers={"x-user": "ann"})
    await unsent.upload(b"Zebra file", "text/plain")
    await sessions.wait("bobs", await sessions.send("bobs", "Hello", caller=Caller("bob")))

    assert sorted(await sessions.erase(owner="ann")) == ["busy", "unsent", "waits"]

    await story.requests[0].wait_for_disconnect()
    await busy.until(lambda: not busy.messages)
    assert not await conversations(stack, "ann").list()
    assert shown(await sessions.list(owner="bob")) == [("bobs", "Hello", "idle")]
    files = [*stack.directory.glob("ledger.db*")]
    assert files and not any(b"Zebra" in file.read_bytes() for file in files)


async def test_a_job_sends_as_a_caller_once_and_can_regenerate(stack, sessions, journal):
    stack.model.on("Look", ToolCall("lookup", {"key": "k"}), "Found.", "Found again.")

    run_id = await sessions.send("job", "Look", caller=ANN, message_id="hook-1")
    run = await sessions.wait("job", run_id)

    assert (run.status, run.messages[0]["parts"][-1]["text"]) == ("complete", "Found.")
    assert await sessions.send("job", "Look", caller=ANN, message_id="hook-1") == run_id
    assert [entry["caller"] for entry in journal.entries("lookup")] == ["ann"]
    with pytest.raises(InvalidInput, match="no such run"):
        await sessions.wait("job", "other")
    async with sessions.open("job", ANN) as session:
        await session.wait(await session.regenerate())
        assert texts(session) == ["Look", "Found again."]


@pytest.mark.extended
async def test_the_manuals_examples(stack, sessions):
    examples = {}
    for source in python_examples("docs/conversations.md"):
        exec(source, examples)
    app = replace(agent, task_queue=stack.task_queue)

    for order in "12":
        assert await examples["on_shipment"](app, "ann", order, "event") == "complete"
    assert await examples["tidy_up"](stack.gateway.url, {"x-user": "ann"}) == ["Current"]
    client = await stack.client("chat:ann:sales", headers={"x-user": "ann"})
    assert await examples["sum_up"](client) == b"city,sales\nOslo,3\n"
    assert "Oslo,3" in str(stack.model.requests[-1].messages)

    (script,) = re.findall(r"```ts\n(.*?)```", (ROOT / "docs/conversations.md").read_text(), re.S)
    script = script.replace('"stepwire"', f'"{(ROOT / "client_js/dist/index.js").as_uri()}"')
    script = 'const headers = { "x-user": "ann" };' + script.replace("/agent", stack.gateway.url)
    node = await asyncio.create_subprocess_exec("node", "--input-type=module", "-e", script)
    assert await node.wait() == 0
    assert shown(await sessions.list(owner="ann")) == [("chat:ann:sales", "Current", "idle")]

    assert await examples["forget"](sessions, "ann") == 1


@pytest.mark.extended
@pytest.mark.parametrize("hosted", [False, pytest.param(True, marks=pytest.mark.extended)])
async def test_erasure_stops_a_sub_agent_which_is_in_no_list(start_stack, hosted):
    helper, endings = subagent(replace(agent, tools=[]), name="ask", description="Ask."), []
    boss = replace(agent, tools=[helper], on_end=lambda run: endings.append(run.status))
    stack = await start_stack(boss, hosted=hosted)
    stack.model.on("Go", give("ask", "Dig"))
    digging = stack.model.on("Dig", ["Digging", Hang()])
    async with Sessions(replace(boss, task_queue=stack.task_queue)) as sessions:
        await sessions.send("test:boss", "Go", caller=ANN)
        client = await stack.client("test:boss")
        await client.until(lambda: cards(client))
        child = await stack.client(cards(client)[0]["session"])
        await child.until(lambda: "Digging" in texts(child))
        assert shown(await sessions.list(owner="ann")) == [("test:boss", "Go", "active")]

        assert await sessions.erase(owner="ann") == ["test:boss"]

        await digging.requests[0].wait_for_disconnect()
        await child.until(lambda: not child.messages)
        assert not await sessions.list(owner="ann")
        assert endings == ["cancelled"]
