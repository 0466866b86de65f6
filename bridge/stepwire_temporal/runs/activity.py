"""An activity's side of a run: `current_run` and `open_step`."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any

from temporalio import activity
from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError, Refused, RunCancelled
from stepwire.failures import publishable
from stepwire.options import Name, checked
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.session import session_about
from stepwire.sessions.agent.step import Step
from stepwire.sessions.agent.view import FencedState, Namespace
from stepwire.sessions.feeds.runtime import Runtime, ambient_runtime
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import StepEnd, StepReason
from stepwire.wire.identity import root_session
from stepwire_temporal.runs.callers import RunContext, context_of
from stepwire_temporal.runs.client_tools import ClientTool, declared_in
from stepwire_temporal.runs.context import activity_context, step_id_for
from stepwire_temporal.runs.failures import attempt_failure, final_errors
from stepwire_temporal.runs.functions import call_function
from stepwire_temporal.runs.hooks import worker_hooks
from stepwire_temporal.runs.payloads import RunRef, attempt_rank
from stepwire_temporal.runs.screening import Screen, refuse
from stepwire_temporal.runs.usage import Meter
from stepwire_temporal.telemetry import observing_attempt

_GRACE_SECONDS = 0.3
_LONGEST_HEARTBEAT_PAUSE = 5.0
_HEARTBEAT_MARGIN = 5.0
_GATEWAY_NAMESPACE = "thread"
_TAKEN_OVER = "A later attempt has taken over this step."

_step_starts = count()
"""Ranks the starts of one step within one attempt."""


@checked
@asynccontextmanager
async def open_step(
    *, label: str | None = None, call_id: str | None = None, calls_model: bool = True
) -> AsyncIterator[Step]:
    """In an activity started inside `open_run`: this attempt at the activity's one step.

    The block is not entered if the run was stopped, and is cancelled if it outlasts the step's
    abort signal by more than a moment. Heartbeats are sent for it.

    Args:
        label: What viewers call the step. The default is the activity's name.
        call_id: The tool call that the step runs, if it runs one.
        calls_model: Whether to await `before_model` first. A tool call's step never does.
    """
    async with (
        current_run() as run,
        run.step(label=label, call_id=call_id, calls_model=calls_model) as step,
    ):
        yield step


@checked
def current_run(*, after_stop: bool = False) -> AbstractAsyncContextManager["ActivityRun"]:
    """In an activity started inside `open_run`: that run. Heartbeats are sent within the block.

    Args:
        after_stop: Work on after a stop with findings, which aborts all other steps.
    """
    return screened_run(after_stop=after_stop, whole=True)


@asynccontextmanager
async def screened_run(
    *, after_stop: bool = False, whole: bool = False
) -> AsyncIterator["ActivityRun"]:
    """`current_run`, but without `whole` the feed may lack older turns than the run's."""
    async with adopted_run(after_stop=after_stop, whole=whole) as run:
        # Steers wait for a model call, so that a fault in the hook fails no tool. Nor a stop.
        if not after_stop:
            await run.check_inputs(steers=False)
        yield run


@asynccontextmanager
async def adopted_run(
    ref: RunRef | None = None, *, after_stop: bool = False, whole: bool = False
) -> AsyncIterator["ActivityRun"]:
    """`screened_run` with no screening, for an activity that may be told its run in its input."""
    with final_errors(), heartbeating():
        ref = ref or _current_ref()
        async with session_about(ref.session_name, None if whole else [ref.run_id]) as session:
            run = ActivityRun(session.feed, ref, after_stop=after_stop)
            try:
                await run.load()
                yield run
            finally:
                run._release()


