"""`make histories`: take each path that has no recording, and store its workflows' histories.

A recording stands for histories that users have in flight, so it is never made again. When a
workflow gains a patch, add a path that takes it.
"""

import json
import re
from collections import Counter
from datetime import timedelta

import pytest
from temporalio.client import ScheduleSpec, WorkflowExecutionStatus

from stepwire_temporal import Resident
from stepwire_temporal.loop.children import supervisor_id
from stepwire_temporal.testing.model import Hang, HttpError, ToolCall
from tests.integration.investigations.support import (
    APP,
    REFUND,
    asleep,
    cards,
    controls,
    ended,
    hold,
    on_stop,
)
from tests.support import calls, eventually, texts
from tests.unit.replay.histories import DIRECTORY

LOOKUP = ToolCall("lookup", {"key": "k"})
LOCAL_FIELDS = ("identity", "stackTrace", "workerVersion", "binaryChecksum")


async def play(stack, client, *replies):
    stack.model.on("Go", *replies)
    return await client.wait(await client.send("Go"))


async def hanging(stack, client):
    stack.model.on("Go", ["So far", Hang()])
    run_id = await client.send("Go")
    await client.until(lambda: "So far" in texts(client))
    return (await stack.temporal_client()).get_workflow_handle(run_id)


async def plain(stack, client, journal):
    await play(stack, client, "Hello.")


async def tools(stack, client, journal):
    await play(stack, client, [LOOKUP, ToolCall("flaky", {"failures": 9})], "Done.")


async def failure(stack, client, journal):
    await play(stack, client, HttpError(500))


async def approval(stack, client, journal):
    run = await play(stack, client, REFUND, "Done.")
    await client.approve(calls(client)[0]["toolCallId"])
    await ended(client, run.id)


async def cancel(stack, client, journal):
    first = await hanging(stack, client)
    queued = await client.send("Next")
    await client.until(lambda: len(client.runs) == 2)
    await client.cancel(first.id)
    await client.wait(queued)


async def workflow_cancel(stack, client, journal):
    await (await hanging(stack, client)).cancel()


async def terminate(stack, client, journal):
    await (await hanging(stack, client)).terminate()


async def steer(stack, client, journal):
    stack.model.on("Go", hold("steer"))
    await client.send("Go")
    await journal.wait_for("hold")
    await (await controls(stack, client)).steer("Faster")
    journal.open("steer")


async def stop(stack, client, journal):
    await hanging(stack, client)
    await client.stop("Enough")


async def stop_without_model(stack, client, journal):
    on_stop(stack, "Down", HttpError(500))
    await play(stack, client, REFUND)
    await client.stop("Down")


async def resource(stack, client, journal):
    await play(stack, client, ToolCall("measure"), "Done.")


async def children(stack, client, journal):
    stack.model.on("Dig", LOOKUP)
    stack.model.on("Wait", hold("never"))
    waited = [ToolCall("few_steps", {"task": "Dig"}), ToolCall("little_time", {"task": "Wait"})]
    stack.model.on("Go", [*waited, ToolCall("scan", {"gate": "scan"})], "Waiting.")
    await client.send("Go")
    await client.until(lambda: "Waiting." in texts(client))
    journal.open("scan")


async def continue_as_new(stack, client, journal):
    await play(stack, client, LOOKUP, "Done.")


async def resident(stack, client, journal):
    room = Resident(
        client.name,
        merge=timedelta(seconds=0.1),
        temporal=await stack.temporal_client(),
        settings=stack.settings,
        task_queue=stack.task_queue,
    )
    await room.notify("Patrol", after=timedelta(seconds=0.5), every=timedelta(days=1))
    schedule = await room.schedule(client.name, ScheduleSpec(), "Hand over")
    await schedule.trigger()
    await client.until(lambda: all(word in str(texts(client)) for word in ("Patrol", "Hand over")))
    await room.dismiss()
    await schedule.delete()


async def graph(stack, client, journal):
    run = await play(stack, client, REFUND, "Done.")
    await client.answer(calls(client)[-1]["toolCallId"], "yes")
    await ended(client, run.id)


