"""Both spellings of the routes against a plain Agent, with tenants."""

import asyncio

import httpx
import pytest
from langgraph_sdk import errors

from stepwire import AgentSession, Invocation
from stepwire_temporal.testing.model import ToolCall
from tests.integration.threads.support import asking, http, messages_in, new_thread, streamed_texts
from tests.support import publish_only

pytestmark = pytest.mark.stack(
    "tests.integration.threads.support:agent",
    authorize="tests.integration.threads.support:authorize",
)


async def test_runs_belong_to_their_caller_and_threads_to_their_tenant(stack, connect, journal):
    alice, bob = await connect(stack, user="alice"), await connect(stack, user="bob")
    thread = await new_thread(alice, metadata={"topic": "shop"})
    other, bobs = await new_thread(alice), await new_thread(bob, metadata={"topic": "shop"})
    page = await stack.client(thread, headers={"x-user": "alice"})

    stack.model.on("Look", ToolCall("lookup", {"key": "k"}), "Found it.")
    stream = alice.runs.stream(thread, "agent", input=asking("Look"), stream_mode="messages-tuple")
    parts = [part async for part in stream]
    assert streamed_texts(parts) == ["value of k", "Found it."]
    assert journal.entries("lookup")[0]["caller"] == "alice"
    run_id = parts[0].data["run_id"]
    history = await (await stack.temporal_client()).get_workflow_handle(run_id).fetch_history()
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    stack.model.on("Again", ToolCall("lookup", {"key": "k"}), "Still there.")
    assert (
        messages_in(await alice.runs.wait(thread, "agent", input=["Again"]))[-1][1]
        == "Still there."
    )

    script = stack.model.on("Refund", ToolCall("refund", {"order": "42"}), "Not refunded.")
    waiting = await alice.runs.wait(thread, "agent", input=asking("Refund"))
    assert messages_in(waiting)[-1] == ("ai", "")
    request = {"tool": "refund", "args": {"order": "42"}, "needs": "approval"}
    assert waiting["__interrupt__"][0]["value"] == request
    sender = await connect(stack, user="alice", rights="read send")
    with pytest.raises(errors.PermissionDeniedError, match="approve"):
        await sender.runs.create(thread, "agent", command={"resume": True})
    with pytest.raises(errors.UnprocessableEntityError, match="true, false"):
        await alice.runs.create(thread, "agent", command={"resume": "no"})
    denial = {"resume": {"approved": False, "reason": "Too late."}}
    assert (
        messages_in(await alice.runs.wait(thread, "agent", command=denial))[-1][1]
        == "Not refunded."
    )
    assert "Too late." in script.requests[1].tool_results[-1]

    typed = await page.send("Typed in the page")
    assert messages_in(await alice.runs.join(thread, typed))[-1] == ("ai", "OK.")

    async def found(sdk, **query):
        return [each["thread_id"] for each in await sdk.threads.search(**query)]

    assert await found(alice) == [other, thread]
    assert (
        await found(alice, metadata={"topic": "shop"}) == await found(alice, offset=1) == [thread]
    )
    assert await found(alice, status="idle", limit=1, offset=1) == [thread]
    assert (await found(bob), await found(bob, ids=[thread])) == ([bobs], [])
    for attempt in (
        bob.threads.get(thread),
        bob.threads.get_history(thread),
        bob.threads.create(thread_id=thread, if_exists="do_nothing"),
        bob.threads.delete(thread),
        bob.runs.create(thread, "agent", input=asking("Hi"), if_not_exists="create"),
        bob.runs.get(bobs, run_id),
    ):
        with pytest.raises(errors.NotFoundError):
            await attempt
    async with http(stack, "bob") as stranger:
        assert (await stranger.get(f"/runs/{run_id}")).status_code == 404
        assert (await stranger.get(f"/api/token?sessionName={thread}")).status_code == 403
    with pytest.raises(errors.PermissionDeniedError):
        await (await connect(stack)).threads.search()
    with pytest.raises(errors.ConflictError):
        await alice.threads.create(thread_id=thread)

    named = await new_thread(alice, params={"prefix": "acme:"})
    await alice.threads.delete(thread)
    assert named.startswith("acme:")
    assert await found(alice) == [named, other]
    with pytest.raises(errors.NotFoundError):
        await alice.threads.get_state(thread)


@pytest.mark.stack(workers=0)
async def test_a_post_needs_no_body_and_no_length(stack):
    url = httpx.URL(stack.gateway.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)

    writer.write(b"POST /threads HTTP/1.1\r\nHost: gateway\r\nX-User: alice\r\n\r\n")  # as curl

    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    writer.close()
    await writer.wait_closed()


@pytest.mark.stack(workers=0)
async def test_text_parts_that_grow_in_turn_are_streamed_in_order(stack, connect):
    sdk, page = await connect(stack, user="alice"), await stack.client(headers={"x-user": "alice"})
    invocation, parts = Invocation(page.name, await publish_only(page, "Pets?")), []

    async with AgentSession(page.name, settings=stack.settings) as session:
        run = session.create_run(invocation)
        await run.start()
        stream = sdk.runs.join_stream(page.name, run.id, stream_mode="messages-tuple")

        async def read_until(text):
            async for part in stream:
                parts.append(part)
                if text and text in "".join(streamed_texts(parts)):
                    return

        async with run.create_step() as step:
            for key, delta in [("a", "Cats "), ("b", "Dogs ")]:
                await step.send({"type": "text-start", "id": key})
                await step.send({"type": "text-delta", "id": key, "delta": delta})
            await read_until("Cats ")
            await step.send({"type": "text-delta", "id": "a", "delta": "purr. "})
            await step.send({"type": "text-end", "id": "a"})
            await read_until("Dogs ")
            await step.send({"type": "text-delta", "id": "b", "delta": "bark."})
        await run.end()
        await read_until(None)

    assert streamed_texts(parts) == ["Cats purr. Dogs bark."]
