"""The real `useStream` hook, as Agent Chat UI calls it. The conformance suite has the faults."""

import io
import random
from base64 import b64encode
from contextlib import AsyncExitStack
from dataclasses import replace
from uuid import uuid4

import pytest
from langgraph_sdk.errors import ConflictError, UnprocessableEntityError
from PIL import Image

from stepwire_temporal.testing.model import Cut, Gate, ToolCall
from tests.apps.agents import agent
from tests.apps.hooks import Recorder
from tests.conformance.agents import spoken
from tests.integration.threads.support import asking, authorize, http, messages_in, new_thread
from tests.stock.front_ends import FrontEnd, call, transcript_of
from tests.support import said

pytestmark = pytest.mark.stack(agent)

GRAPH = "tests.integration.langgraph.apps:assistant"
INTERVIEWER = "tests.integration.ai_sdk.app:agent"
ASSISTANTS = {"agent": "agent", "graph": "assistant"}
each_kind = pytest.mark.parametrize(
    "kind", ["agent", pytest.param("graph", marks=pytest.mark.stack(GRAPH))]
)


@pytest.fixture
async def open_tab(stack):
    async with AsyncExitStack() as cleanup:

        async def open_tab(session=None, **options):
            tab = FrontEnd("use-stream", stack.gateway.url, session or str(uuid4()), **options)
            await cleanup.enter_async_context(tab)
            return tab

        yield open_tab


def turns(*texts):
    return [{("user", "reply")[at % 2]: text} for at, text in enumerate(texts)]


async def rests_on(tab, *transcript):
    await tab.until(lambda: not tab.busy and tab.transcript == list(transcript))


async def test_edits_regenerations_and_branches(stack, open_tab):
    stack.model.on("Cats?", "Purr.", "Meow.")
    stack.model.on("Dogs?", "Woof.")
    more = stack.model.on("More?", "No more.")
    tab = await open_tab()
    await tab.call("send", "Hi")
    await rests_on(tab, *turns("Hi", "OK."))
    await tab.call("send", "Cats?")
    await rests_on(tab, *turns("Hi", "OK.", "Cats?", "Purr."))

    await tab.call("regenerate", "Purr.")
    await rests_on(tab, *turns("Hi", "OK.", "Cats?", "Meow."))
    assert [*tab.state["switchers"].values()] == ["2/2"]
    await tab.call("edit", "Cats?", "Dogs?")
    await rests_on(tab, *turns("Hi", "OK.", "Dogs?", "Woof."))
    assert tab.state["switchers"] == {"Dogs?": "3/3"}

    await tab.call("switchBranch", "Dogs?", -2)
    await rests_on(tab, *turns("Hi", "OK.", "Cats?", "Purr."))
    await tab.call("send", "More?")
    whole = turns("Hi", "OK.", "Cats?", "Purr.", "More?", "No more.")
    await rests_on(tab, *whole)
    assert said(more.requests[0]) == ["Hi", "OK.", "Cats?", "Purr.", "More?"]
    assert transcript_of((await stack.client(tab.session)).messages) == whole

    reloaded = await open_tab(tab.session)
    await rests_on(reloaded, *whole)
    await reloaded.call("edit", "Hi", "Hello")
    await rests_on(reloaded, *turns("Hello", "OK."))
    await reloaded.call("switchBranch", "Hello", -1)
    await rests_on(reloaded, *whole)
    await reloaded.call("forge", "And?")
    await rests_on(reloaded, *whole, *turns("And?", "OK."))
    assert tab.errors == reloaded.errors == []


