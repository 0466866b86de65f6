"""Durable, resumable, stoppable AI streams for Python agents on Temporal."""

from typing import TYPE_CHECKING

from stepwire.errors import ToolError
from stepwire.lazy import lazy_names

if TYPE_CHECKING:
    from stepwire_temporal.agent.agent import Agent
    from stepwire_temporal.agent.children.subagent import Budget, subagent
    from stepwire_temporal.agent.contracts import Findings
    from stepwire_temporal.agent.control.controls import Controls
    from stepwire_temporal.agent.resident.resident import Resident
    from stepwire_temporal.agent.resources.resource import Lease, Resource
    from stepwire_temporal.agent.tools import ToolContext, tool
    from stepwire_temporal.agent.trimming import trim_prompt
    from stepwire_temporal.app import App
    from stepwire_temporal.gateway.app import Gateway
    from stepwire_temporal.runs.context import step_id_for
    from stepwire_temporal.runs.plugin import StepwirePlugin
    from stepwire_temporal.runs.scope import WorkflowRun, open_run
    from stepwire_temporal.runs.steps import ActivityRun, current_run, open_step
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "agent.agent": ["Agent"],
            "agent.contracts": ["Findings"],
            "agent.tools": ["ToolContext", "tool"],
            "agent.trimming": ["trim_prompt"],
            "app": ["App"],
            "agent.children.subagent": ["Budget", "subagent"],
            "agent.control.controls": ["Controls"],
            "gateway.app": ["Gateway"],
            "agent.resident.resident": ["Resident"],
            "agent.resources.resource": ["Lease", "Resource"],
            "runs.context": ["step_id_for"],
            "runs.plugin": ["StepwirePlugin"],
            "runs.scope": ["WorkflowRun", "open_run"],
            "runs.steps": ["ActivityRun", "current_run", "open_step"],
        },
    )

__all__ = [
    "ActivityRun",
    "Agent",
    "App",
    "Budget",
    "Controls",
    "Findings",
    "Gateway",
    "Lease",
    "Resident",
    "Resource",
    "StepwirePlugin",
    "ToolContext",
    "ToolError",
    "WorkflowRun",
    "current_run",
    "open_run",
    "open_step",
    "step_id_for",
    "subagent",
    "tool",
    "trim_prompt",
]
