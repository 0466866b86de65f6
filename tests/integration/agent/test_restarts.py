"""A reply outlasts a rolling restart, however many workers it meets on their way out."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.common import RetryPolicy

from stepwire import LedgerUnavailable
from stepwire_temporal import Agent, tool
from stepwire_temporal.loop import retries
from stepwire_temporal.runs.context import RunHeader
from stepwire_temporal.testing.model import Cut, Hang, ToolCall
from tests.integration.langgraph.conftest import no_tracing
from tests.integration.langgraph.support import assert_screen_matches_state
from tests.support import attempts, eventually, texts

pytestmark = pytest.mark.extended

__all__ = ["no_tracing"]

QUICKLY = RetryPolicy(timedelta(milliseconds=10), maximum_attempts=3)
RESTARTS = 4
CUT_OFF = [[f"Stale {number}", Hang()] for number in range(RESTARTS)]


async def restart_under_each_attempt(stack, client):
    for text, _ in CUT_OFF:
        await client.until(
            lambda text=text: text in texts(client)[-1] or any(run.end for run in client.runs)
        )
        await stack.worker.stop()
        await stack.worker.start()


async def test_a_model_call_keeps_its_attempts_for_faults(start_stack, monkeypatch):
    quick = RetryPolicy(timedelta(milliseconds=10), maximum_attempts=20)
    monkeypatch.setattr("stepwire_temporal.loop.activities.DEFAULT_RETRY", quick)
    monkeypatch.setattr(retries, "DEFAULT_RETRY", quick)
    stack = await start_stack(Agent("openai/scripted"))
    stack.model.on("Long", *CUT_OFF, *[["Broken", Cut()]] * 2, "Whole.")
    client = await stack.client()
    run_id = await client.send("Long")

    await restart_under_each_attempt(stack, client)

    run = await client.wait(run_id)
    assert (run.error, texts(client)) == (None, ["Long", "Whole."])
    [tries] = run.steps.values()
    assert [each.end.shutdown for each in tries] == [True] * RESTARTS + [False] * 3
    await stack.assert_agreement(client)


async def test_the_model_hears_that_a_tool_which_was_cut_off_may_have_run(start_stack):
    payments = asyncio.Queue()

    @tool(at_most_once=True)
    async def pay() -> None:
        """Pays, and never hears back."""
        payments.put_nowait("paid")
        await asyncio.Future()

    stack = await start_stack(Agent("openai/scripted", tools=[pay]))
    script = stack.model.on("Pay", ToolCall("pay"), "Please check.")
    client = await stack.client()
    run_id = await client.send("Pay")
    await payments.get()

    await stack.worker.stop()
    await stack.worker.start()

    assert (await client.wait(run_id)).status == "complete"
    assert "not repeated. It may have taken effect." in script.requests[1].tool_results[0]
    assert payments.empty()


async def test_a_tool_that_runs_once_outlasts_what_fails_ahead_of_it(start_stack):
    asked, payments = asyncio.Queue(), []

    async def is_large(run):
        asked.put_nowait(attempt := activity.info().attempt)
        if attempt == 1:
            await asyncio.Future()
        if attempt == 2:
            raise LedgerUnavailable("The ledger is out.")
        return False

    @tool(approval=is_large)
    async def pay() -> str:
        """Pays."""
        payments.append("paid")
        return "Paid."

    stack = await start_stack(Agent("openai/scripted", tools=[pay], tool_retry=QUICKLY))
    script = stack.model.on("Pay", ToolCall("pay"), "Done.")
    client = await stack.client()
    run_id = await client.send("Pay")
    await asked.get()

    await stack.worker.stop()
    await stack.worker.start()

    assert attempts(await client.wait(run_id)) == [["complete"]] * 3
    assert (payments, script.requests[1].tool_results) == (["paid"], ["Paid."])


async def test_a_tool_that_runs_once_is_not_repeated_though_the_log_lacks_its_step(
    start_stack, monkeypatch
):
    payments = asyncio.Queue()

    @tool(at_most_once=True)
    async def pay() -> None:
        """Pays, and never hears back."""
        payments.put_nowait("paid")
        await asyncio.Future()

    stack = await start_stack(Agent("openai/scripted", tools=[pay], tool_retry=QUICKLY))
    script = stack.model.on("Pay", ToolCall("pay"), "Please check.")
    client = await stack.client()
    await client.send("Pay")
    await payments.get()

    await stack.worker.stop()
    # Under another id, the retry finds no earlier attempt.
    monkeypatch.setattr(RunHeader, "step_id", lambda _, run, activity: f"{run}-{activity}-anew")
    await stack.worker.start()

    await eventually(lambda: payments.qsize() or client.runs[0].end)
    assert payments.empty()
    assert "may have taken effect" in script.requests[1].tool_results[0]


@pytest.mark.stack("tests.integration.langgraph.apps:steps")
async def test_a_graph_carries_on_past_its_last_attempt(stack):
    first = stack.model.on("first", "Done. ")
    stack.model.on("second", *CUT_OFF, "The end.")
    client = await stack.client()
    run_id = await client.send("Go")

    await restart_under_each_attempt(stack, client)

    run = await client.wait(run_id)
    assert (run.error, texts(client), len(first.requests)) == (None, ["Go", "Done. The end."], 1)
    await assert_screen_matches_state(stack, client)
