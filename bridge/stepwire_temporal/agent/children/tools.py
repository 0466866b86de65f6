"""The tools that an agent is given when it has children in the background."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from temporalio import activity
from temporalio.exceptions import ApplicationError

from stepwire.errors import InvalidInput, Refused
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire_temporal.agent.children.cards import cards
from stepwire_temporal.agent.children.names import child_run_id
from stepwire_temporal.agent.control import requests
from stepwire_temporal.agent.tools import ToolContext, tool
from stepwire_temporal.runs.steps import current_run
from stepwire_temporal.runs.watching import open_session

_START_SECONDS = 30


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