@pytest.mark.extended
@pytest.mark.parametrize(
    "app",
    [
        GRAPH,
        pytest.param("tests.conformance.pydantic_agent:app", marks=pytest.mark.extended),
        pytest.param("tests.conformance.openai_agent:app", marks=pytest.mark.extended),
        pytest.param("tests.apps.hooks:chat", marks=pytest.mark.extended),
    ],
)
async def test_every_kind_of_app(start_stack, app):
    stack = await start_stack(app, in_process=True)
    stack.model.on("Cats?", ["Lost", gate := Gate(), Cut()], "Purr.", "Meow.")
    stack.model.on("Dogs?", "Woof.")
    after = stack.model.on("And?", "No more.")
    async with FrontEnd("use-stream", stack.gateway.url, str(uuid4())) as tab:
        await tab.call("send", "Cats?")
        await tab.shows(*turns("Cats?", "Lost"))
        gate.open()
        await rests_on(tab, *turns("Cats?", "Purr."))

        await tab.call("regenerate", "Purr.")
        await rests_on(tab, *turns("Cats?", "Meow."))
        await tab.call("edit", "Cats?", "Dogs?")
        await rests_on(tab, *turns("Dogs?", "Woof."))
        await tab.call("switchBranch", "Dogs?", -1)
        await rests_on(tab, *turns("Cats?", "Meow."))
        await tab.call("forge", "And?")
        await rests_on(tab, *turns("Cats?", "Meow.", "And?", "No more."))

        assert spoken(after.requests[0]) == ["Cats?", "Meow.", "And?"]
        assert transcript_of((await stack.client(tab.session)).messages) == tab.transcript
        assert tab.errors == []


@pytest.mark.extended
async def test_a_tab_that_joins_a_reply_never_shows_any_of_it_twice(stack, open_tab):
    lookup = ["Looking.", ToolCall("lookup", {"key": "k"})]
    stack.model.on("Look", lookup, ["Found ", gate := Gate(), "it."])
    before = [*turns("Look", "Looking."), call("lookup", {"key": "k"}, "value of k")]
    first = await open_tab(showsTools=True)
    await first.call("send", "Look")
    await first.shows(*before, {"reply": "Found "})

    second = await open_tab(first.session)
    await second.until(lambda: "Look" in second.state["shown"])  # it has begun to replay
    await second.shows(*before, {"reply": "Found "})
    gate.open()

    for tab in (first, second):
        await rests_on(tab, *before, {"reply": "Found it."})
        whole = "Look|Looking.|value of k|Found it."
        assert [text for text in tab.state["shown"] if not whole.startswith(text)] == []
    (tool,) = first.state["tools"]
    assert (tool["name"], tool["state"], tool["result"]) == ("lookup", "completed", "value of k")


@pytest.mark.extended
@each_kind
async def test_a_large_image_reaches_the_model_and_comes_back(stack, open_tab, kind):
    noise = Image.frombytes("RGB", (600, 600), random.Random(0).randbytes(600 * 600 * 3))
    noise.save(png := io.BytesIO(), "PNG")
    data = b64encode(png.getvalue()).decode()
    block = {"type": "image", "mimeType": "image/png", "data": data, "metadata": {"name": "a.png"}}
    script = stack.model.on("What is it?", "Noise.")
    tab = await open_tab()

    await tab.call("send", "What is it?", [block])

    await rests_on(tab, *turns("What is it?", "Noise."))
    assert tab.state["messages"][0]["content"] == [{"type": "text", "text": "What is it?"}, block]
    assert f"data:image/png;base64,{data}" in str(script.requests[0].messages)
    _, file = (await stack.client(tab.session)).messages[0]["parts"]
    assert (file["filename"], file["url"][:14]) == ("a.png", "stepwire-file:")


async def test_the_approval_form(stack, open_tab, journal):
    first, second = {"order": "1"}, {"order": "2"}
    both = [ToolCall("refund", first), ToolCall("refund", second)]
    script = stack.model.on("Refund", both, "One of two.")
    stack.model.on("Again", ToolCall("refund", first))
    stack.model.on("Once more", ToolCall("refund", first))
    never_mind = stack.model.on("Never mind", "Fine.")
    tab = await open_tab()
    await tab.call("send", "Refund")
    await tab.until(lambda: not tab.busy and tab.state["interrupts"])

    for interrupt in tab.state["interrupts"]:
        assert [each["args"] for each in interrupt["value"]["action_requests"]] == [first, second]
        assert interrupt["value"]["review_configs"][0]["allowed_decisions"] == ["approve", "reject"]
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"order": "3"}}}
    approve = {"type": "approve"}
    for decisions, cause in [([approve], "each of 2"), ([approve, edit], "say what to change")]:
        await tab.call("answer", decisions)
        await tab.until(lambda: not tab.busy and cause in (tab.state["error"] or ""))  # noqa: B023
    await tab.call("answer", [approve, {"type": "reject", "message": "Too late."}])
    decided = [call("refund", first, "refunded 1"), call("refund", second, "denied")]
    await rests_on(tab, {"user": "Refund"}, *decided, {"reply": "One of two."})
    assert "Too late." in script.requests[1].tool_results[-1]

    await tab.call("send", "Again")
    await tab.until(lambda: not tab.busy and tab.state["interrupts"])
    await tab.call("resolve")
    await tab.until(lambda: not tab.busy and not tab.state["interrupts"])
    assert (await stack.client(tab.session)).runs[-1].status == "cancelled"

    await tab.call("send", "Once more")
    await tab.until(lambda: not tab.busy and tab.state["interrupts"])
    await tab.call("send", "Never mind")
    await tab.until(lambda: not tab.busy and tab.transcript[-1] == {"reply": "Fine."})
    assert "FORGED" not in str(never_mind.requests[0].messages)
    assert (tab.state["interrupts"], tab.state["error"]) == ([], None)
    assert [entry["order"] for entry in journal.entries("refund")] == ["1"]


