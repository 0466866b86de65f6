"""`subagent`: an `Agent` that another one can call as a tool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from stepwire.errors import ConfigurationError
from stepwire.options import Count, Duration, Name, checked
from stepwire_temporal.agent.agent import Agent
from stepwire_temporal.agent.contracts import Delegate
from stepwire_temporal.agent.control.posting import MAX_TEXT_LENGTH
from stepwire_temporal.agent.tools import Tool

MAX_DEPTH = 3


@checked
@dataclass(frozen=True, kw_only=True)
class Budget:
    """What one delegation may spend. When any part runs out, the child stops with its findings.

    Args:
        steps: Model calls. The default is the sub-agent's `max_steps`.
        tokens: Input and output together, as the provider counts them.
    """

    steps: Count | None = None
    tokens: Count | None = None
    time: Duration | None = None


class SubAgent(Tool[..., Any]):
    agent: Agent
    budget: Budget


@checked
def subagent(
    agent: Agent,
    *,
    name: str,
    description: str,
    budget: Budget | None = None,
    background: bool = False,
    approval: bool = False,
    task_queue: Name | None = None,
) -> Tool[..., Any]:
    """A tool that gives `agent` a task, in a workflow and a channel of its own.

    Args:
        description: Tells the calling model what the sub-agent is good for.
        background: Let the calling model carry on, and hand it the answer when there is one.
        approval: A person must approve each delegation.
        task_queue: Run the sub-agent on the workers of another task queue.
    """
    budget = budget or Budget()
    if _depth(agent) >= MAX_DEPTH:
        raise ConfigurationError(f"Sub-agent {name!r}: children nest at most {MAX_DEPTH} deep.")
    for tool in agent.tools:
        if tool.approval or tool.browser:
            raise ConfigurationError(
                f"Sub-agent {name!r} cannot have the tool {tool.name!r}: "
                "people can watch a child, but cannot answer it."
            )
    made = SubAgent(
        _delegate, name=name, background=background, approval=approval, task_queue=task_queue
    )
    # The child's calls are not in the parent's log, so the delegation stands for them there.
    made.at_most_once |= any(tool.at_most_once for tool in agent.tools)
    made.description, made.budget = description, budget
    made.agent = replace(agent, max_steps=budget.steps or agent.max_steps)
    return made


def delegates_among(tools: Sequence[Tool[..., Any]]) -> dict[str, Delegate]:
    """What the workflow must know of the tools that run as children."""
    delegates = {}
    for tool in tools:
        if isinstance(tool, SubAgent):
            delegates[tool.name] = Delegate(
                tool.background,
                tool.task_queue,
                is_agent=True,
                steps=tool.agent.max_steps,
                tokens=tool.budget.tokens,
                seconds=tool.budget.time.total_seconds() if tool.budget.time else None,
            )
        elif tool.background:
            delegates[tool.name] = Delegate(background=True, task_queue=None)
    return delegates


def _delegate(task: Annotated[str, Field(min_length=1, max_length=MAX_TEXT_LENGTH)]) -> None:
    """Only its signature is used.

    Args:
        task: What to do, with all that it needs to know. It cannot see this conversation.
    """
    raise ConfigurationError("A sub-agent runs when an Agent that lists it calls it.")


def _depth(agent: Agent) -> int:
    """How many levels of children there can be below `agent`."""
    levels = (
        1 + _depth(tool.agent) if isinstance(tool, SubAgent) else int(tool.background)
        for tool in agent.tools
    )
    return max(levels, default=0)
