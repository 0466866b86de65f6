"""What the loop promises for every `AgentAdapter`. docs/adapters.md says how to run it on yours."""

import ast
import os

import pytest

import stepwire_temporal
from stepwire_temporal import Controls
from stepwire_temporal.loop.activities import FINDINGS_REQUEST
from stepwire_temporal.testing.model import Cut, EndEarly, Gate, Hang, ToolCall
from tests.conformance.agents import example, spoken
from tests.support import attempts, calls, history_events, states, texts

OWN = os.environ.get("STEPWIRE_TEST_ADAPTER")
APPS = {
    "Agent": "tests.conformance.agents:agent",
    "pydantic-ai": "tests.conformance.pydantic_agent:app",
    "OpenAI Agents": "tests.conformance.openai_agent:app",
}
EXAMPLE = example("adapters.md", "class TravelAdapter")
OSLO = ToolCall("weather", {"city": "Oslo"})


@pytest.fixture(scope="module", params=[OWN] if OWN else [*APPS, "example"])
def app(request, tmp_path_factory):
    if request.param != "example":
        return OWN or APPS[request.param]
    path = tmp_path_factory.mktemp("example") / "travel.py"
    path.write_text(EXAMPLE)
    return f"{path}:app"


@pytest.fixture
async def stack(start_stack, app):
    return await start_stack(app, in_process=True)


@pytest.fixture
async def client(stack):
    client = await stack.client()
    yield client
    await stack.assert_agreement(client)


async def ask(client, text):
    return await client.wait(await client.send(text))


def labels(run):
    return [tries[0].start.label for tries in run.steps.values()]


def test_the_example_uses_only_public_names():
    imports = [node for node in ast.walk(ast.parse(EXAMPLE)) if isinstance(node, ast.ImportFrom)]
    (ours,) = (node for node in imports if node.module.startswith("stepwire"))

    assert ours.module == "stepwire_temporal"
    assert {alias.name for alias in ours.names} <= set(stepwire_temporal.__all__)


async def test_text_streams_and_the_next_turn_reads_it(stack, client):
    gate = Gate()
    stack.model.on("Hi", ["Hello", gate, " there."])
    again = stack.model.on("And?", "That is all.")

    run_id = await client.send("Hi")
    await client.until(lambda: texts(client) == ["Hi", "Hello"])
    gate.open()
    await client.wait(run_id)
    await ask(client, "And?")

    assert [run.status for run in client.runs] == ["complete"] * 2
    assert spoken(again.requests[0]) == ["Hi", "Hello there.", "And?"]


async def test_each_call_is_one_step_and_its_result_or_error_reaches_the_model(stack, client):
    lost = ToolCall("weather", {"city": "Atlantis"})
    script = stack.model.on("Weather?", [OSLO, lost], "Clear.")

    run = await ask(client, "Weather?")

    assert (run.status, texts(client)[-1]) == ("complete", "Clear.")
    assert labels(run) == ["model", "weather", "weather", "model"]
    assert states(client) == ["output-available", "output-error"]
    found, failed = script.requests[1].tool_results
    assert found == "Clear in Oslo"
    assert "There is no such city." in failed
    history = await (await stack.temporal_client()).get_workflow_handle(run.id).fetch_history()
    assert not any(b"Oslo" in event.SerializeToString() for event in history.events)


@pytest.mark.extended_except("Agent-cut", "pydantic-ai-cut")
@pytest.mark.parametrize("fault", [Cut(), EndEarly()], ids=["cut", "no finish reason"])
async def test_a_retry_replaces_a_broken_reply_and_repeats_no_tool(stack, client, fault):
    script = stack.model.on("Weather?", OSLO, ["It is rain", fault], "It is clear.")

    run = await ask(client, "Weather?")

    assert (run.status, texts(client)[-1]) == ("complete", "It is clear.")
    assert [len(tries) for tries in attempts(run)] == [1, 1, 2]
    assert len(script.requests) == 3


async def test_stop_closes_the_providers_socket_and_keeps_the_text(stack, client):
    script = stack.model.on("Go on", ["So far", Hang()])
    run_id = await client.send("Go on")
    await client.until(lambda: texts(client)[-1] == "So far")

    await client.cancel()

    assert (await client.wait(run_id)).status == "cancelled"
    await script.requests[0].wait_for_disconnect()
    assert texts(client) == ["Go on", "So far"]


