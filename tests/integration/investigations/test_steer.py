"""A steer enters the prompt once. If it was accepted, it is answered."""

import asyncio

import pytest

from stepwire import Refused
from stepwire_temporal.testing.model import Gate, Hang
from tests.integration.investigations.support import (
    APP,
    REFUND,
    controls,
    post,
)
from tests.support import calls, history_events, texts

pytestmark = pytest.mark.stack(f"{APP}:agent")


@pytest.mark.extended
async def test_a_steer_that_races_the_end_is_either_answered_or_refused(stack):
    async def race(number):
        gate = Gate()
        stack.model.on(f"Go {number}", ["Done", gate])
        answer = stack.model.on(f"Wait {number}", "Waiting.")
        client = await stack.client()
        steering = await controls(stack, client)
        run_id = await client.send(f"Go {number}")
        await gate.reached()
        asyncio.get_running_loop().call_later(number * 0.05, gate.open)
        try:
            await steering.steer(f"Wait {number}")
            accepted = True
        except Refused:
            accepted = False
        await client.wait(run_id)
        assert len(answer.requests) == accepted

    await asyncio.gather(*map(race, range(5)))


async def test_an_accepted_steer_makes_the_workflow_look_again_but_never_costs_a_model_call(stack):
    gate = Gate()
    stack.model.on("Go", ["Done.", gate])
    client = await stack.client()
    run_id = await client.send("Go")
    await gate.reached()
    handle = (await stack.temporal_client()).get_workflow_handle(run_id)

    await handle.execute_update("steer", "already-read")
    gate.open()
    run = await client.wait(run_id)

    assert (await history_events(stack, run_id)).count("ACTIVITY_TASK_SCHEDULED") == 2
    assert (len(run.steps), len(stack.model.requests)) == (1, 1)


async def test_a_suspended_runs_steer_waits_for_its_resume(stack):
    stack.model.on("Refund", REFUND)
    resumed = stack.model.on("And apologise", "Sorry.")
    client = await stack.client()
    run_id = await client.send("Refund")
    await client.wait(run_id)

    await (await controls(stack, client)).steer("And apologise")
    assert not resumed.requests
    await client.approve(calls(client)[0]["toolCallId"])
    await client.until(lambda: client.runs[0].end)

    assert [m["role"] for m in resumed.requests[0].messages[-3:]] == ["tool", "assistant", "user"]
    assert texts(client)[-1] == "Sorry."


@pytest.mark.stack(authorize=f"{APP}:authorize")
async def test_bad_and_late_requests_are_refused_with_the_cause(stack):
    stack.model.on("Go", ["So far", Hang()])
    everything = {"x-access": "room read send cancel"}
    client = await stack.client("room", headers=everything)

    async def answer(route, headers=everything, **body):
        response = await post(stack, route, headers, **{"sessionName": "room", **body})
        return f"{response.status_code} {response.json()['error']}"

    assert await answer("steer", text="Hi") == "409 No run is in progress."
    run_id = await client.send("Go")
    await client.until(lambda: "So far" in texts(client))
    assert await answer("steer", text=" \n") == "400 A steer must be text, and cannot be empty."
    assert "at most 12,000 characters" in await answer("steer", text="x" * 12_001)
    assert "has no run 'x'" in await answer("steer", text="Hi", runId="x")
    assert "400 runId: Input should be a valid string" in await answer("steer", text="Hi", runId=7)
    assert "is taken" in await answer("steer", text="Go", messageId=client.messages[0]["id"])
    assert "400 A stop's reason must be text" in await answer("stop")
    assert "400 sessionName: Field required" in await answer("stop", sessionName=None)
    assert "right to send" in await answer("steer", {"x-access": "room read cancel"}, text="Hi")
    assert "right to cancel" in await answer("stop", {"x-access": "room read send"}, reason="No")

    unread = await client.steer("Too late")
    await client.cancel()
    assert (await client.wait(run_id)).unread_steers == [unread]
    assert await answer("steer", text="Hi", runId=run_id) == "409 The run is over."
    assert await answer("stop", reason="No", runId=run_id) == "409 The run is over."
    assert texts(client) == ["Go", "So far", "Too late"]
