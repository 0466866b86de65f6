"""An agent that uses every feature of a long investigation."""

from dataclasses import replace
from datetime import timedelta

from stepwire_temporal import Lease, Resource, ToolContext, tool
from tests.apps import agents
from tests.apps.journal import Journal


async def open_bench(lease: Lease):
    journal = Journal()
    journal.record("acquire", key=lease.key, session=lease.session)
    if journal.is_open("bench-broken"):
        raise OSError("no bench is free")
    if journal.is_open("bench-slow"):
        await journal.pass_through("bench")
    return {"password": f"secret-{lease.key}"}


def close_bench(lease: Lease, handle):
    Journal().record("release", key=lease.key, handle=handle)


bench = Resource("bench", acquire=open_bench, release=close_bench)


@tool(resources=[bench])
def measure(context: ToolContext) -> str:
    """Use the bench."""
    Journal().record("measure", handle=context.resource(bench), caller=context.caller)
    return "measured"


agent = replace(
    agents.agent,
    tools=[*agents.agent.tools, measure],
    heartbeat_timeout=timedelta(seconds=3),
)
