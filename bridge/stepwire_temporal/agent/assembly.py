"""What a worker must register to run an agent, beside the agent's own workflow."""

from collections.abc import Callable
from typing import Any

from stepwire_temporal.agent.activities import AgentActivities
from stepwire_temporal.agent.agent import Agent
from stepwire_temporal.resources.activities import ResourceActivities
from stepwire_temporal.resources.keeper import Keeper

WORKFLOWS: list[type] = [Keeper]


def activities_of(agent: Agent) -> list[Callable[..., Any]]:
    resources = [resource for tool in agent.tools for resource in tool.resources]
    return [*AgentActivities(agent).all, *ResourceActivities(resources).all]
