"""A stop with findings."""

import asyncio
import sys

import pytest

from stepwire_temporal.testing.model import Hang, HttpError
from tests.integration.investigations.support import (
    APP,
    REFUND,
    controls,
    on_stop,
    post,
)
from tests.support import states, texts

pytestmark = pytest.mark.stack(f"{APP}:agent")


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


@pytest.mark.extended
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


@pytest.mark.extended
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
    assert closing.requests[0].messages[-3]["content"] == "Try DNS"
