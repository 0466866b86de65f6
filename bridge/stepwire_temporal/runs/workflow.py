"""`open_run`: the workflow's side of a run."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, FailureError, is_cancelled_exception

from stepwire.errors import ConfigurationError
from stepwire.options import Duration, checked
from stepwire.sessions.agent.invocation import Invocation
from stepwire.sessions.agent.step import ToolCall
from stepwire.wire.events import BUSY
from stepwire_temporal.runs import payloads
from stepwire_temporal.runs.activity import long_wait_options
from stepwire_temporal.runs.context import (
    RunHeader,
    StepSlots,
    Subject,
    current_subject,
    set_subject,
)
from stepwire_temporal.runs.failures import (
    describe,
    is_run_cancelled,
    run_cancelled,
    workflow_will_retry,
)
from stepwire_temporal.runs.payloads import OpenRunResult, Overlap, attempt_rank
from stepwire_temporal.runs.waiting import WAKE, check_when_woken

T = TypeVar("T")

PLUGIN_MARK = "__stepwire_plugin"
_ATTRIBUTE = "_stepwire_run"
_QUEUE_FALLBACK = timedelta(seconds=10)
_UNTIL_IT_WORKS = RetryPolicy(
    initial_interval=timedelta(milliseconds=200), maximum_interval=timedelta(seconds=5)
)


def open_run(
    invocation: Invocation,
    *,
    overlap: Overlap = "queue",
    approval_expiry: timedelta | None = None,
) -> "WorkflowRun":
    """In a workflow: `async with open_run(invocation) as run`. Leaving the block closes the run.

    The run ends as complete, or suspends if a step left a call for a client to answer. It ends
    with an error if the block raises, and as cancelled after a Stop or a workflow cancel. It stays
    open across continue-as-new and workflow retries. A Stop ends only the block: the code below it
    runs.

    Args:
        overlap: If another run is in progress: wait for it, stop it, or end this one with an error.
        approval_expiry: How long a suspension waits before its pending calls are denied.
    """
    _check_options(overlap, approval_expiry)
    return WorkflowRun(invocation, overlap, approval_expiry)


@partial(checked, label="open_run")
def _check_options(overlap: Overlap, approval_expiry: Duration | None) -> None:
    """Not the invocation, which a workflow with no type hints has as a dict."""


def run_of_workflow() -> "WorkflowRun | None":
    # On the instance, not in a context variable, so that signal handlers' activities find it too.
    return getattr(workflow.instance(), _ATTRIBUTE, None)


def current_generation() -> str:
    # The previous run's id, since unlike this run's own it survives a reset.
    return (workflow.info().continued_run_id or "")[-8:]


def opening_of(invocation: Invocation) -> payloads.OpenRunInput:
    """What an activity needs to open this workflow's run."""
    seal_rank = attempt_rank(workflow.now()) if current_generation() else None
    has_hooks = workflow.memo_value(payloads.HOOKS_MEMO, False)
    return payloads.OpenRunInput(invocation, seal_rank, has_hooks)


def run_locally(name: str, argument: Any, result_type: type[T] | None = None) -> Awaitable[T]:
    """One of our idempotent activities, with no trip through the task queue."""
    return workflow.start_local_activity(
        name,
        argument,
        result_type=result_type,
        start_to_close_timeout=timedelta(minutes=2),
        retry_policy=_UNTIL_IT_WORKS,
    )


async def uninterrupted(work: Awaitable[T]) -> T:
    """Finish `work` even if the workflow is cancelled meanwhile. The next await hears of that."""
    task, interrupted = asyncio.ensure_future(work), False
    while not task.done():
        try:
            await workflow.wait([task])
        except asyncio.CancelledError:
            interrupted = True
    if interrupted and (current := asyncio.current_task()):
        current.cancel()
    return task.result()