@pytest.mark.extended
async def test_leaving_the_page_does_not_stop_what_was_approved(stack, connect):
    script = stack.model.on("Refund", ToolCall("refund", {"order": "1"}), [gate := Gate(), "Done."])
    thread = await new_thread(sdk := await connect(stack))
    await sdk.runs.wait(thread, "agent", input=asking("Refund"))
    command = {"resume": {"decisions": [{"type": "approve"}]}}
    body = {"input": {}, "command": command, "on_disconnect": "cancel"}

    async with http(stack, "") as api:
        async with api.stream("POST", f"/threads/{thread}/runs/stream", json=body) as response:
            await script.wait_for_request(2)
        await api.get("/info")  # by when the gateway has seen the connection close
        gate.open()
        values = (await api.get(response.headers["content-location"] + "/join")).json()

    assert messages_in(values)[-1] == ("ai", "Done.")


async def test_a_repeated_request_starts_nothing_twice(stack, connect):
    thread = await new_thread(sdk := await connect(stack))

    async def run_twice(**fields):
        runs = [await sdk.runs.create(thread, "agent", **fields) for _ in range(2)]
        (run_id,) = {run["run_id"] for run in runs}
        return messages_in(await sdk.runs.join(thread, run_id))

    async def parent():
        return (await sdk.threads.get_history(thread))[0]["parent_checkpoint"]

    for text in ("Hi", "Same id"):
        await run_twice(input={"messages": [{"type": "human", "id": "1", "content": text}]})
    await run_twice(checkpoint=await parent())
    await run_twice(checkpoint=await parent())
    edited = await run_twice(input=asking("Other"), checkpoint=await parent())

    assert [text for _, text in edited] == ["Hi", "OK.", "Other", "OK."]
    assert len(await sdk.runs.list(thread)) == len(await sdk.threads.get_history(thread)) == 5
    (cut_off,) = await sdk.threads.get_history(thread, limit=1)
    with pytest.raises(UnprocessableEntityError, match="higher limit"):
        await sdk.runs.create(thread, "agent", checkpoint=cut_off["parent_checkpoint"])
    with pytest.raises(UnprocessableEntityError, match="not one of"):
        await sdk.runs.create(thread, "agent", input=asking("Hi"), checkpoint_id="nowhere")
    first = cut_off["parent_checkpoint"]["checkpoint_id"]
    forked = await sdk.runs.wait(thread, "agent", input=asking("Fork"), checkpoint_id=first)
    assert [text for _, text in messages_in(forked)] == ["Hi", "OK.", "Fork", "OK."]


@pytest.mark.extended
@each_kind
async def test_a_late_or_repeated_answer_decides_no_later_call(stack, connect, kind):
    stack.model.on("Refund", *(ToolCall("refund", {"order": order}) for order in "12"), "Done.")
    thread, assistant = await new_thread(sdk := await connect(stack)), ASSISTANTS[kind]
    (first,) = (await sdk.runs.wait(thread, assistant, input=asking("Refund")))["__interrupt__"]
    seen = (await sdk.threads.get_history(thread))[0]["checkpoint"]
    by_id = {"resume": {first["id"]: True}}
    waiting = await sdk.runs.wait(thread, assistant, command=by_id)

    for late in ({"command": by_id}, {"command": {"resume": True}, "checkpoint": seen}):
        with pytest.raises(ConflictError, match="already answered"):
            await sdk.runs.create(thread, assistant, **late)

    state = (await sdk.threads.get_history(thread))[0]
    assert state["interrupts"] == waiting["__interrupt__"] != [first]
    timely = {"command": {"resume": True}, "checkpoint": state["checkpoint"]}
    assert messages_in(await sdk.runs.wait(thread, assistant, **timely))[-1] == ("ai", "Done.")


