"""Moving a run on when no workflow of its own will. Any process may do this, at any time."""

import time
from contextlib import suppress
from uuid import uuid4

from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode

from stepwire.errors import Refused
from stepwire.fold.state import RunState
from stepwire.sessions.agent.invocation import final_answer, plan
from stepwire.sessions.agent.lifecycle import end_run
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Answer, RunReason
from stepwire_temporal.runs.failures import describe
from stepwire_temporal.runs.starter import RPC_TIMEOUT, WorkflowStarter

Ending = tuple[RunReason, str | None]

_FORGOTTEN_AFTER_MS = 3_600_000
_EXPIRED = "Nobody answered in time, so the request expired."
_ENDINGS: dict[WorkflowExecutionStatus | None, Ending] = {
    WorkflowExecutionStatus.COMPLETED: ("error", "The workflow finished and left the run open."),
    WorkflowExecutionStatus.CANCELED: ("cancelled", None),
    WorkflowExecutionStatus.TERMINATED: ("error", "The workflow was terminated."),
    WorkflowExecutionStatus.TIMED_OUT: ("error", "The workflow timed out."),
}


async def cancel_workflow(temporal: Client, invocation_id: str | None) -> None:
    """Wake a workflow that no activity can tell. If this fails, the log still stops it."""
    with suppress(RPCError):
        handle = temporal.get_workflow_handle(invocation_id or "")
        await handle.cancel(rpc_timeout=RPC_TIMEOUT)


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


async def recover_run(starter: WorkflowStarter, feed: SavedFeed, run_id: str) -> None:
    """End a run whose workflow is gone, or settle a suspension whose fate is known."""
    if (state := feed.conversation.state.runs.get(run_id)) is None:
        return
    run = AgentRun(feed, run_id, state.invocations[-1])
    if state.suspension:
        await _recover_suspended(starter, run, state)
    elif ending := await ending_of(
        starter.temporal, run.invocation_id, run.record.openings[-1].timestamp
    ):
        await feed.refresh()  # it may have closed the run itself, just now
        if run.open_state and not run.open_state.suspension:
            await end_run(run, *ending)


async def _recover_suspended(starter: WorkflowStarter, run: AgentRun, state: RunState) -> None:
    feed = run.feed
    if seconds_to_expiry(state) == 0 and not state.cancelled:
        await settle_calls(run, state, _EXPIRED)
    answer = final_answer(feed.conversation, run.record)
    if answer and not state.cancelled:
        planned = plan(feed, answer)
        if await starter.launch(feed.name, planned):
            return
        if ending := await ending_of(starter.temporal, planned.invocation_id, answer.timestamp):
            await feed.refresh()
            await end_run(run, *ending)  # does nothing if the run did resume
    elif state.cancelled or feed.conversation.state.overtaken(state):
        await end_run(run, "cancelled")


def seconds_to_expiry(state: RunState) -> float | None:
    """How much longer a suspended run waits for its answers, if there is a limit."""
    if state.suspension and state.suspension.expires_at and not state.settled:
        return max(0.0, state.suspension.expires_at / 1000 - time.time())
    return None


async def settle_calls(run: AgentRun, state: RunState, reason: str) -> None:
    """Turn down each pending call. If a person's answer came first, that one counts."""
    for call_id, call in list(state.calls.items()):
        if call.pending:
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