class ActivityRun(AgentRun):
    """A run, as one attempt at an activity reads it and writes to it."""

    def __init__(self, feed: SavedFeed, ref: RunRef, *, after_stop: bool) -> None:
        super().__init__(feed, ref.run_id, ref.invocation_id, after_stop=after_stop)
        info = activity.info()
        self._rank = attempt_rank(info.current_attempt_scheduled_time, info.attempt)
        self._own: Step | None = None
        """The activity's own step. This attempt hears of a retry when that takes it over."""
        self._started: dict[str, Step] | None = None
        """The steps from `start_step`, while the block of the own step is open."""
        self._context: RunContext | None = None
        self.hooks = hooks = worker_hooks()
        """The app's."""
        self._meter = Meter(self, hooks.on_usage) if hooks.on_usage else None
        self._screen: Screen | None = None
        if hooks.on_input and root_session(feed.name) == feed.name:  # no user writes to a child
            self._screen = Screen(self, hooks.on_input)
            self.session.allows = self._screen.allows

    async def context(self) -> RunContext:
        """Who asked for the run, with their claims, and the worker's `deps`."""
        self._context = self._context or await context_of(
            self.feed, self.record, through_outage=True
        )
        return self._context

    async def client_tools(self, taken: Collection[str] = ()) -> list[ClientTool]:
        """The tools that the client declared with the run's message, if the app allows that.

        Args:
            taken: The names of the app's own tools, which a client's never replace.
        """
        if not self.hooks.client_tools:
            return []
        declared = declared_in(self.session.asked(self.record))
        return [tool for tool in declared if tool.name not in taken]

    async def check_inputs(self, *, steers: bool = True) -> None:
        """Give `on_input` each message that it has not seen. Until then, no prompt holds one."""
        if self._screen:
            await self._screen.check(steers=steers)

    async def allows_reason(self, reason: str, by: str | None) -> bool:
        """Whether `on_input` passes the reason for a stop. It is asked only about a caller's."""
        return not (self._screen and by) or await self._screen.allows_reason(reason, by)

    async def refuse_inputs(self, keys: Iterable[str], reason: str) -> None:
        """Show users' messages as refused, and keep them out of every later prompt.

        Args:
            keys: Those of their exchanges in a `History`.
        """
        for key in keys:
            if key in self.feed.conversation.state.message_ids:  # a note is no one's message
                await refuse(self, key, publishable(reason))

    async def before_model(self) -> None:
        """Call the hooks that are due ahead of a model call. Raises `Reject` if it may not be made.

        A step's block awaits this as it begins, so only a further call within it needs to.
        """
        await self.check_inputs()
        if self._meter:
            await self._meter.report()  # so that a budget knows of the call before
        if self.hooks.before_model:
            await call_function(self.hooks.before_model, await self.context())

    @checked
    @asynccontextmanager
    async def step(
        self,
        key: Name | None = None,
        *,
        step_id: Name | None = None,
        label: str | None = None,
        call_id: str | None = None,
        calls_model: bool = True,
    ) -> AsyncIterator[Step]:
        """This attempt at a step, as in `open_step`. By default that is the activity's own.

        Args:
            key: Names one of several steps of this activity.
            step_id: In place of `key`, names a step of the whole run, whichever activity opens it.
        """
        is_own = key is None and step_id is None
        if is_own:
            _claim_only_step()
            own_id, label = step_id_for(self.invocation_id), label or activity.info().activity_type
            step = self._own = self.create_step(
                own_id, rank=self._rank, label=label, call_id=call_id
            )
            self._started = {}
        else:
            step = self._keyed_step(key, step_id, label, call_id)
        interrupted = True
        async with self._metering(step), observing_attempt(self, step), step:
            try:
                async with step.abort_signal.interrupting(_GRACE_SECONDS):
                    if calls_model and not (call_id or step.finished):
                        await self.before_model()
                    yield step
                    interrupted = False
            except asyncio.CancelledError:
                # A shutdown or a timeout is a failed attempt. Only the workflow's wish is a cancel.
                details = activity.cancellation_details()
                step.abort_signal.abort(
                    "cancelled" if details and details.cancel_requested else "failed"
                )
                raise
            except Exception as error:
                started = self._started if is_own else None
                for failing in (step, *(started or {}).values()):
                    failing.explain_failure(attempt_failure(error))
                raise
            finally:
                if is_own:
                    is_stopped = step.abort_signal.reason == "cancelled"
                    await self._end_started(
                        "cancelled" if is_stopped else "failed" if interrupted else None
                    )
        if interrupted:
            raise RunCancelled("The run was stopped.")

    @checked
    async def start_step(
        self,
        key: Name | None = None,
        *,
        step_id: Name | None = None,
        label: str | None = None,
        call_id: str | None = None,
    ) -> Step:
        """Start a step that has no block of its own. To start it again withdraws its output.

        Call this inside the block of the activity's own step, whose end also ends this one.
        """
        if (started := self._started) is None:
            raise ConfigurationError("start_step works inside the block of `run.step()`.")
        step = self._keyed_step(key, step_id, label, call_id)
        if earlier := started.get(step.id):
            earlier.abandon()
        started[step.id] = step
        if self._meter:
            self._meter.steps.append(step)
        await step.start()
        self._check_attempt()  # a takeover that came first in the log has been seen by now
        return step

    @checked
    async def finish_step(self, step_id: Name) -> bool:
        """Complete a step that an earlier attempt left open, with the output that it has.

        Returns whether the step is now complete. One that failed has to be started again.
        """
        self._check_attempt()
        if not (attempts := self.record.steps.get(step_id)):
            return False
        if attempts[-1].status == "active":
            start = attempts[-1].start
            if (start.rank or "") >= self._rank:
                raise Refused("Only a later attempt can finish this step.")
            await self.feed.publish(self.event(StepEnd, step_id=step_id, start_serial=start.serial))
        return self.record.steps[step_id][-1].status == "complete"

    @checked
    async def state(self, namespace: Namespace) -> FencedState:
        """Take the session's state in a namespace over. Earlier holders can then save no more."""
        if namespace == _GATEWAY_NAMESPACE:
            raise ConfigurationError(f"The namespace {namespace!r} is stepwire's own.")
        # Runs take turns in the order of their starts, which no worker's clock can disturb.
        openings = self.record.openings
        rank = f"{openings[0].serial} {len(openings):06d} {self._rank}"
        state = FencedState(
            self.feed.ledger.records, self.session_name, namespace, rank, self._check_not_replaced
        )
        await state.claim()
        return state

    @asynccontextmanager
    async def _metering(self, step: Step) -> AsyncIterator[None]:
        if (meter := self._meter) is None:
            yield
            return
        meter.steps.append(step)
        try:
            yield
        finally:
            await meter.report()

    def _keyed_step(
        self, key: str | None, step_id: str | None, label: str | None, call_id: str | None
    ) -> Step:
        if (key is None) == (step_id is None):
            raise ConfigurationError("Name the step with either a key or a step_id.")
        self._check_attempt()
        return self.create_step(
            step_id or f"{step_id_for(self.invocation_id)}/{key}",
            rank=f"{self._rank}.{next(_step_starts):012d}",
            label=label or key or activity.info().activity_type,
            call_id=call_id,
        )

    async def _end_started(self, reason: StepReason | None) -> None:
        started, self._started = self._started or {}, None
        try:
            for step in started.values():
                with suppress(Refused):  # the own step's end reports the cause
                    await step.end(reason)
        finally:
            for step in started.values():
                step.abandon()

    def _check_attempt(self) -> None:
        """Raise if the activity's own step was told to stop, for whatever reason."""
        if self._own and self._own.abort_signal.aborted:
            self.check()
            raise Refused(_TAKEN_OVER)

    def _check_not_replaced(self) -> None:
        """Like `_check_attempt`, but an attempt that was only stopped may still save."""
        if self.abort_signal.reason == "closed":
            self.check()
        if self._own and self._own.abort_signal.reason == "superseded":
            raise Refused(_TAKEN_OVER)


