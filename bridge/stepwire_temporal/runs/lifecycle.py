"""The activities behind `open_run`. Each is safe to repeat."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity

from stepwire.errors import Refused, RunClosed, StepwireError
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.session import session_about
from stepwire.sessions.agent.step import Step
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Answer, StepStart
from stepwire.wire.identity import root_session
from stepwire_temporal.runs import payloads
from stepwire_temporal.runs.activity import adopted_run, worker_runtime
from stepwire_temporal.runs.failures import final_errors
from stepwire_temporal.runs.hooks import require_worker_hooks, worker_hooks
from stepwire_temporal.runs.inbox import update_inbox
from stepwire_temporal.runs.payloads import OpenRunResult, RunRef
from stepwire_temporal.runs.recovery import (
    RECOVERY_INTERVAL,
    cancel_run,
    go_ahead,
    recover_run,
    seconds_to_expiry,
)
from stepwire_temporal.runs.screening import Screen
from stepwire_temporal.runs.starter import WorkflowStarter
from stepwire_temporal.runs.waiting import runs_ahead, runs_passed, wake, wake_next, wake_waiters
from stepwire_temporal.telemetry import observe_closing

_SAVE_RETRY_SECONDS = 30


@activity.defn(name=payloads.OPEN)
async def open_run_activity(opening: payloads.OpenRunInput) -> OpenRunResult:
    invocation = opening.invocation
    with final_errors():
        if opening.has_hooks:
            require_worker_hooks()
        async with session_about(invocation.session_name, [invocation.input_event_id]) as session:
            run = session.create_run(invocation, invocation_id=activity.info().workflow_id)
            if opening.seal_rank:  # its start publishes nothing, so nothing else would catch up
                await run.refresh()
            try:
                await run.start()
            except Refused as refusal:
                if stopped := _stopped_unstarted(run, opening):
                    await _watch(run.feed, stopped.run_id)
                    return OpenRunResult(stopped, cancelled=True)
                raise RunClosed(str(refusal)) from None
            await _watch(run.feed, run.id)
            if opening.seal_rank:
                for attempt in run.record.active_attempts:
                    await _fail_step(run, attempt.start.step_id, opening.seal_rank)
            if resumed := len(run.record.openings) > 1:
                await wake_waiters(activity.client(), run.feed)
            return OpenRunResult(
                RunRef(session.name, run.id, run.invocation_id),
                cancelled=run.abort_signal.aborted,
                resumed=resumed,
                caller=run.caller,
                approved_calls=run.approved_calls,
                must_wait=bool(runs_ahead(run) or runs_passed(run)),
                retries=run.retries,
            )


async def _watch(feed: SavedFeed, run_id: str) -> None:
    if _is_watched(feed):
        await _starter().watch(feed.name, feed.conversation.runs_by_id[run_id])


def _is_watched(feed: SavedFeed) -> bool:
    """Of the hooks that a run's hooks workflow calls, a child has only `on_usage`."""
    hooks = worker_hooks()
    return hooks.watches_runs if root_session(feed.name) == feed.name else bool(hooks.on_usage)


def _stopped_unstarted(run: AgentRun, opening: payloads.OpenRunInput) -> RunRef | None:
    """The input's run, if a gateway ended it for a Stop before this execution did any of it."""
    feed, event_id = run.feed, opening.invocation.input_event_id
    conversation, event = feed.conversation, feed.conversation.received[event_id].event
    run_id = conversation.state.answered_run(event) if isinstance(event, Answer) else run.id
    record = conversation.runs_by_id.get(run_id)
    if record is None or record.status != "cancelled":
        return None
    workers = {attempts[0].start.invocation_id for attempts in record.steps.values()}
    is_first_execution = not opening.seal_rank  # or else those steps are an earlier one's
    if is_first_execution and activity.info().workflow_id in workers:
        return None
    return RunRef(feed.name, record.id, record.invocation_id or "")


@activity.defn(name=payloads.CHECK_TURN)
async def check_turn(waiting: payloads.WaitInput) -> str | None:
    """`go` if every earlier run has ended, `busy`, `cancelled`, or None if the run must wait."""
    async with adopted_run(waiting.ref) as run:
        await run.refresh()
        if on_input := worker_hooks().on_input:  # a refused message must disturb no other run
            await Screen(run, on_input).check_question()
        temporal, feed = activity.client(), run.feed
        runs = feed.conversation.state.runs
        # An approver's decision is no message: it interrupts nothing, and is never turned away.
        overlap = "queue" if run.open_state and run.open_state.requeued else waiting.overlap
        while (ahead := runs_ahead(run)) and not run.abort_signal.aborted:
            await recover_run(temporal, feed, ahead[0], _starter(), is_in_the_way=True)
            if overlap == "interrupt" and ahead[0] in runs_ahead(run):
                in_the_way = [each for each in runs_ahead(run) if not runs[each].requeued]
                await asyncio.gather(*map(partial(cancel_run, temporal, feed), in_the_way))
            if ahead[0] in runs_ahead(run):
                return "busy" if overlap == "reject" else None
        if run.abort_signal.aborted:
            return "cancelled"
        await go_ahead(temporal, run, _starter())
        return "go"


