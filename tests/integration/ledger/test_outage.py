"""A ledger's outage: an expired session is not taken for a new one, and no call is lost."""

import pytest
from temporalio import activity

from stepwire import AgentSession, LedgerUnavailable
from stepwire.ledger.records import Records
from stepwire.ledger.turns import Turns
from stepwire_temporal import Agent, tool
from stepwire_temporal.runs.screening import PASSED_RECORD
from stepwire_temporal.testing.model import ToolCall
from tests.integration.ledger.support import write_turns
from tests.integration.ledger.test_retention import brief_relay, until_expired
from tests.support import calls, texts


async def outage(*_, **__):
    raise LedgerUnavailable("The ledger went out.")


async def test_an_agent_waits_for_the_ledger_where_channels_expire(start_stack, monkeypatch):
    monkeypatch.setattr("stepwire.sessions.feeds.feed.OUTAGE_SECONDS", 0.2)
    stack = await start_stack()
    with brief_relay(stack) as relay:
        await write_turns(stack.settings, "test:old", 1)
        await until_expired(relay, "test:old")

        with monkeypatch.context() as patch, pytest.raises(LedgerUnavailable):
            patch.setattr(Turns, "page", outage)
            await AgentSession("test:old", settings=stack.settings).connect()

        async with AgentSession("test:old", settings=stack.settings) as session:
            assert texts(session._feed.conversation) == ["Question 0", "Answer 0"]


async def test_a_session_begins_without_the_ledger_where_nothing_expires(start_stack, monkeypatch):
    stack = await start_stack()
    monkeypatch.setattr(Turns, "page", outage)

    await write_turns(stack.settings, "test:new", 1)

    async with AgentSession("test:new", settings=stack.settings) as session:
        assert texts(session._feed.conversation) == ["Question 0", "Answer 0"]


async def test_a_tool_call_needs_no_ledger_for_what_on_input_has_passed(start_stack, monkeypatch):
    @tool(at_most_once=True)
    async def refund() -> str:
        """Pay back."""
        return "Paid."

    async def watched(*arguments):
        if activity.in_activity() and "tool" in activity.info().activity_type:
            reads.append(arguments[2])
        return await get(*arguments)

    reads, get = [], Records.get
    agent = Agent("openai/scripted", tools=[refund], on_input=lambda run, message: None)
    stack = await start_stack(agent)
    stack.model.on("Refund", ToolCall("refund", {}), "Done.")
    client = await stack.client()
    monkeypatch.setattr(Records, "get", watched)

    run = await client.wait(await client.send("Refund"))

    assert [call["output"] for call in calls(run)] == ["Paid."]
    assert PASSED_RECORD not in reads
