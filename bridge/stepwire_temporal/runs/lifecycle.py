"""The activities behind `open_run`. Each is safe to repeat."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any
from uuid import uuid4

from temporalio import activity

from stepwire.errors import Refused, RunClosed
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.session import AgentSession
from stepwire.sessions.agent.step import Step
from stepwire.wire.events import Answer, Cancel, StepStart
from stepwire_temporal.runs import payloads
from stepwire_temporal.runs.activity import adopted_run, worker_pool
from stepwire_temporal.runs.failures import final_errors
from stepwire_temporal.runs.payloads import OpenRunResult, RunRef
from stepwire_temporal.runs.recovery import (
    cancel_workflow,
    recover_run,
    seconds_to_expiry,
)
from stepwire_temporal.runs.starter import WorkflowStarter
from stepwire_temporal.telemetry import observe_closing

_TENDING_INTERVAL = 2.0
_INTERRUPT_GRACE = 0.3


@activity.defn(name=payloads.OPEN)
async def open_run_activity(opening: payloads.OpenRunInput) -> OpenRunResult:
    invocation = opening.invocation
    with final_errors():
        async with AgentSession(invocation.session_name) as session:
            run = session.create_run(invocation, invocation_id=activity.info().workflow_id)
            if opening.seal_rank:  # its start publishes nothing, so nothing else would catch up
                await run.refresh()
            try:
                await run.start()
            except Refused as refusal:
                if stopped := _stopped_unstarted(run, invocation.input_event_id):
                    return OpenRunResult(stopped, cancelled=True)
                raise RunClosed(str(refusal)) from None
            if opening.seal_rank:
                for attempt in run.record.active_attempts:
                    await _fail_step(run, attempt.start.step_id, opening.seal_rank)
            return OpenRunResult(
                RunRef(session.name, run.id, run.invocation_id),
                cancelled=run.abort_signal.aborted,
                resumed=len(run.record.openings) > 1,
                caller=run.caller,
                approved_calls=run.approved_calls,
                must_wait=bool(_earlier_runs(run)),
                retries=run.retries,
            )


def _stopped_unstarted(run: AgentRun, event_id: str) -> RunRef | None:
    """The input's run, if a gateway ended it for a Stop before this workflow did any of it."""
    feed = run.feed
    conversation, event = feed.conversation, feed.conversation.received[event_id].event
    run_id = conversation.state.answered_run(event) if isinstance(event, Answer) else run.id
    record = conversation.runs_by_id.get(run_id)
    if record is None or record.status != "cancelled":
        return None
    workers = {attempts[0].start.invocation_id for attempts in record.steps.values()}
    if activity.info().workflow_id in workers:
        return None
    return RunRef(feed.name, record.id, record.invocation_id or "")


@activity.defn(name=payloads.WAIT)
async def wait_for_turn(waiting: payloads.WaitInput) -> str:
    """Returns `go` once every earlier run has ended, or else `busy` or `cancelled`."""
    async with adopted_run(waiting.ref) as run:
        starter = _starter()
        feed = run.feed
        while (earlier := _earlier_runs(run)) and not run.abort_signal.aborted:
            for run_id in earlier:
                await recover_run(starter, feed, run_id)
            earlier = _earlier_runs(run)
            if earlier and waiting.overlap == "reject":
                return "busy"
            if waiting.overlap == "interrupt":
                await asyncio.gather(*(_interrupt(starter, run, other) for other in earlier))
            await _change_in(run, earlier)
        return "cancelled" if run.abort_signal.aborted else "go"


async def _change_in(run: AgentRun, earlier: dict[str, bool]) -> None:
    def has_changed() -> bool:
        return not earlier or _earlier_runs(run) != earlier or run.abort_signal.aborted

    await run.feed.until(has_changed, _TENDING_INTERVAL)


def _earlier_runs(run: AgentRun) -> dict[str, bool]:
    """The open runs that are ahead of this one, and whether each is suspended."""
    runs, own = run.feed.conversation.state.runs, run.open_state
    return {
        run_id: state.suspension is not None
        for run_id, state in runs.items()
        if own and state.queued_at < own.queued_at
    }


async def _interrupt(starter: WorkflowStarter, run: AgentRun, run_id: str) -> None:
    feed = run.feed
    await feed.publish(Cancel(event_id=str(uuid4()), run_id=run_id))
    if not await feed.until(lambda: run_id not in feed.conversation.state.runs, _INTERRUPT_GRACE):
        await cancel_workflow(starter.temporal, feed.conversation.runs_by_id[run_id].invocation_id)


@activity.defn(name=payloads.FAIL_STEP)
async def fail_step(sealing: payloads.FailStepInput) -> None:
    await _end_if_lost(sealing.ref)
    async with adopted_run(sealing.ref) as run:
        await _fail_step(run, sealing.step_id, sealing.rank)


async def _fail_step(run: AgentRun, step_id: str, rank: str) -> None:
    step = Step(run, run.event(StepStart, step_id=step_id, rank=rank, seal=True))
    with suppress(Refused):  # it is sealed already, or the run is over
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
async def close_run(closing: payloads.CloseRunInput) -> None:
    if closing.ending != "cancelled":  # a stopped run's session may have been deleted since
        await _end_if_lost(closing.ref)
    async with adopted_run(closing.ref) as run:
        await run.refresh()  # another worker may have run the last step
        if closing.ending == "suspend" or (closing.ending == "complete" and run.needs_input):
            seconds = closing.expiry_seconds
            await run.suspend(expires_in=timedelta(seconds=seconds) if seconds else None)
        else:
            await run.end(closing.ending, error=closing.error)
        observe_closing(run)


async def _end_if_lost(ref: RunRef) -> None:
    with final_errors():
        async with worker_pool().feed(ref.session_name) as feed:
            await feed.end_if_lost(ref.run_id, ref.invocation_id)


@activity.defn(name=payloads.RECOVER)
async def recover(guarded: payloads.GuardInput) -> float:
    """Returns the seconds after which to come back, or 0 if there is no need."""
    async with adopted_run(guarded.ref) as run:
        if run.open_state:
            await recover_run(_starter(guarded.workflow), run.feed, run.id)
        if not await run.feed.save():
            return _TENDING_INTERVAL * 15  # in case this worker does not outlive the outage
        seconds = seconds_to_expiry(run.open_state) if run.open_state else None
        return 0 if seconds is None else seconds + 0.01


def _starter(workflow: str | None = None) -> WorkflowStarter:
    info = activity.info()
    return WorkflowStarter(activity.client(), workflow or info.workflow_type or "", info.task_queue)


ACTIVITIES: list[Callable[..., Any]] = [
    open_run_activity,
    wait_for_turn,
    fail_step,
    report_tool_failure,
    close_run,
    recover,
]
