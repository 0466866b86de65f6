"""The soak's agent. Each call names its turn, so that the journal tells who ran how often."""

import asyncio
from datetime import timedelta

from temporalio.common import RetryPolicy

from stepwire_temporal import Agent, ToolContext, tool
from tests.apps.agents import locate
from tests.apps.journal import Journal


@tool
async def work(turn: str, context: ToolContext) -> str:
    """Do something that is safe to repeat."""
    Journal().record("tool", name="work", turn=turn, key=context.idempotency_key)
    await asyncio.sleep(0.1)
    return "worked"


@tool(approval=True)
async def pay(turn: str, context: ToolContext) -> str:
    """Do something that is not."""
    Journal().record("tool", name="pay", turn=turn, key=context.idempotency_key)
    await asyncio.sleep(0.1)
    return "paid"


_RETRY = RetryPolicy(timedelta(milliseconds=100), backoff_coefficient=1.5, maximum_attempts=12)

agent = Agent(
    model="openai/scripted",
    tools=[work, pay, locate],
    retry=_RETRY,
    tool_retry=_RETRY,
    heartbeat_timeout=timedelta(seconds=3),
)
