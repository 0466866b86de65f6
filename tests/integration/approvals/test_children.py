"""Sub-agents and background tools that wait, and budgets that count descendants."""

import pytest
from temporalio.client import WorkflowExecutionStatus

from stepwire import Refused
from stepwire.wire.identity import child_run_id
from stepwire_temporal.loop.children import supervisor_id
from stepwire_temporal.testing.model import ToolCall, Usage
from tests.integration.approvals.support import (
    ANN,
    APP,
    BO,
    REFUND,
    as_user,
    ask,
    call_id,
    inbox,
    join,
    refunds,
    results,
)
from tests.integration.investigations.support import cards, on_stop, report
from tests.support import calls, eventually, states, texts

pytestmark = pytest.mark.stack(f"{APP}:agent")


def task(agent, text):
    return ToolCall(agent, {"task": text})


async def is_at_rest(stack, session):
    """Whether a child's workflow has ended, and its supervisor holds no activity."""
    temporal = await stack.temporal_client()
    child = await temporal.get_workflow_handle(child_run_id(session)).describe()
    supervisor = await temporal.get_workflow_handle(supervisor_id(session)).describe()
    is_over = child.status == WorkflowExecutionStatus.COMPLETED
    return is_over and not supervisor.raw_description.pending_activities


async def test_a_grandchilds_call_waits_in_the_conversation(stack, journal):
    stack.model.on("Delegate", task("clerk", "Pay"), "The clerk paid.")
    clerk = stack.model.on("Pay", REFUND, "Paid.")
    client, run, _ = await ask(stack, task("office", "Delegate"))
    assert (run.status, states(client)) == ("suspended", ["input-available", "approval-requested"])
    await eventually(lambda: is_at_rest(stack, cards(client)[0]["session"]))
    with pytest.raises(Refused, match="role 'manager'"):
        await client.approve(call_id(client))
    with pytest.raises(Refused, match="not waiting for a result"):
        await client.answer(call_id(client, "office"), "All paid.")
    waiting = stack.model.on("How long?", "Soon.")
    await client.wait(await client.send("How long?"))
    assert [text.partition(":")[0] for text in results(waiting.requests[0])] == ["Waiting"]

    listed = await inbox(stack, BO).pending_approvals(prefix=client.name)
    await (await join(stack, client)).approve(listed.approvals[0].tool_call_id)
    await client.until(lambda: run.end)

    assert (run.status, refunds(journal)) == ("complete", [(5000, "bo", "ann")])
    assert clerk.requests[1].tool_results == ["Refunded 5000"]
    assert [call["output"] for call in calls(client)] == ["The clerk paid.", "Refunded 5000"]
    assert results(stack.model.requests[-1]) == ["The clerk paid."]
    await stack.assert_agreement(client)


@pytest.mark.extended
async def test_children_take_answers_questions_and_denials(stack):
    asking = stack.model.on("Ask", [ToolCall("locate"), ToolCall("choose")], "Asked.")
    denied = stack.model.on("Quiet", ToolCall("unsubscribe"), "Not allowed.")
    client, _, script = await ask(stack, task("clerk", "Ask"), task("clerk", "Quiet"))

    await client.answer(call_id(client, "locate"), "x" * 100_000)
    await client.deny(call_id(client, "unsubscribe"), "Keep them")
    await client.wait(await client.approve(call_id(client, "choose")))
    assert [call["question"] for call in calls(client) if "question" in call] == ["Colour?"]
    await client.wait(await client.answer(call_id(client, "choose"), "red"))

    assert asking.requests[1].tool_results == ["x" * 100_000, "red"]
    assert "Keep them" in denied.requests[1].tool_results[0]
    assert script.requests[1].tool_results == ["Asked.", "Not allowed."]


@pytest.mark.extended
async def test_background_work_asks_once_the_model_has_had_its_say(stack, journal):
    stack.model.on("Pay", REFUND, "Paid.")
    stack.model.on(report("aide-1", "Paid."), "It is paid.")
    client, run, script = await ask(stack, task("aide", "Pay"))
    assert (run.status, len(script.requests)) == ("suspended", 2)

    await (await join(stack, client)).approve(call_id(client))
    await client.until(lambda: run.end)

    assert (len(script.requests), texts(client)[-1]) == (2, "It is paid.")
    assert refunds(journal) == [(5000, "bo", "ann")]


@pytest.mark.extended
@pytest.mark.parametrize("name", ["later", "slowly"])
async def test_a_background_tool_knows_who_approved_it(stack, journal, name):
    client, run, _ = await ask(stack, ToolCall(name, {"amount": 500}))

    await (await join(stack, client)).approve(calls(client)[-1]["toolCallId"])
    await client.until(lambda: run.end)

    assert (run.status, refunds(journal)) == ("complete", [(500, "bo", "ann")])


@pytest.mark.extended
async def test_a_function_decides_which_delegations_wait(stack):
    buying = stack.model.on("Buy", "Bought.")
    client, _, _ = await ask(stack, *(task("wary", text) for text in ("Buy", "Look", "Other")))
    assert states(client) == ["approval-requested", "output-available", "output-error"]
    assert buying.requests == []

    await client.wait(await client.approve(call_id(client, "wary")))

    assert calls(client)[0]["output"] == "Bought."


@pytest.mark.extended
@pytest.mark.parametrize("use_chat", [False, True])
async def test_the_stock_clients_answer_a_childs_call(stack, stock, use_chat):
    script = stack.model.on("Where", ToolCall("locate"), "Found.")
    client, run, _ = await ask(stack, task("clerk", "Where"))
    other = await stock(stack, client.name, use_chat=use_chat, headers=as_user(ANN))
    await other.until(lambda: len(calls(other)) == 2)

    call = call_id(client, "locate")
    await (
        other.add_tool_output("locate", call, "Oslo") if use_chat else other.answer(call, "Oslo")
    )

    await client.until(lambda: run.end)
    assert (run.status, script.requests[1].tool_results) == ("complete", ["Oslo"])


@pytest.mark.extended
@pytest.mark.parametrize("how", ["message", "stop"])
async def test_a_waiting_child_ends_with_its_parent(stack, journal, how):
    stack.model.on("Quiet", ToolCall("unsubscribe"), "Not allowed.")
    client, run, _ = await ask(stack, task("clerk", "Quiet"))
    child = await stack.client(cards(client)[0]["session"], headers={"x-user": "acme/ann"})

    await (client.send("Never mind") if how == "message" else client.stop("Enough."))

    await child.until(lambda: child.runs[0].end)
    await client.until(lambda: run.end)
    assert journal.entries("unsubscribe") == []


@pytest.mark.extended
@pytest.mark.parametrize(
    ("agent", "part", "made"), [("thrifty", "steps", 3), ("terse", "tokens", 4)]
)
async def test_a_budget_counts_every_descendant(stack, agent, part, made):
    """The child makes one call, and its two children share the rest."""
    office = stack.model.on("Split", [task("clerk", "Dig"), task("clerk", "Dig"), Usage(5, 5)])
    digging = stack.model.on("Dig", [ToolCall("lookup", {"key": "a"}), Usage(20, 10)])
    on_stop(stack, f"Its budget of {part} is spent.", "Found little.")

    _, _, script = await ask(stack, task(agent, "Split"))

    assert (len(office.requests), 2 <= len(digging.requests) <= made) == (1, True)
    assert f"Its budget of {part} is spent." in script.requests[1].tool_results[0]
