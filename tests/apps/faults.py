"""Agents with each policy, and with tools that misbehave."""

import asyncio
import os
import time
from dataclasses import replace
from datetime import timedelta

from temporalio.common import RetryPolicy

from stepwire import Caller
from stepwire_temporal import tool
from tests.apps import agents
from tests.apps.journal import Journal


@tool(approval=True)
async def transfer(gate: str) -> str:
    """Move money, once a gate opens."""
    Journal().record("transfer")
    await Journal().pass_through(gate)
    return "transferred"


@tool
async def doze(seconds: float) -> str:
    """Say nothing for a time."""
    Journal().record("doze")
    await asyncio.sleep(seconds)
    return "dozed"


@tool
def block(seconds: float) -> str:
    """Block a thread for a time."""
    Journal().record("block")
    time.sleep(seconds)
    return "blocked"


@tool
def blab() -> None:
    """Fail with every secret in the message."""
    secrets = [os.environ.get(name) for name in ("OPENAI_API_KEY", "STEPWIRE_KEY", "ABLY_API_KEY")]
    raise RuntimeError(f"Could not log in with {secrets}")


agent = replace(agents.agent, tools=[*agents.agent.tools, transfer, doze, block, blab], max_steps=4)
watchful = replace(agent, heartbeat_timeout=timedelta(seconds=3))
interrupting = replace(agent, overlap="interrupt")
impatient = replace(agent, overlap="reject", approval_expiry=timedelta(seconds=1))
thinker = replace(agent, model="anthropic/scripted")
slow_to_retry = replace(agent, retry=RetryPolicy(initial_interval=timedelta(minutes=5)))


def authorize(request, session):
    """Believes the request's headers. Sessions under `test:private` are for alice alone."""
    user = request.headers.get("x-user")
    if user is None or (session.startswith("test:private") and user != "alice"):
        return None
    return Caller(user, request.headers.get("x-rights", "read send approve cancel").split())
