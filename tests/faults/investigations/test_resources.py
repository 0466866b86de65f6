"""A run's resource is acquired once, and released however the run ends."""

import pytest

from stepwire_temporal.testing.model import ToolCall
from tests.support import calls

pytestmark = pytest.mark.stack("tests.integration.investigations.app:agent")

MEASURE = ToolCall("measure")
REFUND = ToolCall("refund", {"order": "7"})


async def test_one_acquisition_serves_parallel_calls_a_crash_and_a_suspension(stack, journal):
    stack.model.on("Go", [MEASURE, MEASURE], REFUND, MEASURE, "Done.")
    client = await stack.client()
    run_id = await client.send("Go")
    assert (await client.wait(run_id)).status == "suspended"

    await stack.worker.kill()
    await stack.add_worker()
    await client.approve(calls(client)[-1]["toolCallId"])
    await journal.wait_for("measure", 3)
    released = await journal.wait_for("release")

    assert (await client.wait(run_id)).status == "complete"
    (acquired,) = journal.entries("acquire")
    handle = {"password": f"secret-{acquired['key']}"}
    assert [entry["handle"] for entry in journal.entries("measure")] == [handle] * 3
    assert (released["handle"], acquired["session"]) == (handle, client.name)
    keeper = (await stack.temporal_client()).get_workflow_handle(acquired["key"])
    await keeper.result()
    history = await keeper.fetch_history()
    assert not [event for event in history.events if b"secret-" in event.SerializeToString()]


@pytest.mark.extended
async def test_a_crash_while_acquiring_is_repeated_under_the_same_key(stack, journal):
    stack.model.on("Go", MEASURE, "Done.")
    journal.open("bench-slow")
    client = await stack.client()
    run_id = await client.send("Go")
    await journal.wait_for("acquire")

    await stack.worker.kill()
    journal.open("bench")
    await stack.add_worker()
    await client.wait(run_id)
    released = await journal.wait_for("release")

    assert calls(client)[0]["output"] == "measured"
    assert {entry["key"] for entry in journal.entries("acquire")} == {released["key"]}


@pytest.mark.extended
async def test_deleting_a_suspended_session_releases_by_the_handle(stack, journal):
    stack.model.on("Ask", MEASURE, REFUND)
    client = await stack.client()
    await client.wait(await client.send("Ask"))
    await stack.worker.kill()  # so that the deletion is over before the release begins

    await client.delete()
    await stack.add_worker()

    assert (await journal.wait_for("release"))["handle"] == journal.entries("measure")[0]["handle"]
