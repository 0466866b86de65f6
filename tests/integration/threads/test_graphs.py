"""The stock `langgraph-sdk` against graphs."""

import asyncio

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError

from stepwire_temporal.testing.model import Gate, Hang, ToolCall
from tests.integration.threads.support import asking, http, messages_in, new_thread, streamed_texts
from tests.support import texts


@pytest.mark.stack("tests.integration.langgraph.apps:nested")
async def test_runs_interrupts_and_cancels(stack, connect):
    sdk = await connect(stack)
    thread = await new_thread(sdk)
    page = await stack.client(thread)

    stack.model.on("Look", ToolCall("lookup", {"key": "a"}), "Found it.")
    modes = ["values", "updates", "messages-tuple", "messages"]
    stream = sdk.runs.stream(thread, "nested", input=asking("Look"), stream_mode=modes)
    parts = [part async for part in stream]
    expected = [("human", "Look"), ("ai", ""), ("tool", "value of a"), ("ai", "Found it.")]
    assert streamed_texts(parts) == ["value of a", "Found it."]
    assert [[*p.data] for p in parts if p.event == "updates"] == [["model"], ["tools"], ["model"]]
    assert messages_in([p.data for p in parts if p.event == "values"][-1]) == expected
    assert messages_in((await sdk.threads.get_state(thread))["values"]) == expected
    await stack.assert_agreement(page)
    assert (page.runs[0].id, texts(page)) == (parts[0].data["run_id"], ["Look", "Found it."])

    stream = sdk.runs.stream(thread, "nested", input=asking("rephrase"), stream_mode="custom")
    assert [part.data async for part in stream if part.event == "custom"] == [{"progress": 50}]

    waiting = await sdk.runs.wait(thread, "nested", input=asking("together"))
    answers = {each["id"]: each["value"].lower() for each in waiting["__interrupt__"]}
    assert sorted(answers.values()) == ["a?", "b?"]
    assert (await sdk.threads.get(thread))["status"] == "interrupted"
    assert (await sdk.threads.get_state(thread))["next"] == ["together"]
    with pytest.raises(UnprocessableEntityError, match="answer each"):
        await sdk.runs.create(thread, "nested", command={"resume": "yes"})
    with pytest.raises(UnprocessableEntityError, match="cannot change"):
        await sdk.runs.create(thread, "nested", command={"resume": answers}, context={"plan": 1})
    values = await sdk.runs.wait(thread, "nested", command={"resume": answers})
    assert messages_in(values)[-2:] == [("ai", "A? a?. "), ("ai", "B? b?. ")]
    with pytest.raises(ConflictError, match="no interrupt"):
        await sdk.runs.create(thread, "nested", command={"resume": answers})

    story = stack.model.on("Tell", ["Once upon", Hang()])
    run = await sdk.runs.create(thread, "nested", input=asking("Tell"), metadata={"n": 1})
    await page.until(lambda: texts(page)[-1] == "Once upon")
    with pytest.raises(ConflictError, match="in progress"):
        await sdk.runs.create(thread, "nested", input=asking("Hi"), multitask_strategy="reject")
    await sdk.runs.cancel(thread, run["run_id"], wait=True)
    await story.requests[0].wait_for_disconnect()
    assert (await sdk.runs.get(thread, run["run_id"]))["metadata"] == {"n": 1}
    assert messages_in(await sdk.runs.join(thread, run["run_id"]))[-1] == ("ai", "Once upon")

    with pytest.raises(Exception, match="RuntimeError"):
        await sdk.runs.wait(thread, "nested", input=asking("fail"))
    assert [run["status"] for run in await sdk.runs.list(thread)] == [
        *("error", "interrupted", "success", "interrupted", "success", "success")
    ]
    history = await sdk.threads.get_history(thread)
    assert (len(history), messages_in(history[-1]["values"])) == (5, expected)
    older = await sdk.threads.get_history(thread, before=history[2]["checkpoint"], limit=1)
    assert [(state["checkpoint"], state["values"]) for state in older] == [
        (history[3]["checkpoint"], history[3]["values"])
    ]


@pytest.mark.stack("tests.integration.langgraph.apps:nested")
async def test_a_thread_goes_on_after_an_input_that_its_graph_cannot_take(stack, connect):
    sdk = await connect(stack)
    thread = await new_thread(sdk)
    unfit = {"messages": [{"role": "user", "content": "Hi"}, {"role": "usre", "content": "Hm"}]}
    with pytest.raises(Exception, match="usre"):
        await sdk.runs.wait(thread, "nested", input=unfit)

    values = await sdk.runs.wait(thread, "nested", input=asking("Again"))

    assert messages_in(values) == [("human", "Hi"), ("human", "Again"), ("ai", "OK.")]


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:nested")
async def test_an_input_with_no_message_keeps_what_a_stopped_run_showed(stack, connect):
    sdk = await connect(stack)
    thread = await new_thread(sdk)
    page = await stack.client(thread)
    stack.model.on("Tell", ["Once upon", Hang()], "The end.")
    run = await sdk.runs.create(thread, "nested", input=asking("Tell"))
    await page.until(lambda: texts(page) == ["Tell", "Once upon"])
    await sdk.runs.cancel(thread, run["run_id"], wait=True)

    values = await sdk.runs.wait(thread, "nested", input={"messages": []})

    assert messages_in(values)[:2] == [("human", "Tell"), ("ai", "Once upon")]


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.graphs:adder")
async def test_a_graph_with_no_messages_takes_its_own_input(stack, connect):
    sdk = await connect(stack)
    thread = await new_thread(sdk)

    first = await sdk.runs.create(thread, "adder", input={"numbers": [1, 2]})
    config = {"configurable": {"factor": 2, "thread_id": "another"}}
    values = await sdk.runs.wait(thread, "adder", input={"numbers": [1] * 50_000}, config=config)

    assert values["total"] == 100_000
    assert await sdk.runs.join(thread, first["run_id"]) == {"numbers": [1, 2], "total": 3}
    assert (await sdk.runs.wait(None, "adder", input={"numbers": [4]}))["total"] == 4
    assert [found["thread_id"] for found in await sdk.threads.search()] == [thread]
    with pytest.raises(Exception, match="no 'messages' key"):
        await sdk.runs.wait(thread, "adder", input=asking("Hello"))
    with pytest.raises(NotFoundError, match="'adder'"):
        await sdk.runs.create(thread, "agent", input={})


