"""Stop always stops."""

import asyncio
from pathlib import Path

import pytest

from stepwire import Refused
from stepwire_temporal.testing.model import Gate, Hang, HttpError, Text, ToolCall
from tests.faults.guarantees.support import (
    awaiting_refund,
    finish,
    outcomes,
    shows,
    until,
    workflow_closed,
)
from tests.support import attempts, eventually, publish_only, said, texts

# No test could outlast this agent's back-off, so none passes by waiting it out.
pytestmark = pytest.mark.stack("tests.apps.faults:slow_to_retry")


@pytest.fixture(params=["ours", "stock"])
async def tabs(request, stack, stock):
    """Our client to watch with, and a client of either kind to act with."""
    client = await stack.client()
    return client, client if request.param == "ours" else await stock(stack, client.name)


async def test_closing_the_tab_stops_nothing_and_another_device_can(stack, stock, aftermath):
    gate = Gate()
    script = stack.model.on("Story", ["Once ", gate, "upon", Hang()])
    tab = await stack.client()
    phone = await stack.client(tab.name)
    watcher = await stock(stack, tab.name)
    run_id = await tab.send("Story")
    await shows(tab, "Once ")

    await tab.close()
    gate.open()
    await shows(phone, "Once upon")
    await phone.cancel()

    assert (await finish(phone, run_id)).status == "cancelled"
    await script.requests[0].wait_for_disconnect()
    await aftermath(phone, watcher)


async def test_stop_before_the_run_has_an_id(stack, stock, aftermath):
    script = stack.model.on("Story", "Never told.")
    sender = await stock(stack)
    client = await stack.client(sender.session)

    await sender.send("Story", post=False)
    await sender.cancel()
    run = await finish(client, await sender.post())

    assert (run.status, script.requests) == ("cancelled", [])
    assert said(await aftermath(client, sender)) == ["Story", "One more"]


@pytest.mark.extended_except("ours")
@pytest.mark.also_hosted
async def test_stop_with_no_worker(stack, tabs, aftermath):
    script = stack.model.on("Story", "Never told.")
    client, actor = tabs
    await stack.worker.kill()

    run_id = await actor.send("Story")
    await actor.cancel()
    assert (await finish(client, run_id)).status == "cancelled"

    await stack.worker.start()
    assert await workflow_closed(stack, run_id) != "FAILED"
    assert script.requests == []
    await aftermath(client)


@pytest.mark.extended
async def test_stop_from_another_tab_holds_for_each_message_with_no_run_yet(stack, aftermath):
    script = stack.model.on("Story", "Never told.")
    sender = await stack.client()
    await stack.worker.kill()
    run_ids = [await sender.send("Story"), await sender.send("Story again")]
    await stack.gateway.kill()  # the next one has not heard of them
    await stack.gateway.start()
    other = await stack.client(sender.name)
    never_posted = await publish_only(other, "Story, unasked")

    await other.cancel()

    assert [(await finish(other, each)).status for each in run_ids] == ["cancelled"] * 2
    await stack.worker.start()
    assert "FAILED" not in [await workflow_closed(stack, each) for each in run_ids]
    assert script.requests == []
    assert never_posted not in other._conversation.state.served
    await aftermath(other)


@pytest.mark.extended_except("ours")
async def test_stop_after_the_worker_died_mid_stream(stack, tabs, aftermath):
    script = stack.model.on("Story", ["Once upon", Hang()])
    client, actor = tabs
    run_id = await actor.send("Story")
    await shows(client, "Once upon")
    await stack.worker.kill()

    await actor.cancel()
    assert (await finish(client, run_id)).status == "cancelled"

    await stack.worker.start()
    await workflow_closed(stack, run_id)
    assert len(script.requests) == 1
    assert said(await aftermath(client)) == ["Story", "Once upon", "One more"]


@pytest.mark.extended
async def test_stop_between_the_model_and_its_tool(stack, tabs, journal, aftermath):
    gate = Gate()
    script = stack.model.on("Look", [gate, ToolCall("lookup", {"key": "k"})])
    client, actor = tabs
    run_id = await actor.send("Look")
    await gate.reached()
    await stack.temporal.freeze()
    gate.open()
    await until(client, lambda: client.runs and attempts(client.runs[0]) == [["complete"]])

    await actor.cancel()
    assert (await finish(client, run_id)).status == "cancelled"

    await stack.temporal.thaw()
    await workflow_closed(stack, run_id)
    assert (journal.entries("lookup"), len(script.requests)) == ([], 1)
    assert "Not run" in said(await aftermath(client))[2]


