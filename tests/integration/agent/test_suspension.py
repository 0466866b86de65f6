"""Approvals and browser tools suspend a run, and an answer resumes it in a fresh workflow."""

import pytest

from stepwire_temporal.testing.model import ToolCall
from tests.support import assert_all_agree, calls, history_events, states, texts

pytestmark = pytest.mark.stack("tests.apps.agents:agent")


@pytest.mark.extended_except("ours")
@pytest.mark.parametrize("approver", ["ours", "stock"])
async def test_an_approval_resumes_the_run_in_a_fresh_workflow(stack, stock, journal, approver):
    stack.model.on("Refund", ["One moment. ", ToolCall("refund", {"order": "42"})], "Refunded.")
    client = await stack.client()
    watcher = await stock(stack, client.name)

    run = await client.wait(await client.send("Refund"))
    await watcher.wait(run.id, "suspended")
    assert states(client) == states(watcher) == ["approval-requested"]
    assert (await history_events(stack, run.id))[-1] == "WORKFLOW_EXECUTION_COMPLETED"
    assert journal.entries("refund") == []

    resumed_id = await {"ours": client, "stock": watcher}[approver].approve(
        calls(client)[0]["toolCallId"]
    )
    await client.until(lambda: run.status == "complete")

    first, second = (opening.invocation_id for opening in run.openings)
    assert resumed_id == run.id == first != second
    assert list(run.steps) == [f"{first}-s1", f"{second}-s1", f"{second}-s3"]
    assert [entry["order"] for entry in journal.entries("refund")] == ["42"]
    assert texts(client) == ["Refund", "One moment. Refunded."]
    await assert_all_agree(stack, client, watcher, await stock(stack, client.name))


async def test_a_browser_tool_is_answered_in_place(stack, stock):
    script = stack.model.on("Where?", ToolCall("locate"), "In Oslo.")
    client = await stack.client()
    run = await client.wait(await client.send("Where?"))
    assert (run.status, states(client)) == ("suspended", ["input-available"])

    await client.wait(await client.answer(calls(client)[0]["toolCallId"], {"city": "Oslo"}))

    assert run.status == "complete"
    assert script.requests[1].tool_results == ['{"city":"Oslo"}']
    await assert_all_agree(stack, client, await stock(stack, client.name))


@pytest.mark.extended
async def test_a_browser_tool_may_be_answered_before_the_run_suspends(stack, journal):
    script = stack.model.on(
        "Where?", [ToolCall("locate"), ToolCall("hold", {"gate": "g"})], "Oslo."
    )
    client = await stack.client()
    run_id = await client.send("Where?")
    await journal.wait_for("hold")
    await client.until(lambda: len(calls(client)) == 2)

    await client.answer(calls(client)[0]["toolCallId"], error="No signal.")
    journal.open("g")

    assert (await client.wait(run_id)).status == "complete"
    assert script.requests[1].tool_results == ["Error: No signal.", "g opened"]