class WorkflowRun:
    """An open run, as `open_run` gives it. Activities that start in its block can `open_step`."""

    def __init__(
        self,
        invocation: Invocation,
        overlap: Overlap,
        approval_expiry: timedelta | None,
        *,
        opened: OpenRunResult | None = None,  # by an activity that had other work to do too
        may_defer_guard: bool = False,  # unsafe if a signal's handler can fail the workflow
    ) -> None:
        if PLUGIN_MARK not in workflow.extern_functions():
            raise ConfigurationError("open_run needs a worker whose client has StepwirePlugin.")
        self._invocation = invocation
        self._opened = opened
        self._overlap = overlap
        self._expiry = approval_expiry.total_seconds() if approval_expiry else None
        self._suspending = False
        self._over_before_it_began = False
        self._activity_count = 0
        self._slots = StepSlots()
        self._failing_steps: list[Awaitable[None]] = []
        self._keyed_activities: set[str] = set()
        self._tool_activities: set[str] = set()
        self._may_defer_guard = may_defer_guard
        self._guarding: asyncio.Task[None] | None = None
        self._block: asyncio.Task[Any] | None = None
        """The task that is in the block, for as long as it is."""
        self._is_told_to_stop = False

    def suspend(self) -> None:
        """Suspend on leaving the block. Clients may then answer each call that has no result."""
        self._suspending = True

    def declare_keyed_steps(self, *activity_names: str) -> None:
        """Name the activities whose steps all have keys, as in `current_run().step(key)`.

        When any other activity fails for good, the step that bears its id is marked as failed.
        """
        self._keyed_activities.update(activity_names)

    async def execute_tool(
        self, activity: str | Callable[..., Any], call: ToolCall, **options: Any
    ) -> Any:
        """Run an activity that takes `call`. If it fails for good, that becomes the call's error.

        Returns the activity's result, or None after such a failure. `options` are those of
        `workflow.execute_activity`.
        """
        activity_id = self._admit_activity()
        options = {"summary": call.name, **options}
        self._tool_activities.add(activity_id)
        try:
            return await workflow.execute_activity(
                activity, call, activity_id=activity_id, **options
            )
        except ActivityError as error:
            if is_run_cancelled(error) or is_cancelled_exception(error):
                raise
            # Takes the step over, which also shuts out a late result.
            step_id, rank = self._step_id(activity_id), attempt_rank(workflow.now())
            failure = payloads.ToolFailure(call.id, step_id, rank, describe(error))
            return await run_locally(payloads.TOOL_FAILED, failure)

    async def __aenter__(self) -> "WorkflowRun":
        set_subject(current_subject() or Subject())
        workflow.set_signal_handler(WAKE, lambda: None)  # keeps it from a user's dynamic handler
        workflow.set_signal_handler(payloads.STOPPED, self._hear_stop)
        opened = self._opened or await uninterrupted(
            run_locally(payloads.OPEN, opening_of(self._invocation), OpenRunResult)
        )
        self.ref = opened.ref
        """The ids by which any process can find this invocation of the run."""
        self.id = opened.ref.run_id
        """The run's id."""
        set_subject(Subject(opened.ref.session_name, self.id))
        self.invocation_id = opened.ref.invocation_id
        """The invocation's id, which is also the workflow's."""
        self.caller = opened.caller
        """Who asked for the run."""
        self.resumed = opened.resumed
        """Whether this workflow carries on from a suspension."""
        self.retries = opened.retries
        """The failed or stopped run from whose finished steps this one carries on, if any."""
        self.approved_calls = opened.approved_calls
        """The calls that were approved during that suspension, for this workflow to run."""
        if not self._can_do_without_guard(opened):
            self._guard()
        try:
            await asyncio.sleep(0)  # lets a cancel that came during the opening land here
            await self._take_turn(opened)
        except (Exception, asyncio.CancelledError) as error:
            await self.__aexit__(type(error), error, None)
            raise
        setattr(workflow.instance(), _ATTRIBUTE, self)
        self._block = asyncio.current_task()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if error and not isinstance(error, Exception | asyncio.CancelledError):
            return False  # continue-as-new, or eviction from the worker's cache
        setattr(workflow.instance(), _ATTRIBUTE, None)
        block, self._block = self._block, None
        stopped = error is not None and is_run_cancelled(error)
        if block and self._is_told_to_stop and workflow.cancellation_reason() is None:
            block.uncancel()
            stopped |= error is not None and is_cancelled_exception(error)
        for failing in self._failing_steps:
            await uninterrupted(failing)
        if error is None:
            await self._close("suspend" if self._suspending else "complete")
        elif stopped or is_cancelled_exception(error):
            await self._close("cancelled")
        elif not workflow_will_retry(error):
            await self._close("error", describe(error))
        return stopped

    def _hear_stop(self) -> None:
        """Cancel the block alone. Temporal's own cancel could land in the code below it."""
        if not self._is_told_to_stop and workflow.patched("stepwire.stop-by-signal"):
            self._is_told_to_stop = True
            if self._block:
                self._block.cancel()

    async def _take_turn(self, opened: OpenRunResult) -> None:
        waiting = payloads.WaitInput(self.ref, self._overlap)
        if opened.cancelled or not opened.must_wait:
            verdict = "cancelled" if opened.cancelled else "go"
        elif workflow.patched("stepwire.queue-by-signal"):
            verdict = await check_when_woken(
                lambda: uninterrupted(run_locally(payloads.CHECK_TURN, waiting)),
                fallback=_QUEUE_FALLBACK,
            )
        else:
            verdict = await workflow.execute_activity(
                payloads.WAIT, waiting, **long_wait_options(heartbeat_seconds=10)
            )
        if verdict != "go" or self._is_told_to_stop:
            await (self._close("error", BUSY) if verdict == "busy" else self._close("cancelled"))
            self._over_before_it_began = True

    async def _close(
        self, ending: Literal["complete", "suspend", "cancelled", "error"], error: str | None = None
    ) -> None:
        if not self._over_before_it_began:
            closing = payloads.CloseRunInput(self.ref, ending, error, self._expiry)
            if self._guarding:
                await uninterrupted(run_locally(payloads.CLOSE, closing))
            else:
                await uninterrupted(self._close_unguarded(closing))

    async def _close_unguarded(self, closing: payloads.CloseRunInput) -> None:
        """Do the guard's work too, and start one only for what fails or has to wait."""
        try:
            if await run_locally(payloads.CLOSE, replace(closing, is_unguarded=True)):
                return
        except FailureError:
            await self._guard()
            raise
        with suppress(FailureError):
            if not await run_locally(payloads.RECOVER, self._guard_input(), float):
                return
        await self._guard()

    def _can_do_without_guard(self, opened: OpenRunResult) -> bool:
        """Until a second activity, if `sweep_terminated` would know the run from the memo."""
        return (
            self._may_defer_guard
            and not (opened.must_wait or opened.resumed or current_generation())
            and self.id == workflow.info().workflow_id
            and bool(workflow.memo_value(payloads.SESSION_MEMO, ""))
            # A patch's marker costs an Action, and no history that came with `opened` needs one.
            and (self._opened is not None or workflow.patched("stepwire.deferred-guard"))
        )

    def _guard(self) -> asyncio.Task[None]:
        self._guarding = self._guarding or asyncio.create_task(self._start_guard())
        return self._guarding

    def _guard_input(self) -> payloads.GuardInput:
        return payloads.GuardInput(self.ref, workflow.info().workflow_type)

    async def _start_guard(self) -> None:
        info = workflow.info()
        with suppress(FailureError):  # it may be there already, after a reset
            await workflow.start_child_workflow(
                payloads.GUARD_WORKFLOW,
                self._guard_input(),
                id=payloads.guard_workflow_id(info.workflow_id, info.run_id),
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            )

    # The rest is for the plugin's interceptor.

    def _admit_activity(self) -> str:
        """An id for the next activity. A block cannot be skipped, so it is left from here."""
        if self._over_before_it_began:
            raise run_cancelled("The run was over before it began.")
        if self._activity_count:
            self._guard()
        self._activity_count += 1
        return f"s{self._activity_count}"

    def _step_id(self, activity_id: str) -> str:
        return RunHeader(generation=current_generation()).step_id(self.invocation_id, activity_id)

    def _fail_step_on_error(self, handle: asyncio.Future[Any], name: str, activity_id: str) -> None:
        """Once the workflow has been told of a failure, no late result may contradict it."""

        def on_done(_: object) -> None:
            error = None if handle.cancelled() else handle.exception()
            if not isinstance(error, ActivityError) or run_of_workflow() is not self:
                return
            if not (is_run_cancelled(error) or is_cancelled_exception(error)):
                rank = attempt_rank(workflow.now())
                failing = payloads.FailStepInput(self.ref, self._step_id(activity_id), rank)
                self._failing_steps.append(run_locally(payloads.FAIL_STEP, failing))

        if name not in self._keyed_activities and activity_id not in self._tool_activities:
            handle.add_done_callback(on_done)
