"""`open_run` and `open_step` in a user's own workflow, with the sandbox on."""

from datetime import timedelta
from uuid import uuid4

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy

from stepwire.wire.events import Cancel, Regenerate
from stepwire_temporal.runs.failures import describe
from tests.apps.own import Move
from tests.support import assert_all_agree, attempts, publish_only, texts


async def failure_of(handle):
    with pytest.raises(WorkflowFailureError) as failure:
        await handle.result()
    return describe(failure.value.cause)


async def test_steps_follow_each_other_in_one_message(bench, stock):
    handle = await bench.start(Move("One. "), Move("Two. ", local=True))

    assert await handle.result() == ["complete", "complete"]
    run = await bench.client.wait(handle.id)
    assert texts(bench.client) == ["Go", "One. Two. "]
    assert list(run.steps) == [f"{handle.id}-s1", f"{handle.id}-s2"]
    await assert_all_agree(bench.stack, bench.client, await stock(bench.stack, bench.client.name))


async def test_a_retry_knows_the_run_whose_finished_steps_it_keeps(bench):
    first = await bench.start(Move("One. "), Move(fail_inside=1, attempts=1))
    assert (await bench.client.wait(first.id)).status == "error"
    await bench.client._feed.publish(Regenerate(event_id="e", message_id="m", retries=first.id))

    second = await bench.start(Move(do="report retry"), event_id="e")

    await bench.client.wait(second.id)
    assert texts(bench.client) == ["Go", "One. ", f"After {first.id}."]


@pytest.mark.extended
async def test_no_output_is_taken_for_a_retrys(bench):
    reused = [Move(text, activity_id="answer") for text in ("One. ", "Two. ")]
    doomed = Move(activity_id="answer", fail_inside=1, attempts=1, survive=True)
    handle = await bench.start(*reused, doomed)

    assert await handle.result() == ["complete", "complete", "failed"]
    run = await bench.client.wait(handle.id)
    assert texts(bench.client) == ["Go", "One. Two. "]
    assert list(run.steps) == [f"{handle.id}-answer{use}" for use in ("", "~2", "~3")]

    twice = await bench.start(Move("Once. ", twice=True))
    assert "ConfigurationError" in await failure_of(twice)
    assert "has one step" in bench.stack.worker.log


@pytest.mark.extended_except("remote")
@pytest.mark.parametrize("local", [False, True], ids=["remote", "local, past its threshold"])
async def test_retries_share_a_step_id(bench, local):
    handle = await bench.start(Move("Good. ", fail_inside=2, local=local))

    run = await bench.client.wait(handle.id)

    assert texts(bench.client) == ["Go", "Good. "]
    assert attempts(run) == [["superseded", "superseded", "complete"]]


async def test_a_retry_that_finds_its_step_complete_does_not_redo_it(bench, journal):
    handle = await bench.start(Move("Once. ", fail_after=1))

    assert await handle.result() == ["complete"]
    assert attempts(await bench.client.wait(handle.id)) == [["complete"]]
    assert len(journal.entries("wrote")) == 1


@pytest.mark.extended
async def test_a_failure_that_the_workflow_survives_is_sealed(bench, stock, journal):
    stuck = Move("Too slow. ", gate="late", timeout=3, attempts=1, survive=True)
    handle = await bench.start(stuck, Move("Fallback. "), Move("End. ", gate="end"))
    await bench.client.until(lambda: texts(bench.client) == ["Go", "Fallback. End. "])

    journal.open("late")
    journal.open("end")

    assert await handle.result() == ["failed", "complete", "complete"]
    await assert_all_agree(bench.stack, bench.client, await stock(bench.stack, bench.client.name))
    assert texts(bench.client) == ["Go", "Fallback. End. Late. "]


@pytest.mark.extended
async def test_continue_as_new_keeps_the_run_open_and_step_ids_apart(bench, stock):
    again = Move(do="continue as new")
    handle = await bench.start(Move("One. "), again, Move("Two. "), again, Move("Three. "))

    run = await bench.client.wait(handle.id)

    assert (run.status, len(run.openings), len(run.steps)) == ("complete", 1, 3)
    assert texts(bench.client) == ["Go", "One. Two. Three. "]
    await assert_all_agree(bench.stack, bench.client, await stock(bench.stack, bench.client.name))


