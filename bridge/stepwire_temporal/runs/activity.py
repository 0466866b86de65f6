"""An activity's side of a run: `current_run` and `open_step`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError, RunCancelled
from stepwire.options import checked
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.session import AgentSession
from stepwire.sessions.agent.step import Step
from stepwire.sessions.feeds.pool import FeedPool, ambient_pool
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire_temporal.runs.context import activity_context, step_id_for
from stepwire_temporal.runs.failures import final_errors
from stepwire_temporal.runs.payloads import RunRef, attempt_rank
from stepwire_temporal.telemetry import observing_attempt

_GRACE_SECONDS = 0.3
_LONGEST_HEARTBEAT_PAUSE = 5.0


@checked
@asynccontextmanager
async def open_step(*, label: str | None = None, call_id: str | None = None) -> AsyncIterator[Step]:
    """In an activity started inside `open_run`: this attempt at the activity's one step.

    The block is not entered if the run was stopped, and is cancelled if it outlasts the step's
    abort signal by more than a moment. Heartbeats are sent for it.

    Args:
        label: What viewers call the step. The default is the activity's name.
        call_id: The tool call that the step runs, if it runs one.
    """
    async with current_run() as run, run.step(label=label, call_id=call_id) as step:
        yield step


@checked
def current_run(*, after_stop: bool = False) -> AbstractAsyncContextManager["ActivityRun"]:
    """In an activity started inside `open_run`: that run. Heartbeats are sent within the block.

    Args:
        after_stop: Work on after a stop with findings, which aborts all other steps.
    """
    return adopted_run(after_stop=after_stop)


@asynccontextmanager
async def adopted_run(
    ref: RunRef | None = None, *, after_stop: bool = False
) -> AsyncIterator["ActivityRun"]:
    """`current_run`, for an activity that may be told its run in its input."""
    with final_errors(), heartbeating():
        ref = ref or current_ref()
        async with AgentSession(ref.session_name) as session:
            run = ActivityRun(session.feed, ref.run_id, ref.invocation_id, after_stop=after_stop)
            try:
                await run.load()
                yield run
            finally:
                run._release()


class ActivityRun(AgentRun):
    """A run, as one attempt at an activity reads it and writes to it."""

    @checked
    @asynccontextmanager
    async def step(
        self, key: str | None = None, *, label: str | None = None, call_id: str | None = None
    ) -> AsyncIterator[Step]:
        """This attempt at a step. It behaves as `open_step` does.

        Args:
            key: The step's id in the run. The default is the activity's own, for its one step.
        """
        if key is None:
            _claim_only_step()
        info = activity.info()
        step = self.create_step(
            key or step_id_for(self.invocation_id),
            rank=attempt_rank(info.current_attempt_scheduled_time, info.attempt),
            label=label or info.activity_type,
            call_id=call_id,
        )
        interrupted = True
        async with observing_attempt(self, step), step:
            try:
                async with step.abort_signal.interrupting(_GRACE_SECONDS):
                    yield step
                    interrupted = False
            except asyncio.CancelledError:
                # A shutdown or a timeout is a failed attempt. Only the workflow's wish is a cancel.
                details = activity.cancellation_details()
                step.abort_signal.abort(
                    "cancelled" if details and details.cancel_requested else "failed"
                )
                raise
        if interrupted:
            raise RunCancelled("The run was stopped.")


def _claim_only_step() -> None:
    """A second block would be taken for a retry of the first, and publish nothing."""
    if context := activity_context.get():
        if context.has_opened_step:
            raise ConfigurationError(
                "An activity has one step. Write within one open_step block, or use two activities."
            )
        context.has_opened_step = True


def current_ref() -> RunRef:
    context = activity_context.get()
    if context is None:
        raise ConfigurationError(
            "open_step works in an activity whose Temporal client has StepwirePlugin."
        )
    if context.origin.run is None:
        raise ConfigurationError("open_step works in an activity started inside open_run's block.")
    return context.origin.run


@contextmanager
def heartbeating() -> Iterator[None]:
    """Heartbeat throughout the block, however silent its work is."""
    context = activity_context.get()
    if context is None or (info := activity.info()).is_local:
        yield
        return
    pause = _LONGEST_HEARTBEAT_PAUSE
    if info.heartbeat_timeout:
        pause = min(pause, info.heartbeat_timeout.total_seconds() / 4)

    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        details = context.heartbeat_details
        activity.heartbeat(*(info.heartbeat_details if details is None else details))
        timer = loop.call_later(pause, beat)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(pause, beat)
    try:
        yield
    finally:
        timer.cancel()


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
