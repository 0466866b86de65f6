"""Where tenants, hooks, approvals, typed output and erasure meet."""

import logging
import sqlite3
from contextlib import closing
from datetime import timedelta
from functools import partial

import httpx
import pytest
import pytest_asyncio

from stepwire import ClientConversations, LimitExceeded, Refused
from stepwire.fold import inputs
from stepwire_temporal import Resident, Sessions
from stepwire_temporal.runs.client import TemporalUnavailable
from stepwire_temporal.runs.starter import WorkflowStarter
from stepwire_temporal.testing import Stack
from stepwire_temporal.testing.model import Gate, HttpError, ToolCall
from tests.integration.together.app import ANN, BO, CLAIM, KEY, agent
from tests.support import calls, eventually, publish_only

pytestmark = pytest.mark.asyncio(loop_scope="module")
REFUND = ToolCall("refund", {"amount": 5000})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(stepwire_temporal_server, journal_directory):
    async with Stack(agent, temporal=stepwire_temporal_server) as stack:
        yield stack


@pytest_asyncio.fixture(loop_scope="module")
async def stack(running, monkeypatch):
    monkeypatch.setattr("stepwire_temporal.gateway.conversations._CLOSING_SECONDS", 30)
    async with running.shared() as own:
        yield own


@pytest_asyncio.fixture(loop_scope="module")
async def sessions(stack):
    async with Sessions(stack._loaded_app) as sessions:
        yield sessions


def ticket(title):
    return ToolCall("final_answer", {"title": title})


def join(stack, user, name=None):
    return stack.client(name, headers={"x-user": user})


async def on_end_of(journal, **facts):
    """An earlier test's run may end during this one."""
    ends = partial(journal.entries, "end")
    return await eventually(lambda: next((e for e in ends() if facts.items() <= e.items()), None))


def open_ledger(stack):
    return closing(sqlite3.connect(stack.directory / "ledger.db", isolation_level=None))


def tables_with(stack, text):
    with open_ledger(stack) as ledger:
        tables = ledger.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {
            name.removeprefix("stepwire_")
            for (name,) in tables
            if text in str(ledger.execute(f"SELECT * FROM {name}").fetchall())
        }


def relays_files(stack):
    return str([path.read_bytes() for path in stack.directory.glob("relay.db*")])


@pytest.mark.extended
@pytest.mark.parametrize("through_clerk", [False, True])
async def test_a_decision_during_a_later_run(stack, sessions, journal, caplog, through_clerk):
    caplog.set_level(logging.DEBUG, "stepwire")
    caplog.set_level(logging.DEBUG, "stepwire_temporal")
    first_call = ToolCall("clerk", {"task": "Pay"}) if through_clerk else REFUND
    stack.model.on("Refund me", HttpError(401, f"The key {KEY} is wrong."), first_call)
    stack.model.on("Pay", REFUND, "Paid.")
    stack.model.on("Meanwhile", [gate := Gate(), ticket("Later")])
    late = stack.model.on_decision(first_call.name, ticket("Refund"))
    ann = await join(stack, "ann")
    first = await ann.wait(await ann.send("Refund me"))
    refused = await ann.wait(await ann.send("Something rude"))
    later = await ann.send("Meanwhile")
    await gate.reached()

    (waiting,) = await sessions.pending_approvals(BO)
    with pytest.raises(Refused):
        await sessions.approve(ann.name, waiting.tool_call_id, caller=ANN)
    await sessions.approve(ann.name, waiting.tool_call_id, caller=BO)
    gate.open()
    ends = [await on_end_of(journal, run=run_id) for run_id in (first.id, refused.id, later)]

    assert [(each["status"], each["caller"], each["title"]) for each in ends] == [
        ("complete", "ann", "Refund"),
        ("error", "ann", None),
        ("complete", "ann", "Later"),
    ]
    told = [each["tools"] for each in journal.entries("suspend") if each["session"] == ann.name]
    assert told == [["tool-refund"]]
    assert [(each["by"], each["note"]) for each in journal.entries("refund")] == [("bo", CLAIM)]
    assert late.requests[0].decided[0]["result"] == ("Paid." if through_clerk else "Refunded 5000")
    await eventually(lambda: len(journal.entries("usage")) >= len(stack.model.requests))
    billed = {(each["caller"], each["key"]) for each in journal.entries("usage")}
    assert [caller for caller, _ in billed] == ["ann"] * len(stack.model.requests)
    assert "rude" not in str([request.body for request in stack.model.requests])
    await stack.assert_agreement(ann)

    temporal = await stack.temporal_client()
    histories = [
        (await temporal.get_workflow_handle(each.id).fetch_history()).events
        async for each in temporal.list_workflows(f"TaskQueue = '{stack.task_queue}'")
    ]
    public = f"{histories} {relays_files(stack)} {await ann.export()} {caplog.text}"
    assert "Falling back" in public and first.id in str(histories)
    assert KEY not in public and CLAIM not in public and not tables_with(stack, KEY)


