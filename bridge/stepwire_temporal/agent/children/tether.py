"""The workflow that ties a child to its parent's run, rather than to its parent's workflow."""

from contextlib import suppress
from dataclasses import dataclass, replace

from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError

from stepwire_temporal.agent import contracts
from stepwire_temporal.agent.children.names import child_run_id
from stepwire_temporal.agent.contracts import AgentInput
from stepwire_temporal.runs.scope import run_locally
from stepwire_temporal.runs.watching import long_wait_options

SEND_TASK = "stepwire.child.brief"
SUPERVISE_CHILD = "stepwire.child.attend"


@dataclass(frozen=True)
class Delegation:
    parent_session: str
    parent_run_id: str
    call_id: str
    assignment: AgentInput
    """The child's, but for its input, which is not published yet."""
    heartbeat_timeout: float


@workflow.defn(name="stepwire.tether")
class ChildSupervisorWorkflow:
    """It is apart from the child so that the parent hears even of a child that is terminated."""

    @workflow.run
    async def run(self, delegation: Delegation) -> None:
        event_id = await run_locally(SEND_TASK, delegation, str)
        assignment = replace(delegation.assignment, input_event_id=event_id)
        child = await workflow.start_child_workflow(
            contracts.WORKFLOW,
            assignment,
            id=child_run_id(assignment.session_name),
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        )
        await workflow.execute_activity(
            SUPERVISE_CHILD, delegation, **long_wait_options(delegation.heartbeat_timeout)
        )
        with suppress(ChildWorkflowError):  # its card tells of that
            await child
