"""In the workflow: a model's calls become activities, and child workflows."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from temporalio import workflow
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import (
    WorkflowAlreadyStartedError,
)

from stepwire.sessions.agent.step import ToolCall
from stepwire_temporal.agent import contracts
from stepwire_temporal.agent.children.names import supervisor_id
from stepwire_temporal.agent.children.tether import ChildSupervisorWorkflow, Delegation
from stepwire_temporal.agent.contracts import (
    Admission,
    AgentInput,
    Policy,
    RemainingBudget,
    for_role,
)
from stepwire_temporal.runs.scope import WorkflowRun, run_locally, uninterrupted
from stepwire_temporal.runs.watching import long_wait_options


class Dispatcher:
    def __init__(self, run: WorkflowRun, policy: Policy, role: str) -> None:
        self._run = run
        self._policy = policy
        self._role = role
        self._heartbeat_timeout = policy.any_tool.heartbeat_timeout

    async def call(self, calls: Sequence[ToolCall]) -> None:
        """Run the calls in parallel, until each has its result in the log."""
        delegated = [call for call in calls if call.name in self._policy.delegates]
        if delegated:
            await uninterrupted(self._start_children(delegated))  # no card without its child
        await asyncio.gather(
            *(
                self._run.execute_tool(
                    contracts.AWAIT_CHILD, call, **long_wait_options(self._heartbeat_timeout)
                )
                if call in delegated
                else self.call_directly(call)
                for call in calls
            )
        )

    async def call_directly(self, call: ToolCall) -> None:
        policy = self._policy.special_tools.get(call.name, self._policy.any_tool)
        await self._run.execute_tool(for_role(contracts.TOOL, self._role), call, **policy.options())

    async def _start_children(self, calls: list[ToolCall]) -> None:
        policy = self._policy
        background = [name for name, delegate in policy.delegates.items() if delegate.background]
        admission = Admission(calls, background, policy.max_children)
        sessions = await run_locally(contracts.RESERVE_CHILDREN, admission, dict[str, str])
        await asyncio.gather(
            *(self._start_child(call, sessions[call.id]) for call in calls if call.id in sessions)
        )

    async def _start_child(self, call: ToolCall, session_name: str) -> None:
        delegate, ref = self._policy.delegates[call.name], self._run._ref
        deadline = delegate.seconds and workflow.time() + delegate.seconds
        assignment = AgentInput(
            session_name,
            "",
            role=f"{self._role}.{call.name}" if delegate.is_agent else self._role,
            tool=None if delegate.is_agent else call.name,
            allowance=RemainingBudget(delegate.steps, delegate.tokens, deadline),
        )
        with suppress(WorkflowAlreadyStartedError):  # after a reset
            await workflow.start_child_workflow(
                ChildSupervisorWorkflow.run,
                Delegation(
                    ref.session_name, ref.run_id, call.id, assignment, self._heartbeat_timeout
                ),
                id=supervisor_id(session_name),
                task_queue=delegate.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            )
