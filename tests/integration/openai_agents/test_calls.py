"""Tool calls: how they stream, run side by side, stop, wait for a client and share the context."""

import asyncio
from dataclasses import dataclass

import pytest
from agents import Agent, RunContextWrapper, function_tool

from stepwire_temporal.openai_agents import durable
from stepwire_temporal.testing.model import Gate, HalfToolCall, Hang, Reasoning
from tests.apps.journal import Journal
from tests.frameworks import ask, call
from tests.integration.agent.test_client_tools import declare, message
from tests.integration.openai_agents import desk
from tests.support import calls, states, texts


@dataclass
class Account:
    points: int = 0
    lock: object = None


@function_tool
async def earn(context: RunContextWrapper[Account], gate: str) -> int:
    """Add a point, once the test allows it."""
    Journal().record("began", gate=gate)
    try:
        await Journal().pass_through(gate)
    except asyncio.CancelledError:
        Journal().record("cancelled")
        raise
    context.context.points += 1
    return context.context.points


@function_tool
def lock(context: RunContextWrapper[Account]) -> str:
    """Put what is not data in the context."""
    context.context.lock = asyncio.Lock().acquire
    return "Locked."


inner = Agent("Inner", model="scripted", tools=[desk.close_account])
agent = Agent[Account](
    "Outer",
    model="scripted",
    tools=[earn, lock, desk.weather, inner.as_tool("inner", "Ask.")],
    handoffs=[Agent("Other", model="scripted")],
    input_guardrails=[desk.on_topic],
)
pytestmark = pytest.mark.stack(durable(agent, context=lambda run: Account(), client_tools=True))


async def test_reasoning_and_arguments_show_before_the_reply_ends(stack, client):
    half = HalfToolCall("weather", '{"city": "Oslo"}' * 2)  # the fold shows only whole JSON
    stack.model.on("Think", [Reasoning("Where?"), half, Hang()])

    run_id = await client.send("Think")
    await client.until(lambda: "Oslo" in str(calls(client)))

    parts = client.messages[-1]["parts"]
    assert [part["text"] for part in parts if part["type"] == "reasoning"] == ["Where?"]
    assert states(client) == ["input-streaming"]
    await client.cancel()
    await client.wait(run_id)


async def test_calls_run_side_by_side_and_a_clash_in_the_context_is_named(stack, client, journal):
    stack.model.on("Earn", [call("earn", gate="both"), call("earn", gate="both")], "Two.")

    run_id = await client.send("Earn")
    await journal.wait_for("began", 2)
    journal.open("both")
    run = await client.wait(run_id)

    assert "Two parallel tool calls changed 'points' in the context" in run.error


async def test_a_change_to_the_context_that_cannot_be_kept_is_named(stack, client):
    stack.model.on("Lock", call("lock"), "Locked.")

    assert "changed 'lock' in the context" in (await ask(client, "Lock")).error


async def test_stop_reaches_a_tool_and_an_inner_agents_model(stack, client, journal):
    stack.model.on("Both", [call("earn", gate="never"), call("inner", input="Ponder")])
    pondering = stack.model.on("Ponder", Hang())
    run_id = await client.send("Both")
    await journal.wait_for("began")
    request = await pondering.wait_for_request(1)

    await client.cancel()

    assert (await client.wait(run_id)).status == "cancelled"
    await request.wait_for_disconnect()
    await journal.wait_for("cancelled")
    assert (await ask(client, "Go on")).status == "complete"


async def test_no_call_runs_before_a_parallel_guardrail_has_passed(stack, client, journal):
    stack.model.on("My homework", [call("weather", city="Oslo"), gate := Gate()])
    run_id = await client.send("My homework")
    await gate.reached()
    gate.open()
    await client.until(lambda: calls(client))

    journal.open("guardrail")
    run = await client.wait(run_id)

    assert (run.error, calls(client)) == ("The guardrail on_topic refused the message.", [])
    assert [each["tool"] for each in journal.entries("ran")] == ["on_topic"]


@pytest.mark.extended
async def test_a_clients_tools_last_for_one_run_and_replace_none_of_the_agents(stack, client):
    both = [call("locate"), call("weather", city="Oslo")]
    script = stack.model.on("Where?", both, call("locate"), "In Oslo.")
    declared = map(declare, ("locate", "weather", "transfer_to_other"))

    run = await ask(client, message("Where?", *declared))
    await client.wait(await client.answer(calls(client)[0]["toolCallId"], "59N"))
    await client.wait(await client.answer(calls(client)[2]["toolCallId"], error="No signal."))
    await ask(client, "Thanks")

    def of_client(request):
        return [t["name"] for t in request.body["tools"] if t["description"] == "The client's."]

    assert (run.status, texts(client)[1]) == ("complete", "In Oslo.")
    assert [*map(of_client, stack.model.requests)] == [["locate"]] * 3 + [[]]
    assert script.requests[1].tool_results == ["59N", "Clear in Oslo"]
    assert "No signal." in script.requests[2].tool_results[-1]


async def test_findings_while_an_inner_agent_and_a_tool_are_unfinished(stack, client, journal):
    stack.model.on("Both", [call("earn", gate="never"), call("inner", input="Close")])
    stack.model.on("Close", call("close_account"))
    await client.send("Both")
    await client.until(lambda: states(client)[1:] == ["output-available"])

    run = await client.stop("Enough.")

    assert run.findings == "OK."
    assert "waiting for an approval" in stack.model.requests[-1].messages[-2]["output"]
    assert "close_account" not in str(journal.entries("ran"))