@pytest.mark.extended
async def test_stop_in_a_back_off(stack, tabs, aftermath):
    script = stack.model.on("Story", HttpError(500))
    client, actor = tabs
    run_id = await actor.send("Story")
    await until(client, lambda: client.runs and attempts(client.runs[0]) == [["failed"]])

    await actor.cancel()

    assert (await finish(client, run_id)).status == "cancelled"
    await workflow_closed(stack, run_id)
    assert len(script.requests) == 1
    await aftermath(client)


async def test_stop_while_suspended(stack, tabs, journal, aftermath):
    client, actor = tabs
    run, call_id, script = await awaiting_refund(stack, client)

    await actor.cancel(run.id)
    await until(client, lambda: run.status == "cancelled")

    with pytest.raises(Refused, match="already decided"):
        await client.approve(call_id)
    assert (journal.entries("refund"), len(script.requests)) == ([], 1)
    await aftermath(client)


@pytest.mark.extended
async def test_stop_after_an_approval_that_no_worker_has_seen(stack, tabs, journal, aftermath):
    client, actor = tabs
    run, call_id, _ = await awaiting_refund(stack, client)
    await workflow_closed(stack, run.id)
    await stack.worker.kill()
    await actor.wait(run.id)
    await actor.approve(call_id)

    await actor.cancel()
    await until(client, lambda: run.status == "cancelled")

    await stack.worker.start()
    temporal = await stack.temporal_client()
    query = f"TaskQueue = '{stack.task_queue}' AND WorkflowType = 'stepwire.agent'"
    async for execution in temporal.list_workflows(query):
        assert await workflow_closed(stack, execution.id) != "FAILED"
    assert journal.entries("refund") == []
    await aftermath(client)


@pytest.mark.extended
async def test_a_late_stop_touches_neither_its_run_nor_the_next(stack, tabs, aftermath):
    gate = Gate()
    stack.model.on("Next", ["Still ", gate, "here."])
    client, actor = tabs
    first = await finish(client, await actor.send("Hi"))
    before = outcomes(client)
    await actor.cancel()
    next_id = await client.send("Next")
    await shows(client, "Still ")

    await actor.cancel(first.id)
    gate.open()

    assert (await finish(client, next_id)).status == "complete"
    assert before.items() < outcomes(client).items()
    await aftermath(client)


async def test_stop_ends_a_queued_run_too(stack, aftermath):
    stack.model.on("Story", ["Once upon", Hang()])
    queued = stack.model.on("Another", "Never told.")
    client = await stack.client()
    first_id = await client.send("Story")
    await shows(client, "Once upon")
    second_id = await client.send("Another")

    await client.cancel()

    for run_id in (first_id, second_id):
        assert (await finish(client, run_id)).status == "cancelled"
    assert queued.requests == []
    await aftermath(client)


@pytest.mark.also_hosted
async def test_stopped_words_stay_and_reach_the_next_prompt(stack, stock, aftermath):
    stack.model.on("Count", Text([f"{number} " for number in range(5000)], pace=0.005))
    follow_up = stack.model.on("go on", "More.")
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Count")
    await until(client, lambda: len(texts(client)[-1].split()) >= 20)

    await client.cancel()
    await finish(client, run_id)
    reloaded = await stack.client(client.name)
    words = texts(reloaded)[1]
    await finish(reloaded, await reloaded.send("go on"))

    assert reloaded.runs[0].status == "cancelled"
    assert words.startswith("".join(f"{number} " for number in range(20)))
    assert said(follow_up.requests[0]) == ["Count", words, "go on"]
    await aftermath(client, watcher)


@pytest.mark.extended
async def test_fifty_stops_of_a_silent_model_leak_nothing(stack, aftermath):
    script = stack.model.on("Story", ["Once", Hang()])
    clients = [await stack.client() for _ in range(5)]

    async def stop_times(count, client):
        for _ in range(count):
            run_id = await client.send("Story")
            await shows(client, "Once")
            await client.cancel()
            assert (await finish(client, run_id)).status == "cancelled"

    def descriptors():
        return len(list(Path(f"/proc/{stack.worker.pid}/fd").iterdir()))

    await asyncio.gather(*(stop_times(1, client) for client in clients))
    warmed_up = descriptors()
    await asyncio.gather(*(stop_times(9, client) for client in clients))

    assert len(script.requests) == 50
    await asyncio.gather(*(request.wait_for_disconnect() for request in script.requests))
    await eventually(lambda: descriptors() <= warmed_up + len(clients))
    assert "Task exception was never retrieved" not in stack.worker.log
    assert "was destroyed" not in stack.worker.log
    await aftermath(clients[0])
