"""A wait holds no activity, and still ends as soon as it should."""

import asyncio
from datetime import timedelta
from unittest.mock import AsyncMock

import pytest
from temporalio import client as temporal_client
from temporalio import workflow

from stepwire import AgentSession, Invocation
from stepwire.sessions.feeds.runtime import Runtime
from stepwire_temporal.gateway.watcher import Watcher
from stepwire_temporal.loop.children import supervisor_id
from stepwire_temporal.runs.starter import WorkflowStarter
from stepwire_temporal.runs.waiting import check_when_woken, waiters_of
from stepwire_temporal.testing.model import Gate, Hang, ToolCall
from tests.faults.guarantees.support import polled
from tests.integration.investigations.support import (
    APP,
    REFUND,
    asleep,
    cards,
    ended,
    hold,
    pending_activities,
    report,
    said_by_users,
)
from tests.support import calls, eventually, history_events, publish_only, texts

pytestmark = pytest.mark.stack(f"{APP}:agent", in_process=True)

MEASURE = ToolCall("measure")
DIG = ToolCall("start", {"task": "Dig"})


async def was_woken_by_a_signal(stack, workflow_id):
    return "WORKFLOW_EXECUTION_SIGNALED" in await history_events(stack, workflow_id)


async def suspended_with_both(stack, journal):
    """A client whose run is suspended, and the workflows of its resource and of its child."""
    stack.model.on("Go", [MEASURE, DIG], REFUND)
    stack.model.on("Dig", hold("dig"), "Gold.")
    client = await stack.client()
    assert (await client.wait(await client.send("Go"))).status == "suspended"
    await journal.wait_for("hold")
    return client, [
        journal.entries("acquire")[-1]["key"],
        supervisor_id(cards(client)[0]["session"]),
    ]


async def finish_child(stack, client, journal):
    journal.open("dig")
    child = await stack.client(cards(client)[0]["session"])
    await child.until(lambda: child.runs and child.runs[0].end)


async def test_a_suspension_holds_no_activity_and_its_child_works_on(stack, journal):
    client, waiters = await suspended_with_both(stack, journal)
    first_call = stack.model.on(report("start-1", "Gold."), "Rich.")

    assert [await asleep(stack, each) for each in waiters] == [timedelta(minutes=2)] * 2
    await finish_child(stack, client, journal)
    await client.deny(calls(client)[-1]["toolCallId"])
    run = await ended(client, client.runs[0].id)

    assert (run.status, texts(client)[-1]) == ("complete", "Rich.")
    assert said_by_users(first_call.requests[0]) == ["Go", report("start-1", "Gold.")]
    assert sum(tries[0].start.label == "model" for tries in run.steps.values()) == 3
    await journal.wait_for("release")
    assert [await was_woken_by_a_signal(stack, each) for each in waiters] == [True, True]


@pytest.mark.extended
async def test_a_stop_of_a_suspended_run_reaches_its_child(stack, journal):
    client, waiters = await suspended_with_both(stack, journal)
    await asleep(stack, waiters[1])

    await client.stop("Enough")
    await ended(client, client.runs[0].id)

    assert cards(client)[0]["status"] == "stopped"
    await journal.wait_for("release")


@pytest.mark.extended
@pytest.mark.parametrize("how", ["end", "delete"])
@pytest.mark.processes
async def test_a_process_with_no_temporal_client_can_close_a_suspended_run(stack, journal, how):
    client, waiters = await suspended_with_both(stack, journal)
    for each in waiters:
        await asleep(stack, each)
    if how == "delete":
        await finish_child(stack, client, journal)  # a session with work in progress is refused
    await stack.gateway.stop()

    async with AgentSession(client.name, settings=stack.settings) as session:
        run = session.adopt_run(client.runs[0].id, client.runs[0].invocation_id)
        await run.load()
        await (run.end("cancelled") if how == "end" else session.delete())

        assert (await journal.wait_for("release"))["handle"]
        if how == "end":
            await journal.wait_for("hold cancelled")
        assert [await was_woken_by_a_signal(stack, each) for each in waiters] == [True, True]

        async def has_no_waiters():
            waiters = waiters_of(await stack.temporal_client())
            return not await session.feed.ledger.records.in_session(waiters)

        await polled(has_no_waiters)


async def queue_up(stack, count):
    """A client whose first run hangs, and the ids of that run and of those queued behind it."""
    stack.model.on("Go", ["So far", Hang()])
    client = await stack.client()
    run_ids = [await client.send("Go")]
    await client.until(lambda: "So far" in texts(client))
    run_ids += [await client.send(f"Next {number}") for number in range(count)]
    await client.until(lambda: len(client.runs) == len(run_ids))
    return client, run_ids


