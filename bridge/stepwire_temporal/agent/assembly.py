"""What a worker must register to run an agent, beside the agent's own workflow."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from temporalio import activity

from stepwire_temporal.agent.activities import AgentActivities
from stepwire_temporal.agent.agent import Agent
from stepwire_temporal.agent.subagents import SubAgent, steer_child, stop_child
from stepwire_temporal.loop import findings, payloads
from stepwire_temporal.loop import resident as resident
from stepwire_temporal.loop.children import parent, supervisor
from stepwire_temporal.loop.children.supervisor import ChildSupervisorWorkflow
from stepwire_temporal.loop.resident import AlarmWorkflow, ResidentWorkflow
from stepwire_temporal.loop.resources import ResourceActivities, ResourceWorkflow

WORKFLOWS: list[type] = [ResourceWorkflow, ChildSupervisorWorkflow, ResidentWorkflow, AlarmWorkflow]

_SHARED: list[Callable[..., Any]] = [
    findings.publish_stop,
    findings.write_fallback_findings,
    parent.reserve_children,
    parent.await_child,
    parent.await_any_child,
    parent.publish_call,
    supervisor.send_task,
    supervisor.supervise_child,
    resident.deliver,
    resident.forget,
    resident.forward_schedule,
]


def activities_of(agent: Agent) -> list[Callable[..., Any]]:
    roles = dict(_roles(agent, ""))
    resources = ResourceActivities(
        resource for each in roles.values() for tool in each.tools for resource in tool.resources
    )
    own = [
        _under_role(method, role)
        for role, each in roles.items()
        for method in AgentActivities(_with_child_tools(each)).all
    ]
    return [*own, *resources.all, *_SHARED]


def other_task_queues(agent: Agent) -> set[str]:
    """Those that its tools and sub-agents are routed to."""
    tools = (tool for _, each in _roles(agent, "") for tool in each.tools)
    return {tool.task_queue for tool in tools if tool.task_queue} - {agent.task_queue}


def _roles(agent: Agent, role: str) -> Iterator[tuple[str, Agent]]:
    yield role, agent
    for tool in agent.tools:
        if isinstance(tool, SubAgent):
            yield from _roles(tool.agent, f"{role}.{tool.name}")


def _with_child_tools(agent: Agent) -> Agent:
    children = [tool for tool in agent.tools if tool.background]
    if not children:
        return agent
    steering = [steer_child] if any(isinstance(tool, SubAgent) for tool in children) else []
    return replace(agent, tools=[*agent.tools, *steering, stop_child])


def _under_role(method: Callable[..., Any], role: str) -> Callable[..., Any]:
    """A sub-agent's activities are the agent's, under names that end with its role."""
    if not role:
        return method

    @functools.wraps(method, updated=())
    async def renamed(*arguments: Any) -> Any:
        return await method(*arguments)

    name = activity._Definition.must_from_callable(method).name or ""
    return activity.defn(name=payloads.for_role(name, role))(renamed)
