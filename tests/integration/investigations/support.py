from datetime import timedelta

import httpx

from stepwire_temporal import Controls, Resident
from stepwire_temporal.loop.activities import FINDINGS_REQUEST
from stepwire_temporal.testing.model import ToolCall
from tests.faults.guarantees.support import polled

APP = "tests.integration.investigations.app"
REFUND = ToolCall("refund", {"order": "7"})


def hold(gate):
    return ToolCall("hold", {"gate": gate})


def on_stop(stack, reason, *replies):
    """Script the closing step of the runs that are stopped for `reason`."""
    return stack.model.on(FINDINGS_REQUEST + reason, *replies)


def report(child, text):
    return f"[Report from {child}, not from the user]\n{text}"


def said_by_users(request):
    return [message["content"] for message in request.messages if message["role"] == "user"]


def cards(viewer):
    return [
        part["data"]
        for message in viewer.messages
        for part in message["parts"]
        if part["type"] == "data-child"
    ]


async def controls(stack, client):
    return Controls(client.name, temporal=await stack.temporal_client(), settings=stack.settings)


async def post(stack, route, headers=None, **body):
    async with httpx.AsyncClient(base_url=stack.gateway.url, timeout=60) as http:
        return await http.post(f"/api/{route}", json=body, headers=headers)


async def crash(stack):
    """Kill the newest worker, and start another."""
    await stack.workers[-1].kill()
    await stack.add_worker()


async def ended(client, run_id):
    await client.until(lambda: any(run.id == run_id and run.end for run in client.runs))
    return await client.wait(run_id)


async def pending_activities(stack, workflow_id):
    handle = (await stack.temporal_client()).get_workflow_handle(workflow_id)
    pending = (await handle.describe()).raw_description.pending_activities
    return [each.activity_type.name for each in pending]


async def asleep(stack, workflow_id):
    """Wait until a workflow has a timer and no activity. Gives the timer's length."""
    handle = (await stack.temporal_client()).get_workflow_handle(workflow_id)

    async def running_timer():
        pause = None
        for event in (await handle.fetch_history()).events:
            if (kind := event.WhichOneof("attributes")) == "timer_started_event_attributes":
                pause = event.timer_started_event_attributes.start_to_fire_timeout.ToTimedelta()
            elif kind.startswith(("timer_", "workflow_execution_signaled")):
                pause = None
        return pause

    pause = await polled(running_timer)
    assert await pending_activities(stack, workflow_id) == []
    return pause


def give(tool, task):
    return ToolCall(tool, {"task": task})


async def move_in(stack, merge=0.05):
    client = await stack.client()
    resident = Resident(
        client.name,
        merge=timedelta(seconds=merge),
        temporal=await stack.temporal_client(),
        settings=stack.settings,
        task_queue=stack.task_queue,
    )
    return client, resident
