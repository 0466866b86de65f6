"""What only hosted Ably asks of us, tried on the relay's imitation of it."""

import asyncio
from uuid import uuid4

import pytest

from stepwire import ConfigurationError, Refused
from stepwire_temporal.testing.model import Gate, Hang, Reasoning, Text, ToolCall
from tests.faults.guarantees.support import (
    awaiting_refund,
    finish,
    polled,
    refusal_counts,
    shows,
    worker_behind_proxy,
)
from tests.integration.ledger.support import closing_ledger, fold, until_saved
from tests.support import attempts, states, texts

pytestmark = [pytest.mark.stack(hosted=True), pytest.mark.needs_relay]

NAMESPACES = "STEPWIRE_IMITATED_NAMESPACES"
WORDS = [f"{number} " for number in range(200)]


@pytest.mark.extended
async def test_ten_runs_on_one_worker_stay_within_the_limits(stack):
    stack.model.on("Go", Text(WORDS, pace=0.01))
    stack.model.on(
        "Look",
        lambda ask: Text(WORDS, 0.01) if ask.tool_results else ToolCall("lookup", {"key": "k"}),
    )
    clients = [await stack.client() for _ in range(10)]

    async def turn(client, prompt):
        return await finish(client, await client.send(prompt))

    await turn(await stack.client(), "Hi")  # only an attach tells the imitation from a relay
    runs = await asyncio.gather(*map(turn, clients, ["Go", "Look"] * 5))

    assert [texts(client)[1] for client in clients] == ["".join(WORDS)] * 10
    assert all(step == ["complete"] for run in runs for step in attempts(run))
    assert not await refusal_counts(stack)
    await asyncio.gather(*map(stack.assert_agreement, clients))


async def test_appends_that_land_after_a_stop_reach_no_viewer(stack):
    gate = Gate()
    script = stack.model.on("Go", ["In time. ", gate, "Too late.", Hang()])
    await stack.worker.kill()
    _, to_relay = await worker_behind_proxy(stack, "relay")
    client = await stack.client()
    run_id = await client.send("Go")
    await shows(client, "In time. ")
    await to_relay.hold()
    gate.open()

    await client.cancel()
    await finish(client, run_id)
    await to_relay.release()
    await script.requests[0].wait_for_disconnect()

    async def is_merged_into_history():
        history = (await client._feed.sync()).history(client.name)
        return "Too" in str([message.data async for message in history])

    await polled(is_merged_into_history)
    await stack.assert_agreement(client)
    assert texts(client) == ["Go", "In time. "]


@pytest.mark.extended
async def test_a_stop_that_crosses_the_workers_messages_counts_everywhere(stack):
    # A new part every 30 ms, so that the worker sees its own ahead of the Stop.
    stack.model.on("Go", [kind([word], pace=0.03) for word in WORDS for kind in (Reasoning, Text)])
    client = await stack.client()
    run_id = await client.send("Go")
    await client.until(lambda: "1 " in texts(client)[-1])

    await client.cancel()

    assert (await finish(client, run_id)).status == "cancelled"
    await stack.assert_agreement(client)
    await until_saved(stack, client)
    async with closing_ledger(stack.settings.ledger) as ledger:
        saved = fold((await ledger.turns.page(client.name)).messages)
    assert saved.runs[0].cancel_requested
    assert saved.messages == client.messages


@pytest.mark.extended
@pytest.mark.parametrize("first", ["approve", "deny"])
async def test_of_answers_that_cross_the_tool_obeys_the_one_that_is_shown(stack, journal, first):
    one = await stack.client()
    run, call_id, _ = await awaiting_refund(stack, one)
    two = await stack.client(one.name)
    answers = {"approve": one.approve(call_id), "deny": two.deny(call_id)}
    order = sorted(answers, key=lambda name: name != first)

    outcomes = await asyncio.gather(*(answers[name] for name in order), return_exceptions=True)

    (loser,) = (
        name for name, outcome in zip(order, outcomes, strict=True) if isinstance(outcome, Refused)
    )
    for tab in (one, two):
        await finish(tab, run.id)
        assert states(tab) == ["output-available" if loser == "deny" else "output-denied"]
    assert len(journal.entries("refund")) == (loser == "deny")
    await stack.assert_agreement(one)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["{}", "test:{}-elsewhere"])
async def test_a_bare_name_and_history_from_another_region(stack, name):
    client = await stack.client(name.format(uuid4()))

    await finish(client, await client.send("Hi"))

    assert texts(client) == ["Hi", "OK."]
    await stack.assert_agreement(client)


async def test_a_namespace_without_mutable_messages_names_the_rule(stack):
    client = await stack.client("plain:chat")

    with pytest.raises(ConfigurationError, match=r"93002.*mutableMessages"):
        await client.send("Hi")


@pytest.mark.extended
@pytest.mark.stack(
    "tests.integration.investigations.app:agent", hosted=True, env={NAMESPACES: "stepwire"}
)
async def test_one_rule_covers_a_session_and_its_sub_agents(stack):
    stack.model.on("Go", ToolCall("ask", {"task": "Dig"}), lambda ask: ask.tool_results[0])
    stack.model.on("Dig", "Gold.")
    client = await stack.client(str(uuid4()))

    run = await finish(client, await client.send("Go"))

    assert (run.status, texts(client)[-1]) == ("complete", "Gold.")
    with pytest.raises(ConfigurationError):  # which shows that there is no other rule
        await (await stack.client("test:1")).send("Hi")
