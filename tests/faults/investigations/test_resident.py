"""The resident agent."""

from datetime import timedelta

import pytest

from tests.integration.investigations.support import (
    APP,
    crash,
    hold,
    move_in,
)
from tests.support import history_events, texts

pytestmark = [pytest.mark.extended, pytest.mark.stack(f"{APP}:agent")]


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


async def test_a_timer_that_is_set_just_after_a_dismissal_is_kept(stack):
    client, resident = await move_in(stack)
    await stack.worker.kill()  # so that the workflow gets all three signals at once
    await resident.notify("Old patrol", after=timedelta(days=1))
    await resident.dismiss()
    await resident.notify("New patrol", every=timedelta(seconds=1))
    await stack.add_worker()

    await client.until(lambda: texts(client).count("New patrol") >= 2)

    await resident.dismiss()