async def queue_by_signal(stack, client, journal):
    first = await hanging(stack, client)
    queued = await client.send("Next")
    await client.until(lambda: len(client.runs) == 2)
    handle = (await stack.temporal_client()).get_workflow_handle(queued)
    async for event in handle.fetch_history_events(wait_new_event=True):
        if event.HasField("timer_fired_event_attributes"):
            break
    await asleep(stack, queued)
    await client.cancel(first.id)
    await client.wait(queued)


async def suspension_by_signal(stack, client, journal):
    stack.model.on("Dig", hold("dig"), "Gold.")
    started = [ToolCall("measure"), ToolCall("start", {"task": "Dig"})]
    run = await play(stack, client, started, REFUND, "Waiting.")
    await asleep(stack, supervisor_id(cards(client)[0]["session"]))
    await client.approve(calls(client)[-1]["toolCallId"])
    await client.until(lambda: "Waiting." in texts(client))
    journal.open("dig")
    await ended(client, run.id)


async def deferred_guard(stack, client, journal):
    await plain(stack, client, journal)
    stack.model.on("Look", LOOKUP, "Done.")
    await client.wait(await client.send("Look"))
    stack.model.on("Refund", REFUND)
    await client.wait(await client.send("Refund"))


async def one_opening(stack, client, journal):
    await deferred_guard(stack, client, journal)


async def late_guard(stack, client, journal):
    handle = await hanging(stack, client)
    await handle.terminate()
    temporal = await stack.temporal_client()
    guards = f"WorkflowId STARTS_WITH '{handle.id}-guard'"
    await eventually(lambda: anext(temporal.list_workflows(guards), None))
    await client.wait(handle.id)


async def stop_by_signal(stack, client, journal):
    stack.model.on("Go", LOOKUP, ["So far", Hang()])
    run_id = await client.send("Go")
    await client.until(lambda: "So far" in texts(client))
    await stack.worker.kill()
    await client.cancel()
    await client.wait(run_id)
    await stack.worker.start()


APPS = {continue_as_new: f"{APP}:restless", graph: "tests.integration.langgraph.apps:assistant"}
PATHS = [
    *[plain, tools, failure, approval, cancel, workflow_cancel, terminate],
    *[steer, stop, stop_without_model, resource, children, continue_as_new, resident, graph],
    *[queue_by_signal, suspension_by_signal, deferred_guard, late_guard, one_opening],
    stop_by_signal,
]
UNRECORDED = [path for path in PATHS if not (DIRECTORY / path.__name__).exists()]


@pytest.mark.parametrize("path", UNRECORDED, ids=lambda path: path.__name__)
async def test_record(start_stack, journal, path):
    stack = await start_stack(APPS.get(path, f"{APP}:agent"))
    client = await stack.client()
    await path(stack, client, journal)
    await stack.assert_agreement(client)

    temporal, histories = await stack.temporal_client(), {}
    query = f"TaskQueue = '{stack.task_queue}'"
    # A guard may start after its parent's end, and the list lags, so look until nothing is new.
    while found := [w async for w in temporal.list_workflows(query) if w.run_id not in histories]:
        for workflow in sorted(found, key=lambda workflow: workflow.start_time):
            handle = temporal.get_workflow_handle(workflow.id, run_id=workflow.run_id)
            if workflow.status is WorkflowExecutionStatus.RUNNING:
                [_ async for _ in handle.fetch_history_events(wait_new_event=True)]
            histories[workflow.run_id] = (workflow.workflow_type, await handle.fetch_history())

    assert histories
    directory, counts = DIRECTORY / path.__name__, Counter()
    directory.mkdir()  # fails rather than overwrite
    for workflow_type, history in histories.values():
        name = re.sub(r"^stepwire\.", "", workflow_type)
        counts[name] += 1
        events = json.loads(history.to_json(), object_hook=without_local_fields)["events"]
        stored = {"workflowId": history.workflow_id, "events": events}
        text = json.dumps(stored, separators=(",", ":"))
        (directory / f"{name}-{counts[name]}.json").write_text(text + "\n")


def without_local_fields(fields):
    """They name the machine that made the recording, and replay does not read them."""
    if "taskQueue" in fields:  # a sticky queue is named after its host
        fields = fields | {"taskQueue": {"name": "stepwire"}}
    return {name: value for name, value in fields.items() if name not in LOCAL_FIELDS}
