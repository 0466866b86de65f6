"""For work that follows a run from outside its workflow, and so hears of every kind of ending."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError
from stepwire.sessions.feeds.pool import FeedPool, ambient_pool
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire_temporal.runs.failures import final_errors
from stepwire_temporal.runs.steps import heartbeating


def long_wait_options(heartbeat_seconds: float) -> dict[str, Any]:
    """Options for an activity that may wait for any length of time, and may not fail."""
    return {
        "start_to_close_timeout": timedelta(days=1),
        "heartbeat_timeout": timedelta(seconds=heartbeat_seconds),
        "retry_policy": RetryPolicy(
            initial_interval=timedelta(milliseconds=200), maximum_interval=timedelta(seconds=10)
        ),
    }


def worker_pool() -> FeedPool:
    if (pool := ambient_pool.get()) is None:
        raise ConfigurationError("This activity needs a Temporal client with StepwirePlugin.")
    return pool


@asynccontextmanager
async def open_session(session_name: str) -> AsyncIterator[SavedFeed]:
    """In an activity: a session's feed, with all that is stored by now, under heartbeats."""
    with final_errors(), heartbeating():
        async with worker_pool().feed(session_name) as feed:
            await feed.refresh()
            yield feed


def is_over(feed: SavedFeed, run_id: str) -> bool:
    """Whether a run that had started has ended. One that was forked goes on under its new id."""
    run = feed.conversation.runs_by_id.get(run_id)
    return run is None or run.end is not None
