"""The resident agent."""

import asyncio
from datetime import timedelta

import pytest
from temporalio.client import ScheduleSpec

from stepwire_temporal import Resident
from stepwire_temporal.testing.model import Gate, Hang
from tests.integration.investigations.support import (
    APP,
    controls,
    crash,
    hold,
    on_stop,
    said_by_users,
)
from tests.support import history_events, texts

pytestmark = pytest.mark.stack(f"{APP}:agent")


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


async def test_a_burst_starts_one_run_and_later_news_joins_it_through_a_crash(stack, journal):
    stack.model.on("Disk full\n\nQueue long", hold("look"))
    stack.model.on("Errors up", "It is one fault.")
    client, resident = await move_in(stack)
    await stack.worker.kill()  # so that both are certain to be one burst
    await resident.notify("Disk full")
    await resident.notify("Queue long")
    await stack.add_worker()
    await journal.wait_for("hold")

    await resident.notify("Errors up")
    await crash(stack)
    await client.until(lambda: "Errors up" in texts(client))
    journal.open("look")
    await client.wait(client.runs[0].id)

    assert texts(client) == ["Disk full\n\nQueue long", "", "Errors up", "It is one fault."]
    assert len(client.runs) == 1
    await resident.dismiss()
    workflow_id = f"resident-{client.name}"
    assert (await history_events(stack, workflow_id))[-1] == "WORKFLOW_EXECUTION_COMPLETED"
    history = await (await stack.temporal_client()).get_workflow_handle(workflow_id).fetch_history()
    assert not [event for event in history.events if b"Disk" in event.SerializeToString()]
    await stack.assert_agreement(client)


async def test_timers_and_schedules_wake_it(stack):
    client, resident = await move_in(stack)

    def answered(text):
        finished = all(run.end for run in client.runs)
        return finished * "\n".join(texts(client)).count(text)

    await resident.notify("Tomorrow", after=timedelta(days=1))
    schedule = await resident.schedule(client.name, ScheduleSpec(), "Hand over")
    await schedule.trigger()
    await client.until(lambda: answered("Hand over"))
    await resident.notify("Patrol", after=timedelta(seconds=0.1), every=timedelta(seconds=1))
    await client.until(lambda: answered("Patrol") >= 2)
    await resident.dismiss()

    assert (await history_events(stack, f"resident-{client.name}"))[-1].endswith("COMPLETED")
    assert "Tomorrow" not in "".join(texts(client))
    await schedule.delete()


async def test_a_timer_that_is_set_just_after_a_dismissal_is_kept(stack):
    client, resident = await move_in(stack)
    await stack.worker.kill()  # so that the workflow gets all three signals at once
    await resident.notify("Old patrol", after=timedelta(days=1))
    await resident.dismiss()
    await resident.notify("New patrol", every=timedelta(seconds=1))
    await stack.add_worker()

    await client.until(lambda: texts(client).count("New patrol") >= 2)

    await resident.dismiss()


async def test_news_for_a_stopping_run_is_taken_up_by_the_next(stack):
    gate = Gate()
    stack.model.on("Alert", ["Looking", Hang()])
    on_stop(stack, "Enough", ["In sum", gate])
    client, resident = await move_in(stack)
    await resident.notify("Alert")
    await client.until(lambda: "Looking" in texts(client))
    stopping = asyncio.create_task((await controls(stack, client)).stop("Enough"))
    await gate.reached()

    await resident.notify("It is back")
    await client.until(lambda: "It is back" in texts(client))
    gate.open()
    await stopping
    await client.until(lambda: len(client.runs) == 2 and client.runs[1].end)

    assert said_by_users(stack.model.requests[-1]).count("It is back") == 1
    await resident.dismiss()
