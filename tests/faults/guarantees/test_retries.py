"""Retries leave nothing behind, whatever becomes of a worker."""

import asyncio

import pytest

from stepwire_temporal.testing.model import (
    Gate,
    HalfToolCall,
    Hang,
    HttpError,
    Pause,
    Reasoning,
    Text,
    ToolCall,
)
from tests.faults.guarantees.support import (
    finish,
    outcomes,
    polled,
    shows,
    until,
    worker_behind_proxy,
    workflow,
)
from tests.support import attempts, calls, states, texts

pytestmark = pytest.mark.stack("tests.apps.faults:watchful", workers=0)


async def test_a_killed_attempt_leaves_no_text_reasoning_or_card(stack, stock, aftermath):
    doomed = [Reasoning("Hmm."), "Doomed.", HalfToolCall("refund", {"order": "42"}), Hang()]
    script = stack.model.on("Hi", doomed, "Only this.")
    worker = await stack.add_worker()
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Hi")
    await until(client, lambda: states(client) == ["input-streaming"])

    await worker.restart()
    run = await finish(client, run_id)

    assert run.messages[0]["parts"] == [
        {"type": "step-start"},
        {"type": "text", "text": "Only this."},
    ]
    assert script.requests[1].messages == script.requests[0].messages
    await aftermath(client, watcher)


@pytest.mark.also_hosted
async def test_a_worker_frozen_mid_stream_changes_nothing_when_it_wakes(stack, stock, aftermath):
    stale, fresh = Gate(), Gate()
    script = stack.model.on(
        "Hi",
        ["Stale ", stale, Text("words " * 50), ToolCall("refund", {"order": "1"}), Hang()],
        ["Fresh ", fresh, "answer."],
    )
    frozen, to_temporal = await worker_behind_proxy(stack, "temporal")
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Hi")
    await shows(client, "Stale ")

    await frozen.freeze()
    await to_temporal.cut(refuse=True)  # so that only the channel can tell it
    stale.open()
    await stack.add_worker()
    await shows(client, "Fresh ")
    await frozen.thaw()
    await script.requests[0].wait_for_disconnect()
    fresh.open()
    run = await finish(client, run_id)

    assert (texts(client), calls(client)) == (["Hi", "Fresh answer."], [])
    assert attempts(run) == [["superseded", "complete"]]
    await aftermath(client, watcher)


@pytest.mark.extended
async def test_a_worker_frozen_before_its_step_starts_never_calls_the_model(
    stack, stock, aftermath
):
    script = stack.model.on("Hi", HttpError(429, headers={"Retry-After": "1"}), "The answer.")
    await stack.add_worker()
    frozen = await stack.add_worker()  # Temporal favours the newest poll
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Hi")
    handle = await workflow(stack, run_id)

    async def is_backing_off():
        pending = (await handle.describe()).raw_description.pending_activities
        return any(activity.attempt > 1 for activity in pending)

    await polled(is_backing_off)
    await frozen.freeze()  # its open poll still takes the retry
    run = await finish(client, run_id)
    before = outcomes(client)
    await frozen.thaw()
    await frozen.stop()  # which waits for the attempt that it holds

    assert (run.status, texts(client)) == ("complete", ["Hi", "The answer."])
    assert (len(script.requests), outcomes(client)) == (2, before)
    await aftermath(client, watcher)


