"""Every run ends, with one reason, visibly."""

from datetime import timedelta
from itertools import pairwise

import pytest

from stepwire import Invocation
from stepwire_temporal.testing.model import (
    EndEarly,
    Finish,
    Gate,
    HalfToolCall,
    Hang,
    HttpError,
    ToolCall,
)
from tests.faults.guarantees.support import (
    finish,
    polled,
    shows,
    until,
    user_message,
    worker_behind_proxy,
    workflow,
    workflow_closed,
)
from tests.support import attempts, history_events, said, states, texts

UNFINISHED = ["Half a thought", HalfToolCall("lookup", {"key": "k"}), Hang()]


async def guarded(stack, run_id):
    """The run's workflow, once the child that outlives it has started."""
    handle = await workflow(stack, run_id)

    async def has_guard():
        children = (await handle.describe()).raw_description.pending_children
        return any(child.run_id for child in children)

    await polled(has_guard)
    return handle


@pytest.mark.extended_except("401")
@pytest.mark.parametrize(
    ("move", "requests", "cause"),
    [
        (HttpError(500, "Out of cheese."), 3, "failed (HTTP 500)"),
        (HttpError(401, "Incorrect API key: scripted-model-key"), 1, "rejected the API key"),
        (
            HttpError(400, "maximum context length is 8", code="context_length_exceeded"),
            1,
            "context",
        ),
        (["A start", ToolCall("lookup", {"key": "k"}), EndEarly()], 3, "broke off"),
    ],
    ids=["500", "401", "too-long", "no-finish-reason"],
)
async def test_a_failing_model_ends_the_run_with_its_cause(
    stack, stock, journal, aftermath, move, requests, cause
):
    script = stack.model.on("Hi", move)
    client = await stack.client()
    watcher = await stock(stack, client.name)

    run = await finish(client, await client.send("Hi"))

    assert (run.status, len(script.requests)) == ("error", requests)
    assert cause in run.error
    assert "scripted-model-key" not in run.error
    assert journal.entries("lookup") == []
    assert (await history_events(stack, run.id))[-1] == "WORKFLOW_EXECUTION_FAILED"
    assert said(await aftermath(client, watcher)) == ["Hi", "One more"]
    assert run.error in watcher.errors[0]


@pytest.mark.extended
async def test_retry_after_is_honoured(stack, aftermath):
    script = stack.model.on("Hi", HttpError(429, headers={"Retry-After": "1"}))
    client = await stack.client()

    run = await finish(client, await client.send("Hi"))

    waits = [later.received_at - first.received_at for first, later in pairwise(script.requests)]
    assert (run.status, len(waits)) == ("error", 2)
    assert min(waits) >= 1
    await aftermath(client)


async def test_a_truncated_reply_is_shown_as_such_and_not_retried(stack, journal, aftermath):
    script = stack.model.on(
        "Hi", ["Cut sh", HalfToolCall("lookup", {"key": "k"}), Finish("length")]
    )
    client = await stack.client()

    run = await finish(client, await client.send("Hi"))

    assert (run.status, run.finish_reason, texts(client)[1]) == ("complete", "length", "Cut sh")
    assert (len(script.requests), journal.entries("lookup")) == (1, [])
    await aftermath(client)


@pytest.mark.extended
async def test_max_steps_ends_the_run_and_keeps_its_work(stack, stock, aftermath):
    script = stack.model.on("Loop", ToolCall("lookup", {"key": "k"}))
    client = await stack.client()
    watcher = await stock(stack, client.name)

    run = await finish(client, await client.send("Loop"))

    assert (run.status, len(script.requests)) == ("error", 4)
    assert "max_steps" in run.error
    assert said(await aftermath(client, watcher)).count("value of k") == 4


@pytest.mark.extended
@pytest.mark.also_hosted
@pytest.mark.parametrize("missing", ["gateway", "worker"])
async def test_a_terminated_workflow_ends_its_run(stack, stock, aftermath, missing):
    script = stack.model.on("Hi", UNFINISHED)
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Hi")
    await until(client, lambda: states(client) == ["input-streaming"])
    handle = await workflow(stack, run_id)
    await getattr(stack, missing).kill()

    await handle.terminate()
    run = await finish(client, run_id)

    assert (run.status, run.error) == ("error", "The workflow was terminated.")
    assert (states(client), attempts(run)) == (["output-error"], [["failed"]])
    await script.requests[0].wait_for_disconnect()
    await getattr(stack, missing).start()
    await aftermath(client, watcher)