async def test_a_late_copy_of_an_approval_does_not_decide_the_next_wait(stack):
    stack.model.on("Pay", ToolCall("pay_twice_approved", id="pay"), "Done.")
    ann = await join(stack, "ann")
    run = await ann.wait(await ann.send("Pay"))
    delayed = inputs.answer(ann._conversation, "pay", "approved", None)
    await ann.approve("pay")
    await ann.until(lambda: len(run.suspensions) == 2)

    with pytest.raises(Refused, match="already decided"):
        await ann._publish(delayed)

    await ann.wait(await ann.approve("pay"))
    assert calls(ann)[0]["output"] == "Paid"


@pytest.mark.extended
@pytest.mark.parametrize("reason", ["Enough", "Something rude"])
async def test_on_input_sees_the_reason_for_a_stop(stack, reason):
    stack.model.on("Refund me", REFUND)
    ann = await join(stack, "ann")
    await ann.wait(await ann.send("Refund me"))

    run = await ann.stop(reason)

    assert run.findings == "OK."
    assert (reason in str(stack.model.requests[-1].body)) == (reason == "Enough")


@pytest.mark.extended
async def test_on_end_gets_its_output_though_the_session_is_deleted_at_once(stack, journal):
    stack.model.on("File it", ticket("Flaky"))
    ann = await join(stack, "ann")

    await ann.wait(await ann.send("File it"))
    await ann.delete()

    assert (await on_end_of(journal, session=ann.name))["title"] == "Flaky"


@pytest.mark.extended
async def test_on_end_gets_the_output_of_a_run_with_no_thread(stack, journal, monkeypatch):
    monkeypatch.setattr("stepwire_temporal.gateway.backend._REJOIN_SECONDS", 0)
    stack.model.on("File it", ticket("Flaky"))
    body = {"assistant_id": "agent", "input": {"messages": ["File it"]}}

    async with httpx.AsyncClient(headers={"x-user": "ann"}, timeout=30) as http:
        response = await http.post(f"{stack.gateway.url}/runs/wait", json=body)

    thread = response.headers["location"].split("/")[2]
    assert (await on_end_of(journal, session=thread))["title"] == "Flaky"
    await eventually(lambda: "conversations" not in tables_with(stack, thread))


@pytest.mark.extended
async def test_a_call_that_waited_before_there_was_an_inbox_is_in_it(stack):
    stack.model.on("Pay", ToolCall("pay_twice_approved"))
    ann = await join(stack, "ann")
    run = await ann.wait(await ann.send("Pay"))
    temporal = await stack.temporal_client()
    await temporal.get_workflow_handle(run.id).result()
    with open_ledger(stack) as ledger:
        ledger.execute("DELETE FROM stepwire_conversations WHERE session = ?", [ann.name])
        assert ledger.execute("DELETE FROM stepwire_records WHERE kind = 'approval'").rowcount

    gateway = await stack.add_gateway()
    inbox = ClientConversations(gateway.url, headers={"x-user": "ann"})

    assert [call.run_id for call in await inbox.pending_approvals(prefix=ann.name)] == [run.id]


@pytest.mark.extended
async def test_erasing_a_user_finds_sessions_that_never_had_a_run(stack, sessions, monkeypatch):
    reminded = Resident(stack.session_name(), caller=ANN, task_queue=stack.task_queue)
    await reminded.notify("A reminder", after=timedelta(days=1))
    unlucky, throttled = await join(stack, "ann"), await join(stack, "ann")

    async def fail(*_):
        raise TemporalUnavailable("Temporal is out.")

    def refuse(*_):
        raise LimitExceeded("Too many.", 1)

    with monkeypatch.context() as patch, pytest.raises(TemporalUnavailable):
        patch.setattr(WorkflowStarter, "launch", fail)
        await sessions.invoke(unlucky.name, ANN, await publish_only(unlucky, "Unheard"))
    with monkeypatch.context() as patch, pytest.raises(LimitExceeded):
        patch.setattr(sessions.quotas, "require_room", refuse)
        await sessions.invoke(throttled.name, ANN, await publish_only(throttled, "Unheard"))

    async with Sessions(stack._loaded_app) as job:
        erased = await job.erase(owner="ann")

    assert {reminded.name, unlucky.name, throttled.name} <= {*erased}
    assert not tables_with(stack, CLAIM)
    assert "Unheard" not in relays_files(stack)


@pytest.mark.extended
async def test_erasing_a_waiting_sub_agent_leaves_nothing(stack, sessions, journal):
    stack.model.on("Refund me", ToolCall("clerk", {"task": "Pay"}))
    stack.model.on("Pay", REFUND)
    ann = await join(stack, "ann")
    await ann.wait(await ann.send("Refund me"))

    await sessions.erase(ann.name)

    assert (await on_end_of(journal, session=ann.name))["status"] == "cancelled"
    assert not await sessions.pending_approvals(BO)
    # That table notes how far each session was erased, and has only its name.
    await eventually(lambda: tables_with(stack, ann.name) == {"sessions"})
