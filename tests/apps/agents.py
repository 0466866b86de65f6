"""Agents for tests. Their tools write to the journal each time that they run."""

import asyncio
from dataclasses import replace
from datetime import timedelta

from temporalio.common import RetryPolicy

from stepwire_temporal import Agent, ToolContext, tool
from tests.apps.journal import Journal


@tool
async def lookup(key: str, context: ToolContext) -> str:
    """Look a key up."""
    Journal().record("lookup", key=key, caller=context.caller, session=context.session)
    return f"value of {key}"


@tool
async def hold(gate: str, context: ToolContext) -> str:
    """Wait for a gate to open."""
    journal = Journal()
    journal.record("hold", gate=gate, key=context.idempotency_key)
    context.progress(f"waiting for {gate}")
    try:
        await journal.pass_through(gate)
    except asyncio.CancelledError:
        journal.record("hold cancelled", reason=context.abort_signal.reason)
        raise
    return f"{gate} opened"


@tool
def flaky(failures: int, context: ToolContext) -> str:
    """Fail a number of times, then work."""
    journal = Journal()
    journal.record("flaky", key=context.idempotency_key)
    if len(journal.entries("flaky")) <= failures:
        raise RuntimeError("the printer is on fire")
    return "printed"


@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    Journal().record("refund", order=order)
    return f"refunded {order}"


@tool(browser=True)
def locate() -> None:
    """Ask the browser where it is."""


QUICK_RETRY = RetryPolicy(initial_interval=timedelta(milliseconds=50), maximum_attempts=3)

agent = Agent(
    model="openai/scripted",
    instructions="Be brief.",
    tools=[lookup, hold, flaky, refund, locate],
    retry=QUICK_RETRY,
    tool_retry=QUICK_RETRY,
)

# For tests that kill a worker, and would otherwise wait long for Temporal to notice.
watchful = replace(agent, heartbeat_timeout=timedelta(seconds=3))
