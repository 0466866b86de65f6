"""`subagent`: an `Agent` that another one can call, and the tools to steer and stop it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field
from temporalio import activity
from temporalio.exceptions import ApplicationError

from stepwire.errors import ConfigurationError, InvalidInput, Refused
from stepwire.options import Count, Duration, Name, checked
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.identity import child_run_id
from stepwire_temporal.agent.agent import Agent
from stepwire_temporal.agent.tools import Tool, ToolContext, tool
from stepwire_temporal.loop import requests
from stepwire_temporal.loop.children.status import cards
from stepwire_temporal.loop.inputs import MAX_TEXT_LENGTH
from stepwire_temporal.loop.payloads import Delegate
from stepwire_temporal.runs.activity import current_run, open_session

MAX_DEPTH = 3

_START_SECONDS = 30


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
    for each in agent.tools:
        if each.approval or each.browser:
            raise ConfigurationError(
                f"Sub-agent {name!r} cannot have the tool {each.name!r}: "
                "people can watch a child, but cannot answer it."
            )
    made = SubAgent(
        _delegate, name=name, background=background, approval=approval, task_queue=task_queue
    )
    # The child's calls are not in the parent's log, so the delegation stands for them there.
    made.at_most_once |= any(each.at_most_once for each in agent.tools)
    made.description, made.budget = description, budget
    made.agent = replace(agent, max_steps=budget.steps or agent.max_steps)
    return made


def delegates_among(tools: Sequence[Tool[..., Any]]) -> dict[str, Delegate]:
    """What the workflow must know of the tools that run as children."""
    delegates = {}
    for each in tools:
        if isinstance(each, SubAgent):
            delegates[each.name] = Delegate(
                each.background,
                each.task_queue,
                is_agent=True,
                steps=each.agent.max_steps,
                tokens=each.budget.tokens,
                seconds=each.budget.time.total_seconds() if each.budget.time else None,
            )
        elif each.background:
            delegates[each.name] = Delegate(background=True, task_queue=None)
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
        1 + _depth(each.agent) if isinstance(each, SubAgent) else int(each.background)
        for each in agent.tools
    )
    return max(levels, default=0)


@tool
async def steer_child(child: str, message: str, context: ToolContext) -> str:
    """Give new context to a sub-agent that is running in the background.

    Args:
        child: The name that you were given when it started.
    """
    async with _child_feed(child) as feed:
        message_id = context.idempotency_key[-200:]
        await requests.steer(activity.client(), feed, message, message_id=message_id)
    return "It will read that before its next step."


@tool
async def stop_child(child: str, reason: str) -> str:
    """Stop a sub-agent or a tool that is running in the background.

    Args:
        child: The name that you were given when it started.
    """
    async with _child_feed(child) as feed:
        await requests.stop(activity.client(), feed, reason)
    return "It is stopping. What it has found will arrive as a message."


@asynccontextmanager
async def _child_feed(name: str) -> AsyncIterator[SavedFeed]:
    async with current_run() as run:
        sessions = {card.name: card.session for card in cards(run.record).values()}
    if (session := sessions.get(name.strip())) is None:
        problem = f"There is no child {name!r}. This run has: {', '.join(sessions) or 'none'}."
        raise ApplicationError(problem, non_retryable=True)
    async with open_session(session) as feed:
        run_id = child_run_id(session)
        await feed.until(lambda: run_id in feed.conversation.runs_by_id, _START_SECONDS)
        try:
            yield feed
        except (Refused, InvalidInput) as error:
            raise ApplicationError(f"{name}: {error}", non_retryable=True) from None
