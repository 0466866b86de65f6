"""The resident agent."""

import asyncio
from datetime import timedelta

import pytest
from temporalio.client import ScheduleSpec

from stepwire_temporal.testing.model import Gate, Hang
from tests.integration.investigations.support import (
    APP,
    controls,
    move_in,
    on_stop,
    said_by_users,
)
from tests.support import history_events, texts

pytestmark = pytest.mark.stack(f"{APP}:agent")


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


@pytest.mark.extended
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
