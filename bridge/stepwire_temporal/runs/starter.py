"""Starting the workflow that an input calls for."""

from dataclasses import dataclass, field
from datetime import timedelta

from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from stepwire.sessions.agent.invocation import Invocation, Plan
from stepwire_temporal.runs.apps import app_of, current_app, find_workflow, memo_for

RPC_TIMEOUT = timedelta(seconds=5)
_WORKFLOW_TASK_TIMEOUT = timedelta(seconds=5)  # how long a dead worker can hold a workflow up


@dataclass(frozen=True)
class WorkflowStarter:
    """Starts an app's workflows. Their ids come from the log, so two callers never disagree."""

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
                rpc_timeout=RPC_TIMEOUT,
            )
        except WorkflowAlreadyStartedError:
            return False
        return True

    async def _owner_of(self, planned: Plan) -> "WorkflowStarter":
        """A suspended run carries on in the app that began it, whichever app hears its answer."""
        first = await find_workflow(self.temporal, planned.run_id, rpc_timeout=RPC_TIMEOUT)
        if first is None or (app := await app_of(first)) in (None, self.app):
            return self
        return WorkflowStarter(self.temporal, first.workflow_type, first.task_queue, app)
