"""What turns cost in Temporal Cloud's Actions, as docs/scaling.md states it."""

import pytest

from stepwire_temporal.testing.model import ToolCall
from tests.support import calls, states

pytestmark = pytest.mark.stack("tests.apps.agents:agent")

BILLED = (
    "workflow_execution_started_event_attributes",
    "workflow_execution_signaled_event_attributes",
    "activity_task_scheduled_event_attributes",
    "timer_started_event_attributes",
    "upsert_workflow_search_attributes_event_attributes",  # by `workflow.patched`
)
LOOKUP = ToolCall("lookup", {"key": "k"})


async def actions(stack, workflow_id):
    """Of a workflow and its children, once they have closed. Heartbeats are in no history."""
    handle = (await stack.temporal_client()).get_workflow_handle(workflow_id)
    count, tasks_with_local_activities = 0, set()
    async for event in handle.fetch_history_events(wait_new_event=True):
        count += event.WhichOneof("attributes") in BILLED
        marker = event.marker_recorded_event_attributes
        if marker.marker_name == "core_local_activity":
            tasks_with_local_activities.add(marker.workflow_task_completed_event_id)
        if child := event.start_child_workflow_execution_initiated_event_attributes.workflow_id:
            count += 1 + await actions(stack, child)
    return count + len(tasks_with_local_activities)


async def test_the_cost_of_each_kind_of_turn(stack):
    stack.model.on("Hi", "Hello.")
    stack.model.on("Look", LOOKUP, "Found.")
    stack.model.on("Twice", LOOKUP, LOOKUP, "Found.")
    stack.model.on("Refund", ToolCall("refund", {"order": "1"}), "Done.")
    client = await stack.client()
    await client.wait(await client.send("Warm up"))  # a slow first start can take two tasks

    costs = {}
    for text in ("Hi", "Look", "Twice", "Refund"):
        run = await client.wait(await client.send(text))
        costs[text] = await actions(stack, run.id)
    assert states(client)[-1] == "approval-requested"
    await client.wait(await client.approve(calls(client)[-1]["toolCallId"]))
    costs["Approved"] = await actions(stack, run.invocation_id)

    assert costs == {"Hi": 4, "Look": 9, "Twice": 11, "Refund": 4, "Approved": 8}
