"""Recovery: moving a run on when no workflow of its own will.

Any process may do this, at any time and any number of times. The triggers are a run's guard, a
gateway's watcher, and whatever waits for the run.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from uuid import uuid4

from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode

from stepwire.errors import Refused, RunClosed, StepwireError
from stepwire.fold.state import RunState
from stepwire.sessions.agent.invocation import Invocation, Plan, final_answer, plan
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.session import session_about
from stepwire.sessions.feeds.runtime import Runtime
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Answer, Cancel, RunReason
from stepwire_temporal.runs.failures import describe
from stepwire_temporal.runs.hooks import worker_hooks
from stepwire_temporal.runs.payloads import GUARD_WORKFLOW, STOPPED
from stepwire_temporal.runs.starter import RPC_TIMEOUT, WorkflowStarter
from stepwire_temporal.runs.waiting import (
    runs_ahead,
    runs_passed,
    waiters_of,
    wake,
    wake_next,
    wake_waiters,
)

log = logging.getLogger(__name__)

Ending = tuple[RunReason, str | None]

RECOVERY_INTERVAL = 3.0
"""The seconds between a process's looks at something that may be stuck."""

_STOP_GRACE = 0.35
"""How long a run has to stop by itself: first unprompted, and then once Temporal was told."""
_FORGOTTEN_AFTER_MS = 3_600_000
_EXPIRED = "Nobody answered in time, so the request expired."
_PASSED_OVER = "A newer message closed the request."
_ENDINGS: dict[WorkflowExecutionStatus | None, Ending] = {
    WorkflowExecutionStatus.COMPLETED: ("error", "The workflow finished and left the run open."),
    WorkflowExecutionStatus.CANCELED: ("cancelled", None),
    WorkflowExecutionStatus.TERMINATED: ("error", "The workflow was terminated."),
    WorkflowExecutionStatus.TIMED_OUT: ("error", "The workflow timed out."),
}


async def recover_run(
    temporal: Client,
    feed: SavedFeed,
    run_id: str,
    starter: WorkflowStarter | None = None,
    *,
    is_in_the_way: bool = False,
) -> None:
    """End a run that was cancelled or whose workflow is gone, or settle its suspension.

    Args:
        starter: With one, a suspended run that has all its answers is resumed.
        is_in_the_way: Whether a later run asks, so as to take its turn. With `on_input`, only that
            closes a request for a newer message, since the hook may yet refuse the message.
    """
    record = feed.conversation.runs_by_id.get(run_id)  # a fork goes on under a new id
    if record is None or (state := feed.conversation.state.runs.get(record.id)) is None:
        return
    run = AgentRun(feed, record.id, state.invocations[-1])
    if state.suspension:
        may_close = is_in_the_way or not (starter.hooks if starter else worker_hooks()).on_input
        await _recover_suspended(temporal, run, state, starter, may_close)
    elif state.cancelled:
        await _recover_cancelled(temporal, run)
    elif ending := await ending_of(temporal, run.invocation_id, record.openings[-1].timestamp):
        await feed.refresh()  # it may have closed the run itself, just now
        if run.open_state and not run.open_state.suspension:
            await _end(temporal, run, ending)


async def recover_input(starter: WorkflowStarter, feed: SavedFeed, launched: Plan) -> None:
    """Give an accepted message its ending, if it is stopped or lost before any worker opens it."""
    if (trigger := launched.trigger) is None:
        return
    temporal = starter.temporal
    ending: Ending | None = ("cancelled", None)
    if not is_cancelled_early(feed, launched):
        ending = await ending_of(temporal, launched.invocation_id, trigger.timestamp)
    if ending:
        async with session_about(feed.name, [trigger.event_id]) as session:
            run = session.create_run(Invocation(feed.name, trigger.event_id))
            with suppress(RunClosed):
                await run.start()
                await _end(temporal, run, ending)
                await starter.watch(feed.name, run.record)


def is_cancelled_early(feed: SavedFeed, launched: Plan) -> bool:
    names = (launched.run_id, launched.trigger and launched.trigger.message_id)
    return not feed.conversation.state.early_cancels.isdisjoint(names)


async def wait_recovering(
    feed: SavedFeed, condition: Callable[[], object], recover: Callable[[], Awaitable[object]]
) -> None:
    """Wait for the session to meet `condition`, and call `recover` at intervals until it does."""
    while not await feed.until(condition, RECOVERY_INTERVAL):
        await recover()


async def cancel_run(temporal: Client, feed: SavedFeed, run_id: str) -> None:
    """Cancel a run as a client would, and see that it ends. It need not have started."""
    await feed.publish(Cancel(event_id=str(uuid4()), run_id=run_id))
    await recover_run(temporal, feed, run_id)


async def go_ahead(temporal: Client, run: AgentRun, starter: WorkflowStarter) -> None:
    """As a run takes its turn: close all that earlier runs wait for, but an approver's decision.

    That ends too if an edit or a regeneration has left its call behind, or it could be made twice.
    """
    feed = run.feed
    for run_id in runs_passed(run):
        record = feed.conversation.runs_by_id[run_id]
        if record not in feed.conversation.tree.runs(through=run.record):
            await cancel_run(temporal, feed, run_id)
        elif (state := feed.conversation.state.runs.get(run_id)) and state.suspension:
            passed = AgentRun(feed, run_id, record.invocation_id)
            await settle_calls(passed, state, _PASSED_OVER, spare_approvers=True)
            await recover_run(temporal, feed, run_id, starter)