class Described(temporal_client.Interceptor):
    """Notes which workflows a client asks about."""

    def __init__(self):
        self.ids = []

    def intercept_client(self, next):
        ids = self.ids

        class Noting(temporal_client.OutboundInterceptor):
            async def describe_workflow(self, input):
                ids.append(input.id)
                return await super().describe_workflow(input)

        return Noting(next)


@pytest.mark.extended
@pytest.mark.processes
async def test_a_queue_holds_no_activity_and_moves_on_behind_a_terminated_run(stack):
    client, (first, *queued) = await queue_up(stack, 4)
    for run_id in queued:
        assert await asleep(stack, run_id) == timedelta(seconds=10)

    described, runtime = Described(), Runtime(stack.settings)
    temporal = await temporal_client.Client.connect(
        stack.temporal.address, interceptors=[described]
    )
    starter = WorkflowStarter(temporal, "stepwire.agent", stack.task_queue)
    watcher = Watcher(runtime, AsyncMock(return_value=starter))
    watcher.watch(client.name)
    await eventually(lambda: described.ids)
    await watcher.close()
    await runtime.close()
    assert set(described.ids) == {first}

    await client.cancel(queued[1])
    assert (await client.wait(queued[1])).status == "cancelled"
    await stack.gateway.stop()
    await temporal.get_workflow_handle(first).terminate()
    await client.until(lambda: all(run.end for run in client.runs))

    statuses = [run.status for run in client.runs]
    assert statuses == ["error", "complete", "cancelled", "complete", "complete"]
    assert [await was_woken_by_a_signal(stack, run_id) for run_id in queued] == [True] * 4


@pytest.mark.extended
async def test_a_timer_makes_up_for_a_signal_that_nobody_sends(stack, monkeypatch):
    monkeypatch.setattr("stepwire_temporal.runs.workflow._QUEUE_FALLBACK", timedelta(seconds=1))
    client = await stack.client()
    async with AgentSession(client.name, settings=stack.settings) as session:
        outside = session.create_run(Invocation(client.name, await publish_only(client, "Mine")))
        await outside.start()
        queued = await client.send("Next")
        await client.until(lambda: len(client.runs) == 2)
        await asleep(stack, queued)
        await outside.end()  # it has no Temporal client

    assert (await client.wait(queued)).status == "complete"
    assert "TIMER_FIRED" in await history_events(stack, queued)


async def test_a_year_with_no_signal_makes_few_checks(monkeypatch):
    pauses = []

    async def time_out(_, timeout):
        pauses.append(timeout)
        raise TimeoutError

    async def has_waited_a_year():
        return sum(pauses, timedelta()) > timedelta(days=365)

    monkeypatch.setattr(workflow, "set_signal_handler", lambda *_: None)
    monkeypatch.setattr(workflow, "wait_condition", time_out)

    await check_when_woken(has_waited_a_year)

    assert len(pauses) < 120


@pytest.mark.processes
async def test_waits_that_began_as_activities_carry_on_after_an_upgrade(
    stack, journal, monkeypatch
):
    patched = workflow.patched
    monkeypatch.setattr(workflow, "patched", lambda _: False)
    suspended, waiters = await suspended_with_both(stack, journal)
    stack.model.on(report("start-1", "Gold."), "Rich.")
    stack.model.on("Busy", [gate := Gate(), "Done."])
    busy = await stack.client()
    await busy.send("Busy")
    await gate.reached()
    queued = await busy.send("Next")
    await busy.until(lambda: len(busy.runs) == 2)
    pending = [await polled(lambda w=w: pending_activities(stack, w)) for w in (*waiters, queued)]
    assert pending == [
        ["stepwire.resource.outlast"],
        ["stepwire.child.attend"],
        ["stepwire.run.wait"],
    ]

    await stack.worker.stop()
    monkeypatch.setattr(workflow, "patched", patched)
    await stack.worker.start()
    gate.open()
    await finish_child(stack, suspended, journal)
    assert journal.entries("release") == []
    await suspended.deny(calls(suspended)[-1]["toolCallId"])

    runs = await asyncio.gather(ended(suspended, suspended.runs[0].id), ended(busy, queued))
    assert [run.status for run in runs] == ["complete", "complete"]
    assert texts(suspended)[-1] == "Rich."
    await journal.wait_for("release")
