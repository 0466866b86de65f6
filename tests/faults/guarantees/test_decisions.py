"""Each input and each tool call is decided once, and the prompt is always valid."""

import asyncio

import pytest

from stepwire import Refused
from stepwire_temporal.testing.model import Raw, Reasoning, ToolCall, Usage
from tests.faults.guarantees.support import (
    answer_to,
    awaiting_refund,
    finish,
    until,
    user_message,
    workflow_closed,
)
from tests.stock.driver import StockError
from tests.support import calls, said, states, texts

pytestmark = pytest.mark.stack(gateways=2)


async def two_tabs(stack):
    first = await stack.client()
    return first, await stack.client(first.name, gateway=stack.gateways[1])


async def test_a_repeated_post_starts_one_run(stack, intruder, aftermath):
    script = stack.model.on("Hi", "Once.")
    client = await stack.client()
    browser, message = await intruder(client.name), user_message("Hi")
    await browser.publish(message)

    run_ids = await asyncio.gather(*(browser.gateway.invoke(message.event_id) for _ in range(8)))
    await finish(client, run_ids[0])

    assert {*run_ids} == {await browser.gateway.invoke(message.event_id)}
    assert (len(client.runs), len(script.requests)) == (1, 1)
    await aftermath(client)


@pytest.mark.extended_except("approve")
@pytest.mark.also_hosted
@pytest.mark.parametrize("rival", ["approve", "deny"])
async def test_two_tabs_that_answer_at_once_give_one_decision(stack, journal, aftermath, rival):
    client, other = await two_tabs(stack)
    run, call_id, script = await awaiting_refund(stack, client)
    await finish(other, run.id)

    ours, theirs = await asyncio.gather(
        client.approve(call_id), getattr(other, rival)(call_id), return_exceptions=True
    )
    await until(client, lambda: run.status == "complete")

    winner, loser = (ours, theirs) if ours == run.id else (theirs, ours)
    assert (winner, type(loser)) == (run.id, Refused)
    assert "already decided" in str(loser)
    with pytest.raises(Refused, match="already decided"):
        await other.approve(call_id)
    assert len(journal.entries("refund")) == (ours == run.id or rival == "approve")
    assert len(run.openings) == len(script.requests) == 2
    await aftermath(client)


@pytest.mark.extended
async def test_two_stock_tabs_approve_and_the_post_comes_again(stack, stock, journal, aftermath):
    client = await stack.client()
    tabs = [await stock(stack, client.name, gateway=gateway) for gateway in stack.gateways]
    run, call_id, script = await awaiting_refund(stack, client)
    await asyncio.gather(*(tab.wait(run.id) for tab in tabs))

    results = await asyncio.gather(*(tab.approve(call_id) for tab in tabs), return_exceptions=True)
    await until(client, lambda: run.status == "complete")

    (loser,) = (result for result in results if isinstance(result, StockError))
    assert "already decided" in str(loser)
    assert await tabs[results.index(run.id)].post() == run.id
    await aftermath(client, *tabs)
    assert (len(journal.entries("refund")), len(script.requests)) == (1, 2)


@pytest.mark.extended
@pytest.mark.also_hosted
async def test_gated_and_free_calls_share_one_follow_up(stack, stock, journal, aftermath):
    script = stack.model.on(
        "All three",
        [
            ToolCall("refund", {"order": "X"}, id="x"),
            ToolCall("refund", {"order": "Y"}, id="y"),
            ToolCall("lookup", {"key": "Z"}, id="z"),
        ],
        "Done.",
    )
    client, other = await two_tabs(stack)
    watcher = await stock(stack, client.name)
    run = await finish(client, await client.send("All three"))
    await finish(other, run.id)

    await other.deny("y", "Not Y.")
    await until(client, lambda: states(client)[1] == "output-denied")
    assert (run.status, journal.entries("refund")) == ("suspended", [])
    await finish(client, await client.approve("x"))

    assert [entry["order"] for entry in journal.entries("refund")] == ["X"]
    assert (len(journal.entries("lookup")), len(script.requests)) == (1, 2)
    x, y, z = script.requests[1].tool_results
    assert (x, z) == ("refunded X", "value of Z")
    assert "Not Y." in y
    await aftermath(client, watcher)