async def sweep_waiters(temporal: Client, runtime: Runtime) -> None:
    """For as long as a worker runs: wake the waiters whom nobody could signal.

    A process with no Temporal client can end a run or delete a session. Either shows in the
    ledger, so one query finds them all, and a session in which nothing happens is never opened.
    """
    while True:
        await asyncio.sleep(RECOVERY_INTERVAL)
        with suppress(StepwireError):  # the ledger is out
            for session_name in await runtime.ledger.records.outdated(waiters_of(temporal)):
                try:
                    async with runtime.feed(session_name, about=()) as feed:
                        await feed.refresh()
                        await wake_waiters(temporal, feed)
                except StepwireError as error:
                    log.warning("Could not wake what waits on session %s: %s", session_name, error)


async def ending_of(temporal: Client, invocation_id: str | None, since: int) -> Ending | None:
    """How an invocation's run should end, if nothing continues its workflow."""
    handle = temporal.get_workflow_handle(invocation_id or "none")
    try:
        status = (await handle.describe(rpc_timeout=RPC_TIMEOUT)).status
        if status == WorkflowExecutionStatus.FAILED:
            await handle.result(follow_runs=False, rpc_timeout=RPC_TIMEOUT)
        return _ENDINGS.get(status)
    except WorkflowFailureError as failure:
        return "error", f"The workflow failed: {describe(failure.cause)}"
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
    # Either it is past Temporal's retention, or its agent does not use Temporal.
    is_old = time.time() * 1000 - since > _FORGOTTEN_AFTER_MS
    return ("error", "The run's workflow no longer exists.") if is_old else None


def seconds_to_expiry(state: RunState) -> float | None:
    """How much longer a suspended run waits for its answers, if there is a limit."""
    if state.suspension and state.suspension.expires_at and not state.settled:
        return max(0.0, state.suspension.expires_at / 1000 - time.time())
    return None


async def settle_calls(
    run: AgentRun, state: RunState, reason: str, *, spare_approvers: bool = False
) -> None:
    """Turn down each pending call. If a person's answer came first, that one counts."""
    for call_id, call in list(state.calls.items()):
        if call.pending and not (spare_approvers and call.approver):
            answer = Answer(
                event_id=str(uuid4()),
                message_id=call.message_id,
                run_id=run.id,
                call_id=call_id,
                decision="denied" if call.asked else "error",
                value=reason,
            )
            with suppress(Refused):
                await run.feed.publish(answer)


async def _recover_suspended(
    temporal: Client,
    run: AgentRun,
    state: RunState,
    starter: WorkflowStarter | None,
    may_close: bool,
) -> None:
    feed = run.feed
    if seconds_to_expiry(state) == 0 and not state.cancelled:
        await settle_calls(run, state, _EXPIRED)
    answer = final_answer(feed.conversation, run.record)
    if answer and not state.cancelled:
        planned = plan(feed, answer)
        if starter is None or await starter.launch(feed.name, planned):
            return
        if ending := await ending_of(temporal, planned.invocation_id, answer.timestamp):
            await feed.refresh()
            await _end(temporal, run, ending)  # does nothing if the run did resume
    elif state.cancelled or (may_close and feed.conversation.state.overtaken(state)):
        await _end(temporal, run, ("cancelled", None))


async def _recover_cancelled(temporal: Client, run: AgentRun) -> None:
    """A running activity hears a cancel by itself. Failing that, the workflow does; or else we."""

    async def has_ended() -> bool:
        return await run.until(lambda: run.open_state is None, within=_STOP_GRACE)

    async def end_if_still_open() -> None:
        if not await has_ended():
            await _end(temporal, run, ("cancelled", None))

    async def escalate() -> None:
        if not await has_ended():
            await asyncio.gather(_stop_workflow(temporal, run.invocation_id), end_if_still_open())

    # A queued run has no activity. Neither call to Temporal may hold up the ending.
    waking = [wake(temporal, run.invocation_id)] if runs_ahead(run) else []
    await asyncio.gather(escalate(), *waking)


async def _stop_workflow(temporal: Client, workflow_id: str) -> None:
    """Have a workflow leave `open_run`'s block, or cancel one that is known to have no such block.

    `open_run` starts a guard, which Temporal lists once the task that opened the run is complete.
    """
    handle, may_listen = temporal.get_workflow_handle(workflow_id), True
    with suppress(RPCError):
        found = (await handle.describe(rpc_timeout=RPC_TIMEOUT)).raw_description
        children = {child.workflow_type_name for child in found.pending_children}
        may_listen = GUARD_WORKFLOW in children or found.HasField("pending_workflow_task")
    with suppress(RPCError):  # the log still stops it
        if may_listen:
            await handle.signal(STOPPED, rpc_timeout=RPC_TIMEOUT)
        else:
            await handle.cancel(rpc_timeout=RPC_TIMEOUT)


async def _end(temporal: Client, run: AgentRun, ending: Ending) -> None:
    reason, error = ending
    await run.end(reason, error=error)
    await asyncio.gather(wake_next(temporal, run), wake_waiters(temporal, run.feed))
