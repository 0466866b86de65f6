"""A retry lands under the failed attempt's step id, and replaces what it wrote."""

import pytest

from stepwire_temporal.testing.model import Hang, ToolCall
from tests.support import assert_all_agree, attempts, texts

pytestmark = [pytest.mark.extended, pytest.mark.stack("tests.apps.agents:agent")]


@pytest.mark.stack("tests.apps.agents:watchful")
async def test_a_killed_worker_is_replaced_and_its_finished_tool_does_not_rerun(
    stack, stock, journal
):
    stack.model.on("Hi", ToolCall("lookup", {"key": "k"}), ["Half an", Hang()], "A whole answer.")
    client = await stack.client()
    watcher = await stock(stack, client.name)

    run_id = await client.send("Hi")
    await client.until(lambda: texts(client) == ["Hi", "Half an"])
    await stack.worker.kill()
    await stack.add_worker()
    run = await client.wait(run_id)

    assert texts(client) == ["Hi", "A whole answer."]
    assert attempts(run) == [["complete"], ["complete"], ["superseded", "complete"]]
    assert len(journal.entries("lookup")) == 1
    await assert_all_agree(stack, client, watcher)
