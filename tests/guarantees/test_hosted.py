"""What only hosted Ably asks of us, tried on the relay's imitation of it."""

import asyncio

import pytest

from stepwire import ConfigurationError
from stepwire_temporal.testing.model import Gate, Hang, Text, ToolCall
from tests.guarantees.support import finish, polled, refusal_counts, shows, worker_behind_proxy
from tests.support import attempts, texts

pytestmark = [pytest.mark.stack(hosted=True), pytest.mark.needs_relay]

WORDS = [f"{number} " for number in range(200)]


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


async def test_a_namespace_without_mutable_messages_names_the_rule(stack):
    client = await stack.client("plain:chat")

    with pytest.raises(ConfigurationError, match=r"93002.*mutableMessages"):
        await client.send("Hi")
