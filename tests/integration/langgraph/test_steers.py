"""A steer reaches a running graph once, where a model will read it."""

import asyncio

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

from stepwire import Refused
from stepwire_temporal.langgraph import durable
from stepwire_temporal.testing.model import Gate, Hang, ToolCall
from tests.integration.investigations.support import controls
from tests.integration.langgraph.support import assert_screen_matches_state, prompt, say
from tests.support import calls, texts


@pytest.mark.extended_except("assistant")
@pytest.mark.parametrize("name", ["assistant", "nested"])
async def test_a_steer_is_read_after_the_running_tools(start_stack, journal, name):
    stack = await start_stack(f"tests.integration.langgraph.apps:{name}")
    stack.model.on("Work", ToolCall("hold", {"gate": "g"}), "Unsteered.")
    steered = stack.model.on("In French", "Oui.", "Encore.")
    client = await stack.client()

    run_id = await client.send("Work")
    await journal.wait_for("hold")
    await (await controls(stack, client)).steer("In French")
    journal.open("g")
    run = await client.wait(run_id)

    assert client.capabilities == {"steer": True, "stop": False}
    assert prompt(steered.requests[0])[-2:] == [("tool", "g opened"), ("user", "In French")]
    assert (run.status, run.unread_steers, len(stack.model.requests)) == ("complete", [], 2)
    assert (texts(client), len(journal.entries("hold"))) == (["Work", "", "In French", "Oui."], 1)
    await assert_screen_matches_state(stack, client)

    await client.wait(await client.regenerate(client.messages[-1]["id"]))
    assert prompt(steered.requests[1]) == prompt(steered.requests[0])

    # The graph is given it once, even if it is stopped before its state has it.
    stack.model.on("Again", ToolCall("hold", {"gate": "h"}), "Unsteered.")
    stack.model.on("Shorter", ["Well", Hang()])
    following = stack.model.on("Next", "Fine.")
    run_id = await client.send("Again")
    await journal.wait_for("hold", 2)
    await client.steer("Shorter")
    journal.open("h")
    await client.until(lambda: texts(client)[-1] == "Well")
    await client.cancel()
    await client.wait(run_id)
    await say(client, "Next")
    assert prompt(following.requests[0])[-4:] == [
        *(("tool", "h opened"), ("user", "Shorter"), ("assistant", "Well"), ("user", "Next"))
    ]
    await assert_screen_matches_state(stack, client)


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:nested")
async def test_a_steer_during_a_reply_waits_for_a_node_that_has_a_model(stack):
    client = await stack.client()

    async def steered(scene, steer):
        stack.model.on(scene, ["One. ", gate := Gate()])
        script = stack.model.on(steer, "Two.")
        run_id = await client.send(scene)
        await gate.reached()
        await (await controls(stack, client)).steer(steer)
        gate.open()
        run = await client.wait(run_id)
        assert (run.status, run.unread_steers, texts(client)[-2:]) == (
            "complete",
            [],
            [steer, "Two."],
        )
        [request] = script.requests
        return prompt(request)[-2:]

    assert await steered("twice", "Go on") == [("assistant", "One. "), ("user", "Go on")]
    assert len(stack.model.requests) == 2
    # The last node gets the reply that it expects, and the graph is then invoked again.
    assert await steered("shout", "More") == [("assistant", "ONE. "), ("user", "More")]

    stack.model.on("Refund", ToolCall("refund", {"order": "42"}))
    script = stack.model.on("And apologise", "Sorry.")
    await say(client, "Refund")
    await (await controls(stack, client)).steer("And apologise")
    await client.wait(await client.answer(calls(client)[-1]["toolCallId"], "yes"))
    assert prompt(script.requests[0])[-2:] == [("tool", "refunded"), ("user", "And apologise")]


@pytest.mark.extended
async def test_a_graph_with_a_providers_own_sdk_is_not_run_again_for_a_steer_it_read(start_stack):
    searches, may_end = asyncio.Queue(), asyncio.Event()

    async def search(state):
        searches.put_nowait(state)
        await may_end.wait()

    async def answer(state):
        return {"messages": [AIMessage(f"You said: {state['messages'][-1].content}")]}

    graph = StateGraph(MessagesState).add_sequence([search, answer]).add_edge(START, "search")
    stack = await start_stack(durable(graph.compile(), name="app"))
    client = await stack.client()

    run_id = await client.send("Find it")
    await searches.get()
    await (await controls(stack, client)).steer("In French")
    may_end.set()
    run = await client.wait(run_id)

    assert texts(client) == ["Find it", "In French", "You said: In French"]
    assert (run.status, run.unread_steers, searches.qsize()) == ("complete", [], 0)


@pytest.mark.extended
async def test_a_graph_with_no_messages_declares_that_it_takes_none(start_stack, graphs):
    assert durable(graphs.assistant).steers and not durable(graphs.adder).steers

    stack = await start_stack(durable(graphs.assistant, name="app", steers=False))
    stack.model.on("Hello", ["Hi", gate := Gate()])
    client = await stack.client()
    run_id = await client.send("Hello")
    await gate.reached()
    with pytest.raises(Refused, match="takes this"):
        await (await controls(stack, client)).steer("Faster")
    gate.open()
    await client.wait(run_id)

    assert (client.capabilities["steer"], texts(client)) == (False, ["Hello", "Hi"])