@pytest.mark.extended
@pytest.mark.needs_relay
async def test_a_denial_after_every_process_has_restarted(stack, stock, journal, aftermath):
    client = await stack.client()
    watcher = await stock(stack, client.name)
    run, call_id, script = await awaiting_refund(stack, client)
    await workflow_closed(stack, run.id)
    processes = [stack.temporal, stack.relay, stack.worker, *stack.gateways]
    await asyncio.gather(*(process.kill() for process in processes))
    for process in processes:
        await process.start()

    await finish(client, await client.deny(call_id, "Too dear."))

    assert (run.status, journal.entries("refund")) == ("complete", [])
    assert "Too dear." in script.requests[1].tool_results[0]
    await aftermath(client, watcher)


@pytest.mark.also_hosted
async def test_a_new_message_closes_a_pending_approval(stack, stock, journal, aftermath):
    instead = stack.model.on("Never mind", "Fine.")
    client, other = await two_tabs(stack)
    watcher = await stock(stack, client.name)
    run, call_id, _ = await awaiting_refund(stack, client)

    newer = await finish(client, await client.send("Never mind"))
    with pytest.raises(Refused, match="already decided"):
        await other.approve(call_id)

    assert (run.status, newer.status) == ("cancelled", "complete")
    assert "Not run" in said(instead.requests[0])[2]
    assert journal.entries("refund") == []
    await aftermath(client, watcher)


@pytest.mark.extended
async def test_an_approval_that_was_never_posted_counts_before_the_next_message(
    stack, intruder, journal, aftermath
):
    client = await stack.client()
    run, call_id, _ = await awaiting_refund(stack, client)

    await (await intruder(client.name)).publish(answer_to(run, call_id, "approved"))
    await finish(client, await client.send("Hello?"))

    assert (run.status, len(journal.entries("refund"))) == ("complete", 1)
    assert texts(client) == ["Refund", "Settled.", "Hello?", "OK."]
    await aftermath(client)


async def test_bad_calls_go_back_to_the_model_and_good_ones_run(stack, stock, journal, aftermath):
    script = stack.model.on(
        "Try",
        [
            ToolCall("lookup", "{not json", id="same"),
            ToolCall("lookup", {"key": ["wrong type"]}, id="same"),
            ToolCall("no_such_tool"),
            ToolCall("refund", {"wrong": "name"}),
            ToolCall("lookup", {"key": "k"}),
        ],
        "Sorry.",
    )
    client = await stack.client()
    watcher = await stock(stack, client.name)

    run = await finish(client, await client.send("Try"))

    assert (run.status, states(client)) == ("complete", ["output-error"] * 4 + ["output-available"])
    assert len({call["toolCallId"] for call in calls(client)}) == 5
    assert [result[:6] for result in script.requests[1].tool_results] == ["Error:"] * 4 + ["value "]
    assert len(journal.entries("lookup")) == 1
    await aftermath(client, watcher)


@pytest.mark.extended
async def test_usage_is_counted_once_among_odd_chunks(stack, aftermath):
    stack.model.on("Hi", [Raw({"choices": []}), "Hello.", Usage(7, 2), Raw({"choices": []})])
    client = await stack.client()

    run = await finish(client, await client.send("Hi"))

    ((attempt,),) = run.steps.values()
    assert (run.status, attempt.end.usage["outputTokens"]) == ("complete", 2)
    await aftermath(client)


@pytest.mark.extended
@pytest.mark.stack("tests.apps.faults:thinker", gateways=1)
async def test_signed_thinking_returns_after_an_approval_and_a_restart(stack, aftermath):
    thoughts = [Reasoning("First.", signature="sig-1"), Reasoning("Second.", signature="sig-2")]
    script = stack.model.on(
        "Refund", [*thoughts, Reasoning("Unsigned"), ToolCall("refund", {"order": "1"})], "Settled."
    )
    client = await stack.client()
    run = await finish(client, await client.send("Refund"))
    await workflow_closed(stack, run.id)

    await stack.worker.restart()
    await finish(client, await client.approve(calls(client)[0]["toolCallId"]))

    blocks = script.requests[1].messages[1]["content"]
    assert [(block.get("thinking"), block.get("signature")) for block in blocks] == [
        ("First.", "sig-1"),
        ("Second.", "sig-2"),
        (None, None),
    ]
    await aftermath(client)