async def test_a_steer_is_read_once_before_the_run_ends(stack, client):
    gate = Gate()
    stack.model.on("Plan a trip", ["Rome", gate])
    steered = stack.model.on("Somewhere cold", "Oslo, then.")
    run_id = await client.send("Plan a trip")
    await gate.reached()

    await Controls(
        client.name, temporal=await stack.temporal_client(), settings=stack.settings
    ).steer("Somewhere cold")
    gate.open()

    run = await client.wait(run_id)
    assert (run.status, run.unread_steers) == ("complete", [])
    assert (texts(client)[-1], len(steered.requests)) == ("Oslo, then.", 1)


@pytest.mark.extended_except("Agent")
async def test_a_stop_with_findings_sums_up_without_tools(stack, client):
    script = stack.model.on("Look around", OSLO, Hang())
    summary = stack.model.on(f"{FINDINGS_REQUEST}Enough.", "Oslo is clear.")
    await client.send("Look around")
    await script.wait_for_request(2)

    run = await client.stop("Enough.")

    assert run.findings == "Oslo is clear."
    body = summary.requests[0].body
    assert "Clear in Oslo" in str(summary.requests[0].messages)
    assert body.get("tool_choice") == "none" or not body.get("tools")


@pytest.mark.extended_except("example")
async def test_max_steps_ends_a_run_that_goes_round(stack, client):
    stack.model.on("Again", OSLO)

    run = await ask(client, "Again")

    assert run.status == "error"
    assert "max_steps" in run.error


async def test_an_approval_suspends_with_nothing_running_and_then_runs_the_call(stack, client):
    script = stack.model.on("Refund", [ToolCall("refund", {"order": "42"}), OSLO], "Done.")

    run = await ask(client, "Refund")
    assert (run.status, states(client)) == ("suspended", ["approval-requested", "output-available"])
    assert (await history_events(stack, run.id))[-1] == "WORKFLOW_EXECUTION_COMPLETED"
    assert len(script.requests) == 1
    await client.wait(await client.approve(calls(client)[0]["toolCallId"]))

    assert (run.status, labels(run).count("weather")) == ("complete", 1)
    assert script.requests[1].tool_results == ["Refunded 42", "Clear in Oslo"]


@pytest.mark.extended_except("pydantic-ai")
async def test_a_denied_call_does_not_run_and_the_model_reads_why(stack, client):
    script = stack.model.on("Refund", ToolCall("refund", {"order": "42"}), "Sorry.")
    run = await ask(client, "Refund")
    steps = labels(run)

    await client.wait(await client.deny(calls(client)[0]["toolCallId"], "Too late."))

    assert (run.status, states(client)) == ("complete", ["output-denied"])
    assert labels(run) == [*steps, "model"]
    assert "Too late." in script.requests[1].tool_results[0]


@pytest.mark.extended_except("OpenAI Agents")
async def test_a_call_that_waits_for_a_client_runs_again_with_the_answer(app, stack, client):
    both = [ToolCall("book", {"city": "Oslo"}), ToolCall("book", {"city": "Rome"})]
    script = stack.model.on("Book", both, "Booked.")
    run = await ask(client, "Book")
    assert (run.status, len(script.requests)) == ("suspended", 1)
    first, second = (call["toolCallId"] for call in calls(client))

    await client.answer(first, "12A")
    await client.wait(await client.answer(second, error="The user left."))

    assert (run.status, labels(run).count("book")) == ("complete", 3)
    booked, failed = script.requests[1].tool_results
    # In pydantic-ai, the answer to a deferred call is its result.
    result = "12A" if app == APPS["pydantic-ai"] else "Seat 12A to Oslo"
    assert booked == calls(client)[0]["output"] == result
    assert "The user left." in failed


@pytest.mark.extended_except("Agent")
async def test_a_new_message_closes_a_call_that_waits(stack, client):
    stack.model.on("Book", ToolCall("book", {"city": "Oslo"}))
    waiting = await ask(client, "Book")

    run = await ask(client, "Never mind")

    assert (waiting.status, run.status, stack.model.refusals) == ("cancelled", "complete", [])
