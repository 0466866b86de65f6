"""A stop with findings."""

import asyncio

import pytest

from stepwire import Refused
from stepwire_temporal import Findings
from stepwire_temporal.testing.model import Hang, ToolCall
from tests.integration.investigations.support import (
    APP,
    controls,
    crash,
    hold,
    on_stop,
)
from tests.support import assert_all_agree, attempts, calls, states

pytestmark = [pytest.mark.extended, pytest.mark.stack(f"{APP}:agent")]


async def test_a_stop_halts_tools_and_children_and_sums_up_through_a_crash(stack, stock, journal):
    work = [ToolCall("measure"), hold("never"), ToolCall("ask", {"task": "Dig"})]
    stack.model.on("Look", work)
    digging = stack.model.on("Dig", ["Digging", Hang()])

    def sum_up(request):
        if request.messages[0]["content"] == "Help.":
            return "The disk is full."
        return "It was the disk." if "crashed" in str(journal.entries("note")) else ["It", Hang()]

    closing = on_stop(stack, "Mitigated", sum_up)
    client = await stack.client()
    watcher = await stock(stack, client.name)
    steering = await controls(stack, client)
    await client.send("Look")
    await journal.wait_for("hold")
    await client.until(lambda: "output-available" in states(client)[:1])
    await digging.wait_for_request()

    stopping = asyncio.create_task(steering.stop("Mitigated"))
    await digging.requests[0].wait_for_disconnect()
    assert (await journal.wait_for("hold cancelled"))["reason"] == "cancelled"
    run = client.runs[0]
    await client.until(lambda: run.findings)
    with pytest.raises(Refused, match="The run is stopping"):
        await steering.steer("One more thing")
    journal.record("note", text="crashed")
    await crash(stack)

    assert await stopping == Findings("Mitigated", "It was the disk.")
    await client.wait(run.id)
    assert (run.status, run.stop_reason) == ("cancelled", "Mitigated")
    assert run.findings == "It was the disk."
    assert attempts(run)[-1] == ["superseded", "complete"]
    prompt = closing.requests[-1]
    assert "The disk is full." in str([m for m in prompt.messages if m["role"] != "system"])
    assert prompt.body["tool_choice"] == "none"
    assert calls(client)[1]["errorText"].startswith("Interrupted")
    await journal.wait_for("release")
    temporal = await stack.temporal_client()
    read = []
    async for workflow in temporal.list_workflows(f"TaskQueue = '{stack.task_queue}'"):
        stored = await temporal.get_workflow_handle(workflow.id).fetch_history()
        history = b"".join(event.SerializeToString() for event in stored.events)
        assert not [text for text in (b"Mitigated", b"the disk", b"disk is") if text in history]
        read.append(workflow.id)
    assert run.id in read

    later = stack.model.on("Carry on", "Right.")
    assert (await client.wait(await client.send("Carry on"))).status == "complete"
    assert later.requests[0].messages[-2]["content"] == "It was the disk."
    await assert_all_agree(stack, client, watcher)