@pytest.mark.extended
@pytest.mark.stack(INTERVIEWER)
async def test_an_answer_by_id_settles_neither_the_calls_next_wait_nor_a_later_runs(stack, connect):
    stack.model.on("Go", ToolCall("interview"), "Done.")
    stack.model.on("Again", ToolCall("locate"))
    thread = await new_thread(sdk := await connect(stack))

    async def answer(interrupt, text):
        run = await sdk.runs.create(thread, "agent", command={"resume": {interrupt["id"]: text}})
        return await sdk.runs.join(thread, run["run_id"])

    (first,) = (await sdk.runs.wait(thread, "agent", input=asking("Go")))["__interrupt__"]
    (second,) = (await answer(first, "one"))["__interrupt__"]
    with pytest.raises(ConflictError, match="already answered"):
        await answer(first, "one")
    assert messages_in(await answer(second, "two"))[-2] == ("tool", '["one","two"]')

    await sdk.runs.wait(thread, "agent", input=asking("Again"))
    for late in (first, second):
        with pytest.raises(ConflictError, match="already answered"):
            await answer(late, "one")


@pytest.mark.extended
async def test_a_repeated_regeneration_from_a_bare_checkpoint_joins_it(stack, connect):
    stack.model.on("Cats?", "Purr.", [gate := Gate(), "Meow."])
    thread = await new_thread(sdk := await connect(stack))
    for text in ("Hi", "Cats?"):
        await sdk.runs.wait(thread, "agent", input=asking(text))
    at = (await sdk.threads.get_history(thread))[1]["checkpoint"]

    first, again = [await sdk.runs.create(thread, "agent", checkpoint=at) for _ in range(2)]
    gate.open()

    assert first["run_id"] == again["run_id"]


@pytest.mark.extended
async def test_the_list_has_conversations_from_any_client(stack, connect):
    page, sdk = await stack.client(), await connect(stack)
    await page.wait(await page.send("Typed in the page"))

    (found,) = await sdk.threads.search(metadata={"graph_id": "agent"}, limit=100)

    assert found["values"]["messages"][0]["content"] == "Typed in the page"
    assert await sdk.threads.search(metadata={"graph_id": "another"}) == []
    async with http(stack, "") as api:
        assert (await api.get("/info")).json() == {"assistant_id": "agent", "flags": {}}
        padded = {"input": asking("Hi"), "metadata": {"padding": "x" * 2**20}}
        assert (await api.post(f"/threads/{page.name}/runs/stream", json=padded)).status_code == 413


@pytest.mark.extended
async def test_rights_and_hooks_hold_for_forms_and_checkpoints(start_stack, connect, journal):
    app = replace(agent, name="app", on_input=Recorder().on_input)
    stack = await start_stack(app, in_process=True, authorize=authorize, env=journal.env)
    stack.model.on("Refund", ToolCall("refund", {"order": "1"}))
    thread = await new_thread(sdk := await connect(stack, user="ann"))
    await sdk.runs.wait(thread, "agent", input=asking("Refund"))
    parent = (await sdk.threads.get_history(thread))[0]["parent_checkpoint"]
    url = f"/threads/{thread}/runs/stream"
    needs = [
        ("approve", {"input": {}, "command": {"resume": {"decisions": [{"type": "approve"}]}}}),
        ("cancel", {"input": {}, "command": {"goto": "__end__"}}),
        ("send", {"checkpoint": parent}),
        ("send", {"checkpoint": parent, "input": asking("Other")}),
    ]

    async with http(stack, "ann") as ann:
        for right, body in needs:
            others = " ".join({"read", "send", "approve", "cancel"} - {right})
            assert (await ann.post(url, json=body, headers={"x-rights": others})).status_code == 403
            assert (await ann.post(url, json=body, headers={"x-user": "eve"})).status_code == 404
        refused = await ann.post(url, json={"checkpoint": parent, "input": asking("Forbidden")})

    assert "That is not allowed." in refused.text
    assert (len(stack.model.requests), journal.entries("refund")) == (1, [])
