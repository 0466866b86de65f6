"""Threads in a ledger that 0.1.0 wrote, with its graphs `counter` and `assistant`."""

import shutil

import pytest

from tests.integration.langgraph.support import assert_screen_matches_state, prompt, say, stored
from tests.support import DATA, calls, texts


@pytest.fixture
def upgraded(start_stack, tmp_path):
    async def start(app):
        shutil.copy(DATA / "formats" / "graph-threads-1.db", tmp_path / "ledger.db")
        env = {"STEPWIRE_LEDGER": f"sqlite:///{tmp_path}/ledger.db"}
        return await start_stack(f"tests.integration.langgraph.{app}", env=env)

    return start


async def test_one_with_its_history_rewinds_and_keeps_only_one_state_whole(upgraded):
    stack = await upgraded("graphs:counter")
    client = await stack.client("test:history")

    await say(client, "Four")
    assert texts(client)[-1] == "Turn 4"
    await client.wait(await client.edit(client.messages[2]["id"], "Second"))

    assert texts(client) == ["One", "Turn 1", "Second", "Turn 2"]
    assert len(await stored(stack, lambda each: each.in_session(client.name, "graph.state"))) == 1


@pytest.mark.extended
async def test_one_without_refuses_a_rewind_to_what_it_dropped_and_loses_nothing(upgraded):
    client = await (await upgraded("graphs:counter")).client("test:latest")
    original = client.messages[-1]["id"]

    assert "cannot go back" in (await client.wait(await client.regenerate())).error
    client.select(original)
    await say(client, "Four")

    assert (await client.wait(await client.regenerate())).status == "complete"
    assert texts(client)[-2:] == ["Four", "Turn 4"]


@pytest.mark.extended
async def test_one_that_waits_on_an_interrupt_carries_on(upgraded, journal):
    stack = await upgraded("apps:assistant")
    script = stack.model.on("Refund", "Done.", "Again.")
    client = await stack.client("test:waiting")

    run = await client.wait(await client.answer(calls(client)[-1]["toolCallId"], "yes"))

    assert (run.status, journal.entries("lookup")) == ("complete", [])
    assert script.requests[0].tool_results == ["value of k", "refunded"]
    assert [call["output"] for call in calls(client)] == ["value of k", "refunded", "yes"]
    await assert_screen_matches_state(stack, client)

    # Its state before that is gone, and was only messages, which the conversation has.
    await client.wait(await client.regenerate())
    assert prompt(script.requests[1])[:2] == [("user", "Hello"), ("assistant", "Hi.")]