@activity.defn(name=payloads.WAIT)
async def wait_for_turn(waiting: payloads.WaitInput) -> str:
    """`check_turn` until it has a verdict, for histories that scheduled this in its place."""
    async with adopted_run(waiting.ref) as run:
        while not (verdict := await check_turn(waiting)):
            await run.until(
                lambda: run.abort_signal.aborted or not runs_ahead(run), within=RECOVERY_INTERVAL
            )
        return verdict


@activity.defn(name=payloads.FAIL_STEP)
async def fail_step(failing: payloads.FailStepInput) -> None:
    await _end_if_lost(failing.ref)
    async with adopted_run(failing.ref) as run:
        await _fail_step(run, failing.step_id, failing.rank)


async def _fail_step(run: AgentRun, step_id: str, rank: str) -> None:
    step = Step(run, run.event(StepStart, step_id=step_id, rank=rank, seal=True))
    with suppress(Refused):  # it has failed already, or the run is over
        await step.start()
        await step.end("failed")


@activity.defn(name=payloads.TOOL_FAILED)
async def report_tool_failure(failure: payloads.ToolFailure) -> None:
    """Tell the model, unless the tool's result reached the log before its worker died."""
    async with adopted_run() as run:
        # A retry of this activity has to outrank its own earlier attempt too.
        rank = f"{failure.rank}.{time.time_ns()}"
        step = run.create_step(failure.step_id, rank=rank, call_id=failure.call_id)
        with suppress(Refused):  # the run is over, which the next step will report
            async with step:
                await step.send(
                    {
                        "type": "tool-output-error",
                        "toolCallId": failure.call_id,
                        "errorText": failure.message,
                    }
                )


@activity.defn(name=payloads.CLOSE)
async def close_run(closing: payloads.CloseRunInput) -> bool:
    """Returns True if the run has no guard, and nothing is left for one to do."""
    if closing.ending != "cancelled":  # a stopped run's session may have been deleted since
        await _end_if_lost(closing.ref)
    async with adopted_run(closing.ref) as run:
        await run.refresh()  # another worker may have run the last step
        if closing.ending == "suspend" or (closing.ending == "complete" and run.needs_input):
            await update_inbox(run)  # first, so that whoever sees the request finds it listed
            seconds = closing.expiry_seconds
            await run.suspend(expires_in=timedelta(seconds=seconds) if seconds else None)
        else:
            await run.end(closing.ending, error=closing.error)
        observe_closing(run)
        await wake_next(activity.client(), run)
        if _is_watched(run.feed):
            await wake(activity.client(), payloads.hooks_workflow_id(run.record.first_id))
        if closing.is_unguarded and run.open_state is None:
            with suppress(StepwireError):  # `recover` meets it again, without failing the close
                return await _settle(run)
        return False


async def _end_if_lost(ref: RunRef) -> None:
    with final_errors():
        async with worker_runtime().feed(ref.session_name, about=[ref.run_id]) as feed:
            await feed.end_if_lost(ref.run_id, ref.invocation_id)


@activity.defn(name=payloads.RECOVER)
async def recover(guarded: payloads.GuardInput) -> float:
    """The guard's look at its run. Returns the seconds after which to look again, or 0."""
    async with adopted_run(guarded.ref) as run:
        if run.open_state:
            await recover_run(activity.client(), run.feed, run.id, _starter(guarded.workflow))
        if not await _settle(run):
            return _SAVE_RETRY_SECONDS  # in case this worker does not outlive the outage
        seconds = seconds_to_expiry(run.open_state) if run.open_state else None
        return 0 if seconds is None else seconds + 0.01


async def _settle(run: AgentRun) -> bool:
    """Wake what waits for a closed run, and bring the ledger up to date. False if that is out."""
    await wake_waiters(activity.client(), run.feed)
    return await run.feed.save() and await update_inbox(run)


def _starter(workflow: str | None = None) -> WorkflowStarter:
    info = activity.info()
    return WorkflowStarter(activity.client(), workflow or info.workflow_type or "", info.task_queue)


ACTIVITIES: list[Callable[..., Any]] = [
    open_run_activity,
    check_turn,
    wait_for_turn,
    fail_step,
    report_tool_failure,
    close_run,
    recover,
]
