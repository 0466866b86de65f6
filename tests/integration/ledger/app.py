"""An agent with large values, and a gateway with tenants."""

import hashlib
from dataclasses import replace

from stepwire import Caller
from stepwire_temporal import tool, trim_prompt
from tests.apps import agents
from tests.apps.journal import Journal


@tool
async def dump(size: int) -> str:
    """Give this many characters, the last of which is a Z."""
    Journal().record("dump", size=size)
    return "a" * (size - 1) + "Z"


@tool(approval=True)
async def digest(text: str) -> str:
    """Hash a text."""
    return hashlib.sha256(text.encode()).hexdigest()


def authorize(request, session):
    user = request.headers.get("user", "")
    if user == "auditor":
        return Caller(user, rights=["read"])
    return Caller(user) if user and session.startswith(f"{user}:") else None


async def summarise(messages, limit):
    Journal().record("trim", limit=limit)
    summary = {"role": "user", "content": f"Summary of {len(messages)} messages."}
    return trim_prompt([messages[0], summary, *messages[-3:]], limit)


agent = replace(agents.agent, tools=[dump, digest, agents.locate], max_steps=200)
summarising = replace(agent, prompt_tokens=1000, trim=summarise)
