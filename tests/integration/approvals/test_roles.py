"""A call that only a manager decides, and all that its customer may do meanwhile."""

import asyncio
from dataclasses import replace

import httpx
import pytest

from stepwire import Caller, ConfigurationError, GatewayError, InvalidInput, Refused
from stepwire.fold.prompt import DECIDED_NOTE
from stepwire.wire.identity import caller_id, has_role, may
from stepwire_temporal import WaitFor, tool
from stepwire_temporal.testing.model import Gate, Hang, HttpError, ToolCall
from tests.integration.approvals.support import (
    ANN,
    APP,
    BO,
    DI,
    REFUND,
    as_user,
    ask,
    call_id,
    inbox,
    join,
    refunds,
    results,
)
from tests.support import calls, states, texts

DECIDED = DECIDED_NOTE + '\n{"tool":"refund","input":{"amount":5000},"result":"Refunded 5000"}'

pytestmark = pytest.mark.stack(f"{APP}:agent")


async def test_a_function_of_the_arguments_decides_which_calls_wait(stack, journal):
    client, _, _ = await ask(
        stack,
        ToolCall("refund", {"amount": 100}),
        ToolCall("refund", {"amount": "101"}),
        ToolCall("unsubscribe"),
        ToolCall("unsubscribe", {"kind": "news"}),
        ToolCall("unsubscribe", {"kind": "forgotten"}),
    )

    ran, waits = "output-available", "approval-requested"
    assert states(client) == [ran, waits, waits, ran, "output-error"]
    assert [call["approval"].get("approver") for call in calls(client)[1:3]] == ["manager", None]
    assert refunds(journal) == [(100, None, "ann")]
    assert [each["kind"] for each in journal.entries("unsubscribe")] == ["news"]


async def test_only_a_manager_decides_whatever_the_client(stack, stock, journal):
    client, run, script = await ask(stack, REFUND)
    call = call_id(client)
    hers = await stock(stack, client.name, headers=as_user(ANN))
    await hers.wait(run.id, "suspended")

    for attempt in (client.approve(call), client.deny(call), client.answer(call, "Refunded")):
        with pytest.raises(Refused, match="role 'manager'"):
            await attempt
    with pytest.raises(Exception, match="role 'manager'"):
        await hers.approve(call)
    his = await stock(stack, client.name, headers=as_user(BO))
    await his.wait(run.id, "suspended")
    await his.approve(call)

    await client.until(lambda: run.end)
    assert (refunds(journal), texts(client)[-1]) == ([(5000, "bo", "ann")], "Done.")
    assert script.requests[1].tool_results == ["Refunded 5000"]


async def test_the_call_outlasts_later_messages_and_is_reported_after_them(stack, journal):
    stack.model.strict = True
    client, run, _ = await ask(stack, REFUND, ToolCall("locate"))
    waiting = stack.model.on("How long?", "Soon.")
    await client.wait(await client.send("How long?"))
    assert (run.status, states(client)) == ("suspended", ["approval-requested", "output-error"])
    assert results(waiting.requests[0])[0].startswith("Waiting")

    managers = [await join(stack, client, user) for user in (BO, DI)]
    deciding = (each.approve(call_id(client)) for each in managers)
    outcomes = await asyncio.gather(*deciding, return_exceptions=True)
    await client.until(lambda: run.end)

    assert sorted(isinstance(each, Refused) for each in outcomes) == [False, True]
    assert (len(refunds(journal)), run.status) == (1, "complete")
    assert texts(client)[2:] == ["How long?", "Soon.", "OK."]
    *_, reply, note = stack.model.requests[-1].messages
    assert (reply["content"], "Refunded 5000" in note["content"]) == ("Soon.", True)

    await client.wait(await client.send("Thanks"))
    said = [message.get("content") for message in stack.model.requests[-1].messages]
    assert said[-4:] == ["Soon.", note["content"], "OK.", "Thanks"]
    assert stack.model.refusals == []
    await stack.assert_agreement(client)


@pytest.mark.extended
@pytest.mark.parametrize(
    "app", ["interrupting", pytest.param("rejecting", marks=pytest.mark.extended)]
)
async def test_a_decision_during_another_run_waits_for_it(start_stack, journal, app):
    stack = await start_stack(f"{APP}:{app}", in_process=True)
    client, run, _ = await ask(stack, REFUND)
    stack.model.on("Story", ["Once", Hang()])
    story = await client.send("Story")
    await client.until(lambda: texts(client)[-1] == "Once")

    await (await join(stack, client)).approve(call_id(client))
    await client.until(lambda: run.status == "active")
    assert refunds(journal) == []
    await client.cancel()  # means the story
    await client.until(lambda: run.end)

    assert [(await client.wait(story)).status, run.status] == ["cancelled", "complete"]
    assert (len(refunds(journal)), texts(client)[-2:]) == (1, ["Once", "OK."])


@pytest.mark.extended
async def test_a_late_reply_that_fails_is_tried_again_after_the_later_turns(stack, journal):
    client, run, _ = await ask(stack, REFUND)
    await client.wait(await client.send("How long?"))
    stack.model.on(DECIDED, HttpError(401), "It is refunded.")
    await (await join(stack, client)).approve(call_id(client))
    await client.until(lambda: run.status == "error")

    await client.wait(await client.retry())

    assert [text for text in texts(client)[1:] if text] == ["How long?", "OK.", "It is refunded."]
    assert len(refunds(journal)) == 1


