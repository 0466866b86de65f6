"""Moving a run on when no workflow of its own will. Any process may do this, at any time."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import uuid4

from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from stepwire.errors import Refused
from stepwire.fold.state import RunState
from stepwire.sessions.agent.invocation import Invocation, Plan, final_answer, plan
from stepwire.sessions.agent.lifecycle import end_run
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Answer, RunReason
from stepwire_temporal.runs.apps import app_of, current_app, find_workflow, memo_for
from stepwire_temporal.runs.failures import describe

Ending = tuple[RunReason, str | None]

_RPC_TIMEOUT = timedelta(seconds=5)
_WORKFLOW_TASK_TIMEOUT = timedelta(seconds=5)  # how long a dead worker can hold a workflow up
_FORGOTTEN_AFTER_MS = 3_600_000
_EXPIRED = "Nobody answered in time, so the request expired."
_ENDINGS: dict[WorkflowExecutionStatus | None, Ending] = {
    WorkflowExecutionStatus.COMPLETED: ("error", "The workflow finished and left the run open."),
    WorkflowExecutionStatus.CANCELED: ("cancelled", None),
    WorkflowExecutionStatus.TERMINATED: ("error", "The workflow was terminated."),
    WorkflowExecutionStatus.TIMED_OUT: ("error", "The workflow timed out."),
}


@dataclass(frozen=True)
class Upkeep:
    """Acts on what the log has already decided, so two callers never disagree."""

    temporal: Client
    workflow: str
    task_queue: str
    app: str | None = field(default_factory=current_app.get)

    async def launch(self, session_name: str, planned: Plan) -> bool:
        """Start the workflow for an input. False if that was done before."""
        if planned.trigger is None:
            return False
        owner = self if planned.run_id == planned.invocation_id else await self._owner_of(planned)
        try:
            await self.temporal.start_workflow(
                owner.workflow,
                Invocation(session_name, planned.trigger.event_id),
                id=planned.invocation_id,
                task_queue=owner.task_queue,
                memo=memo_for(owner.app),
                task_timeout=_WORKFLOW_TASK_TIMEOUT,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                rpc_timeout=_RPC_TIMEOUT,
            )
        except WorkflowAlreadyStartedError:
            return False
        return True

    async def _owner_of(self, planned: Plan) -> "Upkeep":
        """A suspended run carries on in the app that began it, whichever app hears its answer."""
        first = await find_workflow(self.temporal, planned.run_id, rpc_timeout=_RPC_TIMEOUT)
        if first is None or (app := await app_of(first)) in (None, self.app):
            return self
        return Upkeep(self.temporal, first.workflow_type, first.task_queue, app)

    async def cancel_workflow(self, invocation_id: str | None) -> None:
        """Wake a workflow that no activity can tell. If this fails, the log still stops it."""
        with suppress(RPCError):
            handle = self.temporal.get_workflow_handle(invocation_id or "")
            await handle.cancel(rpc_timeout=_RPC_TIMEOUT)

    async def ending_of(self, invocation_id: str | None, since: int) -> Ending | None:
        """How an invocation's run should end, if nothing continues its workflow."""
        handle = self.temporal.get_workflow_handle(invocation_id or "none")
        try:
            status = (await handle.describe(rpc_timeout=_RPC_TIMEOUT)).status
            if status == WorkflowExecutionStatus.FAILED:
                await handle.result(follow_runs=False, rpc_timeout=_RPC_TIMEOUT)
            return _ENDINGS.get(status)
        except WorkflowFailureError as failure:
            return "error", f"The workflow failed: {describe(failure.cause)}"
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        # Either it is past Temporal's retention, or its agent does not use Temporal.
        is_old = time.time() * 1000 - since > _FORGOTTEN_AFTER_MS
        return ("error", "The run's workflow no longer exists.") if is_old else None

    async def tend(self, feed: SavedFeed, run_id: str) -> None:
        """End a run whose workflow is gone, or settle a suspension whose fate is known."""
        if (state := feed.conversation.state.runs.get(run_id)) is None:
            return
        run = AgentRun(feed, run_id, state.invocations[-1])
        if state.suspension:
            await self._tend_suspended(run, state)
        elif ending := await self.ending_of(run.invocation_id, run.record.openings[-1].timestamp):
            await feed.refresh()  # it may have closed the run itself, just now
            if run.open_state and not run.open_state.suspension:
                await end_run(run, *ending)

    async def _tend_suspended(self, run: AgentRun, state: RunState) -> None:
        feed = run.feed
        if seconds_to_expiry(state) == 0 and not state.cancelled:
            await settle_calls(run, state, _EXPIRED)
        answer = final_answer(feed.conversation, run.record)
        if answer and not state.cancelled:
            planned = plan(feed, answer)
            if await self.launch(feed.name, planned):
                return
            if ending := await self.ending_of(planned.invocation_id, answer.timestamp):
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