@pytest.mark.extended
async def test_a_workflow_retry_carries_on_in_the_same_run(bench):
    retry = RetryPolicy(timedelta(milliseconds=50), maximum_attempts=2)
    mended = await bench.start(Move("Try {attempt}. "), Move(do="fail once"), retry_policy=retry)
    assert (await bench.client.wait(mended.id)).status == "complete"
    assert texts(bench.client) == ["Go", "Try 1. Try 2. "]

    doomed = await bench.start(Move(do="fail"), retry_policy=retry)
    run = await bench.client.wait(doomed.id)
    assert (run.status, run.error) == ("error", "No good.")
    assert (await doomed.describe()).raw_info.first_run_id != (await doomed.describe()).run_id


async def reset_to_first_task(bench, handle):
    history = await handle.fetch_history()
    first_task = next(
        event
        for event in history.events
        if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
    )
    response = await bench.temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace="default",
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=first_task.event_id,
            reason="A test",
            request_id=str(uuid4()),
        )
    )
    return bench.temporal.get_workflow_handle(handle.id, run_id=response.run_id)


async def test_a_reset_skips_finished_steps_and_replaces_the_open_one(bench, journal):
    handle = await bench.start(Move("Done. "), Move("Open. ", gate="g"))
    await bench.client.until(lambda: texts(bench.client) == ["Go", "Done. Open. "])

    reset = await reset_to_first_task(bench, handle)
    await journal.wait_for("wrote", 3)
    journal.open("g")

    assert await reset.result() == ["complete", "complete"]
    run = await bench.client.wait(handle.id)
    assert (run.status, attempts(run)) == ("complete", [["complete"], ["superseded", "complete"]])
    assert texts(bench.client) == ["Go", "Done. Open. Late. "]


async def test_resetting_an_ended_run_fails_clearly(bench):
    handle = await bench.start(Move("Done. "))
    await handle.result()

    reset = await reset_to_first_task(bench, handle)

    assert await failure_of(reset) == "This input was already served: its run is complete."
    await bench.stack.assert_agreement(bench.client)
    assert texts(bench.client) == ["Go", "Done. "]


async def test_a_second_workflow_for_one_input_fails_clearly(bench):
    first = await bench.start(Move("Mine. "), Move(do="sleep"))
    await bench.client.until(lambda: texts(bench.client) == ["Go", "Mine. "])

    second = await bench.start(Move("No, mine. "), event_id=bench.event_id)

    assert "already served" in await failure_of(second)
    await first.cancel()
    assert (await bench.client.wait(first.id)).status == "cancelled"
    assert texts(bench.client) == ["Go", "Mine. "]


async def test_an_input_that_does_not_exist_fails_clearly(bench):
    handle = await bench.start(Move("Hm. "), event_id="nothing")

    assert "no input with the event id 'nothing'" in await failure_of(handle)


async def test_a_bug_in_the_workflow_ends_the_run(bench):
    handle = await bench.start(Move("Fine. "), Move(do="crash"))

    run = await bench.client.wait(handle.id)

    assert run.status == "error"
    assert "(KeyError)" in run.error
    await handle.terminate()


async def test_an_early_stop_starts_none_of_the_workflows_activities(bench, journal):
    event_id = await publish_only(bench.client, "Go")
    await bench.client._feed.publish(Cancel(input_id=event_id))

    handle = await bench.start(Move(do="side effect"), Move("Never. "), event_id=event_id)

    assert await handle.result() == []
    assert (await bench.client.wait(handle.id)).status == "cancelled"
    assert journal.entries("side effect") == []


async def test_a_stop_leaves_the_block_and_only_temporals_cancel_the_workflow(bench, journal):
    moves = [Move("One. "), Move(do="sleep"), Move("Never. "), Move(do="work below the block")]

    async def asleep():
        handle = await bench.start(*moves)
        async for event in handle.fetch_history_events(wait_new_event=True):
            if event.HasField("timer_started_event_attributes"):
                break
        return handle

    cancelled = await asleep()
    await cancelled.cancel()
    with pytest.raises(WorkflowFailureError):
        await cancelled.result()
    assert journal.entries("side effect") == []

    stopped = await asleep()
    await bench.client.cancel(stopped.id)

    assert await stopped.result() == ["complete"]
    assert len(journal.entries("side effect")) == 1
    assert (await bench.client.wait(stopped.id)).status == "cancelled"


async def test_a_stop_that_meets_continue_as_new_leaves_only_the_block(bench, journal):
    moves = ["wait for a signal", "continue as new", "side effect", "work below the block"]
    handle = await bench.start(Move("One. "), *(Move(do=each) for each in moves))
    await bench.client.until(lambda: texts(bench.client) == ["Go", "One. "])
    await bench.client.cancel(handle.id)
    assert (await bench.client.wait(handle.id)).status == "cancelled"

    await handle.signal("go on")

    assert await handle.result() == []
    assert len(journal.entries("side effect")) == 1