@pytest.mark.extended
async def test_a_decision_leaves_a_later_runs_question_open(stack, journal):
    client, run, _ = await ask(stack, REFUND)
    stack.model.on("No mail", [gate := Gate(), ToolCall("unsubscribe")], "No more mail.")
    later = await client.send("No mail")
    await gate.reached()

    await (await join(stack, client)).deny(call_id(client), "Too much")
    await client.until(lambda: run.status == "active")
    gate.open()
    await client.until(lambda: run.end)
    assert "Too much" in stack.model.requests[-1].messages[-1]["content"]
    await client.wait(await client.approve(call_id(client, "unsubscribe")))

    assert (await client.wait(later)).status == "complete"
    assert (refunds(journal), len(journal.entries("unsubscribe"))) == ([], 1)


@pytest.mark.extended_except("edit")
@pytest.mark.parametrize("how", ["cancel", "edit", "regenerate", "delete"])
async def test_a_call_that_is_taken_back_cannot_be_approved(stack, journal, how):
    client, run, _ = await ask(stack, REFUND)
    call, question = call_id(client), client.messages[0]["id"]
    manager = await join(stack, client)
    await client.wait(await client.send("How long?"))
    await client.cancel()
    assert not run.cancel_requested

    if how == "cancel":
        await client.cancel(run.id)
    elif how == "delete":
        await client.delete()
    else:
        again = client.edit(question, "Hi") if how == "edit" else client.regenerate(run.id)
        await client.wait(await again)

    assert call not in [each.tool_call_id for each in await inbox(stack, BO).pending_approvals()]
    with pytest.raises(Refused):
        await manager.approve(call)
    assert refunds(journal) == []


async def test_a_decision_cannot_fall_on_another_branchs_call_with_the_same_id(stack, journal):
    client, _, _ = await ask(stack, ToolCall("refund", {"amount": 150}, id="call_0"))
    manager, seen = await join(stack, client), call_id(client)
    stack.model.on("Make it 5000", replace(REFUND, id="call_0"), "Done.")

    edit = await client.edit(client.messages[0]["id"], "Make it 5000")
    await client.wait(edit)
    await manager.wait(edit)

    with pytest.raises(Refused, match="already decided"):
        await manager.approve(seen)
    assert (states(manager), refunds(journal)) == (["approval-requested"], [])


@pytest.mark.extended
@pytest.mark.stack(f"{APP}:expiring")
async def test_an_expiry_after_a_later_message_is_reported(stack):
    client, run, _ = await ask(stack, REFUND)
    await client.wait(await client.send("How long?"))

    await client.until(lambda: run.end)

    assert (run.status, states(client)) == ("complete", ["output-denied"])
    assert "expired" in results(stack.model.requests[-1])[0]


@pytest.mark.extended
async def test_the_thread_routes_keep_to_the_role(stack, journal):
    client, _, _ = await ask(stack, REFUND)
    url = f"{stack.gateway.url}/threads/{client.name}"

    async with httpx.AsyncClient(timeout=30) as http:

        def run_as(user, **body):
            body |= {"assistant_id": "agent", "multitask_strategy": "interrupt"}
            return http.post(f"{url}/runs/wait", json=body, headers=as_user(user))

        await run_as(ANN, input={"messages": [{"role": "user", "content": "How long?"}]})
        thread = (await http.get(url, headers=as_user(ANN))).json()
        refused = await run_as(ANN, command={"resume": True})
        values = (await run_as(BO, command={"resume": True})).json()

    [[interrupt]] = thread["interrupts"].values()
    assert (thread["status"], interrupt["value"]["approver"]) == ("interrupted", "manager")
    assert (refused.status_code, refunds(journal)) == (403, [(5000, "bo", "ann")])
    assert [each["content"] for each in values["messages"][2:]] == [
        "Refunded 5000",
        "How long?",
        "OK.",
        "OK.",
    ]


async def test_deleting_takes_a_right_of_its_own(start_stack):
    def authorize(request, session):
        return Caller("ann", request.headers["x-rights"].split())

    stack = await start_stack(f"{APP}:agent", authorize=authorize, in_process=True)

    for rights in ("read delete", "read send approve cancel"):
        await (await stack.client(headers={"x-rights": rights})).delete()
    with pytest.raises(GatewayError, match="right to delete"):
        await (await stack.client(headers={"x-rights": "read send cancel"})).delete()


def test_a_role_grants_no_right_and_no_other_role():
    client_id = Caller("a~s+b", ["read", "approve"], roles=["cs~+x", "é"]).client_id

    assert caller_id(client_id) == "a~s+b"
    assert [may(client_id, right) for right in ("approve", "send", "cancel")] == [
        True,
        False,
        False,
    ]
    assert [role for role in ("cs~+x", "é", "x", "b") if has_role(client_id, role)] == [
        "cs~+x",
        "é",
    ]
    with pytest.raises(InvalidInput, match="1,000 characters"):
        Caller("ann", roles=[f"group-{number}" for number in range(200)])


def pay(amount: int) -> str:
    return "Paid"


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: tool(pay, approval=lambda amount: True), "the context comes first"),
        (lambda: tool(pay, approval=lambda context, total: True), "'total'"),
        (lambda: tool(pay, approver=""), "approver"),
        (lambda: tool(pay, approver="manager", browser=True), "cannot take an approval"),
        (lambda: WaitFor("client", approver="manager"), "an approver goes with"),
    ],
)
def test_a_bad_definition_names_its_fault(make, problem):
    with pytest.raises(ConfigurationError, match=problem):
        make()
