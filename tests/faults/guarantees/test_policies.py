"""What a message does when it meets a run, across gateways, and how an approval expires."""

import asyncio
import time

import pytest

from stepwire import Refused
from stepwire_temporal.testing.model import Gate, Hang, ToolCall
from tests.faults.guarantees.support import awaiting_refund, finish, until
from tests.support import eventually, said, states

pytestmark = pytest.mark.stack(gateways=2)
impatient = pytest.mark.stack("tests.apps.faults:impatient")


async def send_at_once(stack, first_reply):
    """Two tabs send through two gateways. Gives one tab, and both runs in the order of the log."""

    def reply(request):
        return first_reply if said(request) == [request.prompt] else "Second reply."

    tab = await stack.client()
    other = await stack.client(tab.name, gateway=stack.gateways[1])
    scripts = {prompt: stack.model.on(prompt, reply) for prompt in "AB"}
    await stack.worker.freeze()
    await asyncio.gather(tab.send("A"), other.send("B"))
    await until(tab, lambda: len(tab.messages) == 2)
    prompts = {message["id"]: message["parts"][0]["text"] for message in tab.messages}
    await stack.worker.thaw()
    await until(tab, lambda: len(tab.runs) == 2)
    return tab, [(run, prompts[run.parent], scripts[prompts[run.parent]]) for run in tab.runs]


@pytest.mark.also_hosted
async def test_queue_answers_both_in_turn(stack, aftermath):
    gate = Gate()
    tab, ((first, early, _), (second, late, script)) = await send_at_once(stack, [gate, "Reply."])
    await gate.reached()
    assert script.requests == []

    gate.open()
    await finish(tab, second.id)

    assert (first.status, second.status) == ("complete", "complete")
    assert said(script.requests[0]) == [early, "Reply.", late]
    assert said(await aftermath(tab)) == [early, "Reply.", late, "Second reply.", "One more"]


@pytest.mark.stack("tests.apps.faults:interrupting")
async def test_interrupt_stops_the_first_and_answers_the_second(stack, aftermath):
    tab, ((first, early, _), (second, late, script)) = await send_at_once(stack, Hang())

    await finish(tab, second.id)

    assert (first.status, second.status) == ("cancelled", "complete")
    assert said(script.requests[0]) == [early, late]
    await aftermath(tab)


@impatient
async def test_reject_tells_the_second_and_no_model_reads_it(stack, aftermath):
    gate = Gate()
    tab, ((first, early, _), (second, _, script)) = await send_at_once(stack, [gate, "Reply."])

    await finish(tab, second.id)
    gate.open()
    await finish(tab, first.id)

    assert (first.status, second.status, script.requests) == ("complete", "error", [])
    assert "Another reply is in progress" in second.error
    assert tab.not_taken == {second.parent: "busy"}
    assert said(await aftermath(tab)) == [early, "Reply.", "One more"]


@impatient
@pytest.mark.also_hosted
async def test_an_approval_expires_with_no_gateway_up(stack, stock, journal, aftermath):
    script = stack.model.on(
        "Refund", [gate := Gate(), ToolCall("refund", {"order": "1"}, id="c")], "Too late."
    )
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Refund")
    await asyncio.gather(*(gateway.kill() for gateway in stack.gateways))

    gate.open()
    await until(client, lambda: client.runs and client.runs[0].end)

    assert ((await finish(client, run_id)).status, states(client)) == (
        "complete",
        ["output-denied"],
    )
    assert "expired" in script.requests[1].tool_results[0]
    await stack.gateway.start()
    with pytest.raises(Refused, match="already decided"):
        await client.approve("c")
    assert journal.entries("refund") == []
    await aftermath(client, watcher)


@pytest.mark.extended
@impatient
async def test_a_late_approval_is_refused_before_anyone_has_recorded_the_expiry(
    stack, journal, aftermath
):
    client = await stack.client()
    run, call_id, _ = await awaiting_refund(stack, client)
    await stack.worker.kill()
    expires_at = client._conversation.state.runs[run.id].suspension.expires_at
    await eventually(lambda: time.time() * 1000 > expires_at + 1)

    with pytest.raises(Refused, match="already decided"):
        await client.approve(call_id)

    await stack.worker.start()
    await until(client, lambda: run.end)
    assert journal.entries("refund") == []
    await aftermath(client)
