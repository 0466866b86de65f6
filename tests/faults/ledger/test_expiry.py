"""A conversation outlives its channel's history, and a ledger's outage."""

import asyncio

import pytest

from stepwire import Refused
from stepwire.fold.inputs import user_parts
from stepwire_temporal.testing.model import ToolCall
from tests.integration.ledger.support import closing_ledger, expire, fold, until_saved
from tests.support import calls, said, states, texts

APP = "tests.apps.agents:agent"


@pytest.mark.stack(APP)
async def test_pending_approvals_outlive_a_wiped_relay_and_every_process(stack, journal):
    stack.model.on("Hello", "Hi.")
    refund = stack.model.on(
        "Refund",
        lambda request: "Done." if request.tool_results else ToolCall("refund", {"order": "1"}),
    )
    follow_up = stack.model.on("Never mind", "Fine.")
    before = [await stack.client() for _ in range(3)]
    for client in before:
        await client.wait(await client.send("Hello"))
        await client.wait(await client.send("Refund"))
        await until_saved(stack, client)

    processes = [stack.relay, stack.worker, stack.gateway]
    await asyncio.gather(*(process.kill() for process in processes))
    for path in stack.directory.glob("relay.db*"):
        path.unlink()
    await asyncio.gather(*(process.start() for process in processes))
    approving, cancelling, typing = after = [await stack.client(old.name) for old in before]
    assert [states(client) for client in after] == [["approval-requested"]] * 3

    call_id = calls(approving)[0]["toolCallId"]
    outcomes = await asyncio.gather(
        approving.approve(call_id), before[0].approve(call_id), return_exceptions=True
    )
    assert sorted(isinstance(outcome, Refused) for outcome in outcomes) == [False, True]
    assert (await approving.wait(approving.runs[-1].id)).status == "complete"
    assert said(refund.requests[-1]) == ["Hello", "Hi.", "Refund", None, "refunded 1"]

    await cancelling.cancel()
    assert (await cancelling.wait(cancelling.runs[-1].id)).status == "cancelled"

    await typing.wait(await typing.send("Never mind"))
    assert [run.status for run in typing.runs] == ["complete", "cancelled", "complete"]
    assert said(follow_up.requests[0])[:3] == ["Hello", "Hi.", "Refund"]
    with pytest.raises(Refused, match="already decided"):
        await typing.approve(calls(typing)[0]["toolCallId"])

    assert len(journal.entries("refund")) == 1
    for old, client in zip(before, after, strict=True):
        await stack.assert_agreement(old)
        await until_saved(stack, client)
        await expire(stack, client.name)
        late = await stack.client(client.name)
        assert (late.messages, late.incomplete) == (old.messages, False)


@pytest.mark.extended
async def test_a_lost_turn_is_reported(start_stack, tmp_path):
    stack = await start_stack(APP)
    client = await stack.client()
    await client.wait(await client.send("Saved"))
    await until_saved(stack, client)
    # A turn that goes to a ledger nobody else has, and then expires.
    await stack.worker.kill()
    apart = {"STEPWIRE_LEDGER": f"sqlite:///{tmp_path}/stray.db", "STEPWIRE_LEDGER_NAME": "stray"}
    stray = await stack.add_worker(env=apart)
    script = stack.model.on("Lost", "Gone.")
    await client.wait(await client.send("Lost"))
    assert said(script.requests[0]) == ["Saved", "OK.", "Lost"]
    await stack.assert_agreement(client)
    lost = client.messages[-1]["id"]
    await stray.kill()
    await expire(stack, client.name)
    await client.until(lambda: texts(client) == ["Saved", "OK."])
    assert client.incomplete
    await stack.worker.start()

    # As sent by a stock client, which still shows the lost turn.
    events = user_parts("Next", parent=lost)
    await client.wait(await client._ask(events))

    assert (await stack.client(client.name)).incomplete
    assert (await client.export())["incomplete"]


@pytest.mark.extended
async def test_turns_go_on_through_an_outage_and_are_saved_after_it(start_stack, postgres):
    url = postgres.new_url()
    stack = await start_stack(APP, env={"STEPWIRE_LEDGER": url})
    client = await stack.client()
    await client.wait(await client.send("One"))

    await asyncio.to_thread(postgres.stop)
    try:
        await asyncio.gather(stack.worker.restart(), stack.gateway.restart())
        script = stack.model.on("Two", "Second.")
        joiner = await stack.client(client.name)
        run = await joiner.wait(await joiner.send("Two"))
        await (await stack.temporal_client()).get_workflow_handle(run.id).result()
        assert said(script.requests[0]) == ["One", "OK.", "Two"]
        assert f"Could not save session {client.name} yet" in stack.worker.log
    finally:
        await asyncio.to_thread(postgres.start)

    async with closing_ledger(url) as ledger, asyncio.timeout(60):
        while fold((await ledger.turns.page(client.name)).messages).messages != joiner.messages:
            await asyncio.sleep(0.05)
    await expire(stack, client.name)
    await joiner.wait(await joiner.send("Three"))
    assert texts(joiner) == ["One", "OK.", "Two", "Second.", "Three", "OK."]
    await stack.assert_agreement(joiner)
    assert not any(postgres.PASSWORD in log for log in stack.logs().values())