async def test_a_terminated_workflow_with_a_guard_ends_its_run(stack, aftermath):
    stack.model.on("Hi", ToolCall("lookup", {"key": "k"}), UNFINISHED)
    client = await stack.client()
    run_id = await client.send("Hi")
    handle = await guarded(stack, run_id)
    await stack.gateway.kill()

    await handle.terminate()

    assert (await finish(client, run_id)).error == "The workflow was terminated."
    await stack.gateway.start()
    await aftermath(client)


@pytest.mark.extended
async def test_a_run_terminated_with_nothing_up_ends_when_a_worker_is_back(stack, aftermath):
    stack.model.on("Hi", UNFINISHED)
    client = await stack.client()
    run_id = await client.send("Hi")
    await until(client, lambda: states(client) == ["input-streaming"])
    await stack.gateway.kill()
    await stack.worker.kill()

    await (await workflow(stack, run_id)).terminate()
    await stack.worker.start()

    assert (await finish(client, run_id)).error == "The workflow was terminated."
    await stack.gateway.start()
    await aftermath(client)


@pytest.mark.extended
async def test_a_workflow_terminated_before_any_worker_saw_it_still_gets_an_ending(
    stack, aftermath
):
    await stack.worker.kill()
    client = await stack.client()
    run_id = await client.send("Hi")

    await (await workflow(stack, run_id)).terminate()

    assert (await finish(client, run_id)).error == "The workflow was terminated."
    await stack.worker.start()
    await aftermath(client)


@pytest.mark.extended
async def test_a_workflow_that_times_out_ends_its_run(stack, intruder, aftermath):
    stack.model.on("Hi", UNFINISHED)
    client = await stack.client()
    await finish(client, await client.send("Warm up"))
    message = user_message("Hi")
    await (await intruder(client.name)).publish(message)

    await (await stack.temporal_client()).start_workflow(
        "stepwire.agent",
        Invocation(client.name, message.event_id),
        id=message.event_id,
        task_queue=stack.task_queue,
        execution_timeout=timedelta(seconds=4),
    )
    run = await finish(client, message.event_id)

    assert (run.status, run.error) == ("error", "The workflow timed out.")
    assert "input-streaming" not in states(client)
    await aftermath(client)


async def test_a_workflow_cancel_closes_the_socket_and_open_parts(stack, stock, aftermath):
    script = stack.model.on("Hi", UNFINISHED)
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Hi")
    await until(client, lambda: states(client) == ["input-streaming"])
    shown = texts(client)

    await (await workflow(stack, run_id)).cancel()

    await script.requests[0].wait_for_disconnect()
    assert (await finish(client, run_id)).status == "cancelled"
    assert states(client) == ["output-error"]
    assert texts(client) == shown
    assert (await history_events(stack, run_id))[-1] == "WORKFLOW_EXECUTION_CANCELED"
    await aftermath(client, watcher)


@pytest.mark.extended
@pytest.mark.needs_relay
async def test_a_run_whose_end_meets_a_dead_relay_ends_when_it_is_back(stack, stock, aftermath):
    gate = Gate()
    stack.model.on("Hi", ["All said.", gate])
    await stack.worker.kill()
    _, to_temporal = await worker_behind_proxy(stack, "temporal")
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Hi")
    await shows(client, "All said.")
    await to_temporal.hold()
    gate.open()
    await until(client, lambda: attempts(client.runs[0]) == [["complete"]])

    await stack.relay.kill()
    await to_temporal.release()
    handle = await workflow(stack, run_id)

    async def is_closing():
        return not (await handle.describe()).raw_description.pending_activities

    await polled(is_closing)
    await stack.relay.start()

    assert (await finish(client, run_id)).status == "complete"
    assert await workflow_closed(stack, run_id) == "COMPLETED"
    await aftermath(client, watcher)