@pytest.mark.extended
async def test_steps_that_ended_just_before_their_worker_died_do_not_run_again(
    stack, journal, aftermath
):
    gate = Gate()
    thinker = stack.model.on("Think", [gate, "Thought."])
    stack.model.on("Work", ToolCall("hold", {"gate": "g"}), "Worked.")
    payer = stack.model.on("Pay", ToolCall("transfer", {"gate": "g"}), "Paid.")
    worker, to_temporal = await worker_behind_proxy(stack, "temporal")
    clients = thinking, working, paying = [await stack.client() for _ in range(3)]
    await finish(paying, await paying.send("Pay"))
    await paying.approve(calls(paying)[0]["toolCallId"])
    await asyncio.gather(thinking.send("Think"), working.send("Work"))
    await asyncio.gather(gate.reached(), journal.wait_for("hold"), journal.wait_for("transfer"))

    await to_temporal.hold()
    gate.open()
    journal.open("g")
    for client in clients:
        await until(client, lambda client=client: not client.runs[0].active_attempts)
    await worker.kill()
    await to_temporal.cut(refuse=True)
    await stack.add_worker()

    for client in clients:
        assert (await finish(client, client.runs[0].id)).status == "complete"
    assert len(thinker.requests) == 1
    assert len(journal.entries("hold")) == len(journal.entries("transfer")) == 1
    assert payer.requests[1].tool_results == ["transferred"]
    await asyncio.gather(*map(stack.assert_agreement, clients))
    await aftermath(paying)


async def test_an_at_most_once_tool_is_not_repeated_and_another_is(stack, journal, aftermath):
    payer = stack.model.on("Pay", ToolCall("transfer", {"gate": "g"}), "Unsure.")
    worked = stack.model.on("Work", ToolCall("hold", {"gate": "g"}), "Worked.")
    worker = await stack.add_worker()
    paying, working = await stack.client(), await stack.client()
    run = await finish(paying, await paying.send("Pay"))
    await paying.approve(calls(paying)[0]["toolCallId"])
    work_id = await working.send("Work")
    await asyncio.gather(journal.wait_for("transfer"), journal.wait_for("hold"))

    await worker.restart()
    journal.open("g")
    await asyncio.gather(finish(paying, run.id), finish(working, work_id))

    assert (run.status, len(journal.entries("transfer"))) == ("complete", 1)
    assert "may have taken effect" in payer.requests[1].tool_results[0]
    first, second = journal.entries("hold")
    assert first["key"] == second["key"]
    assert worked.requests[1].tool_results == ["g opened"]
    await aftermath(paying)


@pytest.mark.extended
async def test_a_deploy_lets_short_steps_finish_and_hands_long_ones_on(stack, journal, aftermath):
    gate = Gate()
    short = stack.model.on("Short", ["Nearly ", gate, "done."])
    stack.model.on("Long", ["Endless", Hang()], "Taken over.")
    old = await stack.add_worker()
    brief, lengthy = await stack.client(), await stack.client()
    await asyncio.gather(brief.send("Short"), lengthy.send("Long"))
    await asyncio.gather(shows(brief, "Nearly "), shows(lengthy, "Endless"))
    await stack.add_worker()

    stopping = asyncio.create_task(old.stop())
    await asyncio.sleep(0)
    gate.open()

    assert await stopping == 0
    for client, answer in ((brief, "Nearly done."), (lengthy, "Taken over.")):
        run = await finish(client, client.runs[0].id)
        assert (run.status, texts(client)[1]) == ("complete", answer)
    assert len(short.requests) == 1
    await aftermath(lengthy)


@pytest.mark.extended
async def test_silent_work_outlasts_the_heartbeat_timeout(stack, journal, aftermath):
    slow = stack.model.on("Think", [Pause(10), "Thought."])
    naps = [ToolCall("doze", {"seconds": 10}), ToolCall("block", {"seconds": 10})]
    napper = stack.model.on("Nap", naps, "Rested.")
    await stack.add_worker()
    thinking, napping = await stack.client(), await stack.client()

    run_ids = await thinking.send("Think"), await napping.send("Nap")
    await asyncio.gather(*map(finish, (thinking, napping), run_ids))

    assert (len(slow.requests), texts(thinking)[1]) == (1, "Thought.")
    assert len(journal.entries("doze")) == len(journal.entries("block")) == 1
    assert napper.requests[1].tool_results == ["dozed", "blocked"]
    await aftermath(napping)
