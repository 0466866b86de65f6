"""Stop, over the channel."""

import pytest

from stepwire_temporal.testing.model import Hang
from tests.support import assert_all_agree, attempts, history_events, texts

pytestmark = pytest.mark.stack("tests.apps.agents:agent")


async def test_a_cancel_reaches_the_activity_over_the_channel_alone(stack, stock):
    script = stack.model.on("Story", ["Once upon", Hang()])
    sender = await stock(stack)
    client = await stack.client(sender.session)
    run_id = await sender.send("Story")
    await sender.until(lambda: texts(sender) == ["Story", "Once upon"])
    await stack.gateway.kill()  # so that nothing can pass the cancel on to Temporal

    await sender.cancel()
    await script.requests[0].wait_for_disconnect()
    run = await client.wait(run_id)

    assert run.status == "cancelled"
    assert attempts(run) == [["cancelled"]]
    assert texts(client) == ["Story", "Once upon"]
    events = await history_events(stack, run_id)
    assert events[-1] == "WORKFLOW_EXECUTION_COMPLETED"
    assert not [event for event in events if "SIGNAL" in event or "CANCEL" in event]
    await assert_all_agree(stack, client, sender)
