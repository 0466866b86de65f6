"""`open_run` and `open_step` in a user's own workflow, with the sandbox on."""

from datetime import timedelta

import pytest

from stepwire.wire.events import Answer, Cancel
from tests.apps.own import Move
from tests.support import attempts, calls, states, texts

GATED_CALL = [
    {"type": "tool-input-available", "toolCallId": "c1", "toolName": "pay", "input": {"sum": 3}},
    {"type": "tool-approval-request", "toolCallId": "c1", "approvalId": "a1"},
]


@pytest.mark.extended_except("terminated")
@pytest.mark.parametrize("fate", ["terminated", "timed out"])
async def test_a_run_ends_when_its_workflow_runs_no_more_code(bench, fate):
    await bench.stack.gateway.kill()
    limit = timedelta(seconds=5) if fate == "timed out" else None
    handle = await bench.start(Move("Open. ", gate="never"), execution_timeout=limit)
    await bench.client.until(lambda: texts(bench.client) == ["Go", "Open. "])

    if fate == "terminated":
        await handle.terminate()
    run = await bench.client.wait(handle.id)

    assert run.status == "error"
    assert fate in run.error
    assert attempts(run) == [["failed"]]


@pytest.mark.extended
async def test_a_workflow_cancelled_before_it_runs_still_ends_its_run(bench, journal):
    await bench.stack.worker.kill()
    handle = await bench.start(Move(do="side effect"), Move("Never. "))
    await handle.cancel()

    await bench.stack.add_worker()

    assert (await bench.client.wait(handle.id)).status == "cancelled"
    assert journal.entries("side effect") == journal.entries("wrote") == []


async def test_a_stop_cancels_a_block_that_ignores_the_signal(bench, journal):
    await bench.stack.gateway.kill()
    handle = await bench.start(Move("Deaf. ", gate="never"), Move("Never. "))
    await bench.client.until(lambda: texts(bench.client) == ["Go", "Deaf. "])

    await bench.client._feed.publish(Cancel(run_id=handle.id))

    assert await handle.result() == []
    assert (await bench.client.wait(handle.id)).status == "cancelled"
    assert texts(bench.client) == ["Go", "Deaf. "]


@pytest.mark.extended
async def test_a_piped_approval_request_suspends_the_run(bench):
    await bench.stack.gateway.kill()
    first = await bench.start(Move("May I? ", chunks=GATED_CALL))
    assert await first.result() == ["needs_input"]
    run = await bench.client.wait(first.id)
    assert (run.status, states(bench.client)) == ("suspended", ["approval-requested"])
    assert calls(bench.client)[0]["input"] == {"sum": 3}
    guard = bench.temporal.get_workflow_handle(f"{first.id}-guard-{first.result_run_id[-8:]}")
    await guard.result()  # or it would start the continuation itself, without our moves

    key = run.messages[0]["id"]
    answer = Answer(
        event_id="yes", message_id=key, run_id=run.id, call_id="c1", decision="approved"
    )
    await bench.client._feed.publish(answer)
    await (await bench.start(Move(do="report"), event_id="yes")).result()

    await bench.client.until(lambda: run.status == "complete")
    assert texts(bench.client) == ["Go", "May I? True ['pay']"]
    assert calls(bench.client)[0]["errorText"].startswith("Not run")
