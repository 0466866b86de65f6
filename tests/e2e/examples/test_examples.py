"""Each example, run as its docstring says."""

import asyncio
import sys

import pytest

from stepwire_temporal.testing.model import Cut, Gate, Hang, ToolCall
from tests.support import assert_all_agree, attempts, calls, texts


@pytest.mark.stack("examples/agent.py:agent")
async def test_agent(stack):
    script = stack.model.on(
        "Refund my kettle",
        ToolCall("order_status", {"order_id": "1001"}),
        ToolCall("refund", {"order_id": "1001"}),
        "Done.",
    )
    client = await stack.client()

    await client.wait(await client.send("Refund my kettle"))
    run = await client.wait(await client.approve(calls(client)[1]["toolCallId"]))

    status, refund = script.requests[2].tool_results
    assert (run.status, status) == ("complete", "a kettle, delivered")
    assert refund.startswith("Refunded order 1001")


@pytest.mark.stack("examples/own_workflow.py:app")
async def test_own_workflow_in_one_file_with_the_sandbox_on(stack, stock):
    stack.model.on("Why?", "Because. ")
    review = stack.model.on("Name one weakness of that answer.", "Too short.")
    story = stack.model.on("A story", ["Once", Hang()])
    client = await stack.client()

    await client.wait(await client.send("Why?"))
    assert texts(client) == ["Why?", "Because. Too short."]
    assert review.requests[0].messages[1] == {"role": "assistant", "content": "Because. "}

    run_id = await client.send("A story")
    await client.until(lambda: texts(client)[-1] == "Once")
    await client.cancel()
    await story.requests[0].wait_for_disconnect()
    assert (await client.wait(run_id)).status == "cancelled"
    assert len(review.requests) == 1
    await assert_all_agree(stack, client, await stock(stack, client.name))


@pytest.mark.stack("examples/explicit_api.py:app")
async def test_explicit_api(stack, stock):
    client = await stack.client()

    run = await client.wait(await client.send("hello there"))

    assert texts(client) == ["hello there", "HELLO! THERE! "]
    assert list(run.steps) == [f"{run.id}-2"]
    assert (run.status, attempts(run)) == ("complete", [["complete"]])
    await assert_all_agree(stack, client, await stock(stack, client.name))


@pytest.mark.stack("tests.apps.agents:agent")
async def test_subscriber(stack):
    gate = Gate()
    stack.model.on("Hello", ["Goodb", gate, Cut()], "Hello\x1b[2J to you.")
    arguments = ["examples/subscriber.py", stack.gateway.url, stack.session_name(), "Hello"]

    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdout=asyncio.subprocess.PIPE
    )
    assert await process.stdout.readexactly(5) == b"Goodb"
    gate.open()
    output, _ = await process.communicate()

    assert output.decode().splitlines() == [
        "",
        "[that attempt failed; trying again]",
        "Hello[2J to you.",
        "[complete]",
    ]
