"""A stop with findings."""

import asyncio
import sys

import pytest

from stepwire import Refused
from stepwire_temporal import Findings
from stepwire_temporal.testing.model import Hang, HttpError, ToolCall
from tests.integration.investigations.support import (
    APP,
    REFUND,
    controls,
    crash,
    hold,
    on_stop,
    post,
)
from tests.support import assert_all_agree, attempts, calls, states, texts

pytestmark = pytest.mark.stack(f"{APP}:agent")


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
    assert "The disk is full." in prompt.messages[-2]["content"]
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


async def test_a_suspended_run_is_resumed_only_to_sum_up(stack, journal):
    stack.model.on("Refund", REFUND)
    on_stop(stack, "Not now", "Nothing was refunded.")
    client = await stack.client()
    run_id = await client.send("Refund")
    await client.wait(run_id)

    response = await post(stack, "stop", sessionName=client.name, reason="Not now", wait=True)

    assert response.json() == {"runId": run_id, "findings": "Nothing was refunded."}
    await stack.assert_agreement(client)
    assert (client.runs[0].status, states(client)) == ("cancelled", ["output-denied"])
    assert len(stack.model.requests) == 2
    assert not journal.entries("refund")


@pytest.mark.stack(f"{APP}:hasty")
async def test_findings_are_bounded_in_time_and_need_no_model(stack):
    stack.model.on("Look", ["A note.", Hang()])
    slow = on_stop(stack, "Slow", ["Half a", Hang()])
    on_stop(stack, "Down", HttpError(500))

    async def stopped(reason):
        client = await stack.client()
        await client.send("Look")
        await client.until(lambda: "A note." in texts(client))
        return await client.stop(reason)

    cut_short, plain = await asyncio.gather(stopped("Slow"), stopped("Down"))

    assert (cut_short.status, cut_short.findings) == ("cancelled", "Half a")
    await slow.requests[0].wait_for_disconnect()
    assert plain.findings.startswith("The model gave no summary.")
    assert plain.findings.endswith("A note.")


async def test_a_cancel_aborts_the_findings(stack):
    stack.model.on("Look", ["A note.", Hang()])
    closing = on_stop(stack, "Enough", ["In sum", Hang()])
    client = await stack.client()
    await client.send("Look")
    await client.until(lambda: "A note." in texts(client))
    stopping = asyncio.create_task((await controls(stack, client)).stop("Enough"))
    await client.until(lambda: client.runs[0].findings)

    await client.cancel()

    assert await stopping is None
    await closing.requests[0].wait_for_disconnect()
    await stack.assert_agreement(client)
    assert client.runs[0].status == "cancelled"


async def test_the_command_line_steers_and_stops(stack):
    stack.model.on("Look", ["A note.", Hang()])
    closing = on_stop(stack, "All clear", "It was \x1b[2JDNS.")
    client = await stack.client()
    run_id = await client.send("Look")
    await client.until(lambda: "A note." in texts(client))

    async def stepwire(verb, *words):
        command = ["-m", "stepwire_temporal", verb, f"--url={stack.gateway.url}", client.name]
        process = await asyncio.create_subprocess_exec(
            sys.executable, *command, *words, stdout=asyncio.subprocess.PIPE
        )
        return (await process.communicate())[0].decode()

    assert await stepwire("steer", "Try", "DNS") == f"Accepted by run {run_id}\n"
    assert await stepwire("stop", "All clear") == "It was \\x1b[2JDNS.\n"
    assert closing.requests[0].messages[-2]["content"] == "Try DNS"