def _claim_only_step() -> None:
    """Refuse a second block, which would be taken for a retry of the first and publish nothing."""
    if context := activity_context.get():
        if context.has_opened_step:
            raise ConfigurationError(
                "An activity has one step. Write within one open_step block, or give each step a "
                "key with current_run()."
            )
        context.has_opened_step = True


def _current_ref() -> RunRef:
    """The ids of the run inside which the current activity was started."""
    context = activity_context.get()
    if context is None:
        raise ConfigurationError(
            "open_step and current_run need a Temporal client with StepwirePlugin."
        )
    if context.header.run is None:
        raise ConfigurationError(
            "open_step and current_run work in an activity started inside open_run's block."
        )
    return context.header.run


@contextmanager
def heartbeating() -> Iterator[None]:
    """Heartbeat throughout the block, however silent its work is."""
    context = activity_context.get()
    if context is None or (info := activity.info()).is_local:
        yield
        return
    pause = _LONGEST_HEARTBEAT_PAUSE
    if info.heartbeat_timeout:
        # Temporal Cloud bills each one, so no more are sent than leave room for a stall.
        timeout = info.heartbeat_timeout.total_seconds()
        pause = min(pause, max(timeout / 4, timeout - _HEARTBEAT_MARGIN))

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


def worker_runtime() -> Runtime:
    """The connections and the ledger that the worker's activities share."""
    if (runtime := ambient_runtime.get()) is None:
        raise ConfigurationError("This activity needs a Temporal client with StepwirePlugin.")
    return runtime


@asynccontextmanager
async def open_session(session_name: str, run_id: str | None = None) -> AsyncIterator[SavedFeed]:
    """In an activity: a session's feed, with all that is stored by now, under heartbeats.

    Args:
        run_id: The only run that will be looked up. The feed may then lack older turns.
    """
    with final_errors(), heartbeating():
        async with worker_runtime().feed(session_name, about=[run_id] if run_id else None) as feed:
            await feed.refresh()
            yield feed


def is_over(feed: SavedFeed, run_id: str) -> bool:
    """Whether a run that had started has ended. One that was forked goes on under its new id."""
    run = feed.conversation.runs_by_id.get(run_id)
    return run is None or run.end is not None
