"""An agent that uses every feature of a long investigation."""

from dataclasses import replace
from datetime import timedelta

from stepwire import Caller
from stepwire_temporal import Budget, Controls, Lease, Resource, ToolContext, subagent, tool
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


@tool
async def tell(session: str, text: str) -> str:
    """Steer the agent of another session."""
    await Controls(session).steer(text)
    return "told"


def routed_queue():
    return f"routed-{Journal().directory.name}"


scan = tool(agents.hold.function, name="scan", background=True)
far_lookup = tool(agents.lookup.function, name="far_lookup", task_queue=routed_queue())

helper = replace(agents.watchful, instructions="Help.", tools=[agents.lookup, agents.hold, measure])
middle = replace(helper, tools=[subagent(helper, name="ask", description="Ask the helper.")])


def delegate(name, agent=helper, **options):
    return subagent(agent, name=name, description="Ask the helper.", **options)


agent = replace(
    agents.watchful,
    tools=[
        *agents.agent.tools,
        *[measure, tell, scan, far_lookup],
        delegate("ask"),
        delegate("start", background=True),
        delegate("ask_middle", middle),
        delegate("ask_far", task_queue=routed_queue()),
        delegate("few_steps", budget=Budget(steps=2)),
        delegate("few_tokens", budget=Budget(tokens=100)),
        delegate("little_time", budget=Budget(time=timedelta(seconds=1))),
    ],
    max_children=3,
)
hasty = replace(agent, findings_timeout=timedelta(seconds=3))
restless = replace(agent, max_history_events=1)


def authorize(request, session):
    """The header names the one session that the caller may use, then their rights."""
    allowed, *rights = request.headers.get("x-access", "none").split()
    return Caller("ann", rights) if allowed == session else None
