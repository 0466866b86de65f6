"""During a ledger's outage, a session that has expired is not taken for a new one."""

import pytest

from stepwire import AgentSession, LedgerUnavailable
from stepwire.ledger.turns import Turns
from tests.integration.ledger.support import write_turns
from tests.integration.ledger.test_retention import brief_relay, until_expired
from tests.support import texts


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
