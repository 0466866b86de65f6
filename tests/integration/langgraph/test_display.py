"""What viewers are shown of a graph's calls, messages and usage."""

import pytest

from stepwire.fold.parts import INTERRUPTED, NOT_RUN
from stepwire_temporal.langgraph import durable
from stepwire_temporal.testing.model import Gate, HalfToolCall, Hang, Raw, ToolCall, Usage
from tests.apps.hooks import Recorder, authorize
from tests.integration.langgraph.support import (
    accept_any_call_ids,
    assert_screen_matches_state,
    saved_values,
    say,
)
from tests.support import calls, states, texts


def ids_in(request):
    made = [call["id"] for message in request.messages for call in message.get("tool_calls", ())]
    return made, [
        message["tool_call_id"] for message in request.messages if message["role"] == "tool"
    ]


def delta(**fields):
    return Raw({"choices": [{"index": 0, "delta": fields}]})


def call_piece(index, arguments, **function):
    call = {"index": index, "id": "", "function": {"arguments": arguments, **function}}
    return delta(role="assistant", tool_calls=[call])


@pytest.mark.stack("tests.integration.langgraph.apps:assistant")
async def test_each_call_has_its_own_card_whatever_the_graph_calls_it(stack, journal, monkeypatch):
    accept_any_call_ids(monkeypatch)
    client = await stack.client()

    # The first call ends last, and only its arguments tell it from the second.
    stack.model.on("Same", [ToolCall("hold", {"gate": gate}, id="x") for gate in "ab"], "Done.")
    run_id = await client.send("Same")
    journal.open("b")
    await client.until(lambda: states(client) == ["input-available", "output-available"])
    journal.open("a")
    await client.wait(run_id)
    assert [call["output"] for call in calls(client)] == ["a opened", "b opened"]

    empty = [call_piece(n, f'{{"key": "{n}"}}', name="lookup") for n in range(2)]
    posing = ToolCall("lookup", {"key": "2"}, id="interrupt-1")
    stack.model.on("Empty", empty, posing, "Done.")
    await say(client, "Empty")
    assert [call["output"] for call in calls(client)[2:]] == [f"value of {n}" for n in range(3)]

    # After a Stop, the graph gets one result for each, under the id that it knows.
    both = [ToolCall("hold", {"gate": "never"}, id="x"), ToolCall("lookup", {"key": "k"}, id="x")]
    stack.model.on("Stop", both)
    following = stack.model.on("Next", "Fine.")
    run_id = await client.send("Stop")
    await client.until(lambda: calls(client)[-1].get("output") == "value of k")
    await client.cancel()
    await client.wait(run_id)
    await say(client, "Next")

    given = ["x", "x", "", "", "interrupt-1", "x", "x"]
    assert ids_in(following.requests[0]) == (given, given)
    assert following.requests[0].messages[-2]["content"] == "value of k"
    assert following.requests[0].messages[-3]["content"] in (
        f"Error: {INTERRUPTED}",
        f"Error: {NOT_RUN}",
    )
    assert len({call["toolCallId"] for call in calls(client)}) == len(given)
    await assert_screen_matches_state(stack, client)


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:assistant")
async def test_arguments_stream_and_a_call_that_never_ran_gets_a_result(stack, journal):
    client, gate = await stack.client(), Gate()
    pieces = [call_piece(0, '{"key": ', name="lookup"), gate, call_piece(0, '"a"}')]
    stack.model.on("Look", ["Looking. ", *pieces], "Found.")
    run_id = await client.send("Look")
    await client.until(lambda: states(client) == ["input-streaming"])
    gate.open()
    run = await client.wait(run_id)
    assert (calls(client)[0]["input"], calls(client)[0]["output"]) == ({"key": "a"}, "value of a")
    assert all(len(attempts) == 1 for attempts in run.steps.values())

    stack.model.on("Half", [HalfToolCall("lookup", {"key": "b"}, id="half"), Hang()])
    run_id = await client.send("Half")
    await client.until(lambda: states(client)[1:] == ["input-streaming"])
    await client.cancel()
    await client.wait(run_id)

    stack.model.on("Bad", ToolCall("lookup", "not JSON", id="bad"))
    following = stack.model.on("Next", "Fine.")
    await say(client, "Bad")
    await say(client, "Next")

    assert states(client)[1:] == ["output-error"] * 2
    assert ids_in(following.requests[0]) == (["", "half", "bad"],) * 2
    await assert_screen_matches_state(stack, client)


@pytest.mark.extended
async def test_every_kind_of_reply_shows_and_nodes_know_their_run(start_stack, graphs, monkeypatch):
    app = durable(graphs.nested, name="app", lifespan=Recorder().all["lifespan"])
    stack = await start_stack(app, authorize=authorize)
    client = await stack.client(headers={"x-user": "ann", "x-tenant": "acme"})

    await say(client, "whoami")
    assert texts(client)[-1] == "ann of acme at the pool"

    stack.model.on("Forbidden", delta(role="assistant", refusal="No."))
    await say(client, "Forbidden")
    assert texts(client)[-1] in ("No.", "The model refused to answer.")

    # Each call counts, also one whose text was withdrawn or never written to the state.
    monkeypatch.setattr(graphs.model, "model_name", "gpt-4o")
    stack.model.on("classify", ["Sorted.", Usage(10, 1)])
    stack.model.on("draft", ["A draft.", Usage(1000, 100)])
    monkeypatch.setattr(graphs.model, "stream_usage", True)
    run = await say(client, "rephrase")
    [end] = (each.end for tries in run.steps.values() for each in tries if each.end.usage)
    assert (end.model, end.usage["inputTokens"]) == ("openai/gpt-4o", 1010)
    assert end.usage["costNanodollars"] > 0

    await say(client, "illustrate")
    assert texts(client)[-1] == "Here. I will not. Nor that. Fine. "
    linked, kept = (part for part in client.messages[-1]["parts"] if part["type"] == "file")
    assert (linked["url"], kept["mediaType"]) == ("https://example.com/a.png", "image/png")
    assert await client.download(kept["url"]) == b"\x89PNG" + bytes(60_000)
    assert (await saved_values(stack, client))["messages"][-1]["content"] == "Unseen"
    await stack.assert_agreement(client)