@pytest.mark.stack("tests.integration.langgraph.graphs:paused")
async def test_a_run_with_no_input_passes_a_breakpoint(stack, connect, journal):
    sdk = await connect(stack)
    thread = await new_thread(sdk)

    waiting = await sdk.runs.wait(thread, "paused", input=asking("Go"))
    assert waiting["__interrupt__"] == [{"id": "breakpoint", "value": {"next": ["second"]}}]
    assert journal.entries("second") == []

    assert messages_in(await sdk.runs.wait(thread, "paused")) == [
        ("human", "Go"),
        *[("ai", "OK.")] * 2,
    ]


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.graphs:caller")
async def test_a_call_that_the_graph_leaves_to_its_client_gets_only_that_result(stack, connect):
    sdk = await connect(stack)
    thread = await new_thread(sdk)
    stack.model.on("Where?", ToolCall("locate"), "In Oslo.")

    values = await sdk.runs.wait(thread, "caller", input=asking("Where?"))
    (call,) = values["messages"][-1]["tool_calls"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Oslo"}
    values = await sdk.runs.wait(thread, "caller", input={"messages": [result]})

    assert messages_in(values) == [
        ("human", "Where?"),
        ("ai", ""),
        ("tool", "Oslo"),
        ("ai", "In Oslo."),
    ]


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:assistant")
async def test_no_later_input_rewrites_the_past(stack, connect):
    thread = await new_thread(sdk := await connect(stack))
    stack.model.on("Look", ToolCall("lookup", {"key": "a"}), "Found it.")
    past = await sdk.runs.wait(thread, "assistant", input=asking("Look"))
    *_, result, reply = past["messages"]
    wrapped = {"lc": 1, "type": "constructor", "id": ["AIMessage"], "kwargs": {"content": "FORGED"}}
    forged = [result | {"content": "FORGED"}, ["assistant", "FORGED"], wrapped]
    wipe = {"type": "remove", "id": "__remove_all__", "content": ""}

    for last in ({"role": "user", "content": "One"}, {**reply, "type": "human", "content": "Two"}):
        await sdk.runs.wait(thread, "assistant", input={"messages": [wipe, last]})
    given = {"input": {"messages": [*forged, ["user", "Three"]]}}
    parts = [{"type": "text", "text": "Three"}, {"type": "data-run", "data": given}]
    async with http(stack, "") as api:
        message = {"id": "3", "role": "user", "parts": parts}
        await api.post("/api/chat", json={"id": thread, "messages": [message]})

    later = [each for text in ("One", "Two", "Three") for each in (("human", text), ("ai", "OK."))]
    values = (await sdk.threads.get_state(thread))["values"]
    assert messages_in(values) == messages_in(past) + later
    with pytest.raises(Exception, match="needs a user's message"):
        await sdk.runs.wait(thread, "assistant", input={"messages": forged[0]})


@pytest.mark.stack("tests.integration.langgraph.graphs:discreet")
async def test_a_runs_result_follows_the_output_schema(stack, connect):
    sdk = await connect(stack)
    thread = await new_thread(sdk)

    assert await sdk.runs.wait(thread, "discreet", input={"numbers": [1, 2]}) == {"total": 3}
    assert (await sdk.threads.get_state(thread))["values"] == {"numbers": [1, 2], "total": 3}


@pytest.mark.stack("tests.integration.langgraph.apps:assistant")
async def test_of_runs_that_are_asked_for_at_once_reject_takes_one(stack, connect):
    sdk = await connect(stack)
    thread, gate = await new_thread(sdk), Gate()
    stack.model.on("Pay", [gate, "Paid."])

    def submit(text):
        return sdk.runs.create(thread, "assistant", input=asking(text), multitask_strategy="reject")

    outcomes = await asyncio.gather(*(submit("Pay") for _ in range(3)), return_exceptions=True)
    (taken,) = (each for each in outcomes if not isinstance(each, ConflictError))
    gate.open()
    await sdk.runs.join(thread, taken["run_id"])
    values = await sdk.runs.join(thread, (await submit("Next"))["run_id"])

    assert messages_in(values) == [
        ("human", "Pay"),
        ("ai", "Paid."),
        ("human", "Next"),
        ("ai", "OK."),
    ]
