"""A run's resource is acquired once, and released however the run ends."""

import pytest

from stepwire_temporal.testing.model import Hang, ToolCall
from tests.support import calls, texts

pytestmark = pytest.mark.stack("tests.integration.investigations.app:agent")

MEASURE = ToolCall("measure")
REFUND = ToolCall("refund", {"order": "7"})


async def test_every_ending_releases(stack, journal):
    temporal = await stack.temporal_client()
    stack.model.on("Hang", MEASURE, ["Thinking", Hang()])

    client = await stack.client()
    run_id = await client.send("Hang")
    await client.until(lambda: "Thinking" in texts(client))
    assert not journal.entries("release")
    await temporal.get_workflow_handle(run_id).terminate()
    await journal.wait_for("release", 1)

    # No workflow of a suspended run is running, so the gateway ends this one.
    stack.model.on("Ask", MEASURE, REFUND)
    await client.wait(await client.send("Ask"))
    await client.cancel()
    await journal.wait_for("release", 2)

    # And the next run's wait for its turn ends this one.
    stack.model.on("Ask", MEASURE, REFUND)
    await client.wait(await client.send("Ask"))
    await client.wait(await client.send("Never mind"))
    await journal.wait_for("release", 3)

    keys = [[entry["key"] for entry in journal.entries(what)] for what in ("acquire", "release")]
    assert keys[0] == keys[1]
    assert len(set(keys[0])) == 3


@pytest.mark.extended
async def test_a_failed_acquisition_is_the_tools_error_and_is_still_released(stack, journal):
    stack.model.on("Go", MEASURE, "No luck.")
    journal.open("bench-broken")
    client = await stack.client()

    await client.wait(await client.send("Go"))

    assert calls(client)[0]["errorText"].startswith("Could not acquire bench: ")
    assert "OSError" in calls(client)[0]["errorText"]
    assert (await journal.wait_for("release"))["handle"] is None
    assert not journal.entries("measure")
