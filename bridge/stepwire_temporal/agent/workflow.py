"""The agent's loop. It carries ids: every word is in the channel."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ActivityError, is_cancelled_exception

from stepwire.sessions.invocation import Invocation
from stepwire.sessions.step import ToolCall
from stepwire_temporal.agent import contracts
from stepwire_temporal.agent.contracts import Inference, Policy, ToolFailure
from stepwire_temporal.runs.contracts import attempt_rank
from stepwire_temporal.runs.failures import describe, is_run_cancelled
from stepwire_temporal.runs.scope import WorkflowRun, open_run, run_locally, uninterrupted


@workflow.defn(name="stepwire.agent")
class AgentWorkflow:
    """One invocation: from a message, or from the answers to a suspension, to the next rest."""

    @workflow.run
    async def run(self, invocation: Invocation) -> None:
        policy = self._policy = await uninterrupted(run_locally(contracts.POLICY, None, Policy))
        expiry = timedelta(seconds=policy.expiry_seconds) if policy.expiry_seconds else None
        async with open_run(invocation, overlap=policy.overlap, approval_expiry=expiry) as run:
            run._self_sealing.add(contracts.TOOL)
            await self._call_tools(run, run.approved_calls)
            go_on = True
            while go_on:
                inference: Inference = await workflow.execute_activity(
                    contracts.INFER, result_type=Inference, **policy.inference.options()
                )
                await self._call_tools(run, inference.outcome.calls)
                go_on = inference.go_on

    async def _call_tools(self, run: WorkflowRun, calls: Sequence[ToolCall]) -> None:
        await asyncio.gather(*(self._call_tool(run, call) for call in calls))

    async def _call_tool(self, run: WorkflowRun, call: ToolCall) -> None:
        policy = self._policy.special_tools.get(call.name, self._policy.any_tool)
        activity_id = run._admit_activity()
        try:
            await workflow.execute_activity(
                contracts.TOOL, call, activity_id=activity_id, summary=call.name, **policy.options()
            )
        except ActivityError as error:
            if is_run_cancelled(error) or is_cancelled_exception(error):
                raise
            # Takes the step over, which also shuts out a late result.
            rank = attempt_rank(workflow.now())
            failure = ToolFailure(call.id, run._step_id(activity_id), rank, describe(error))
            await run_locally(contracts.TOOL_FAILED, failure)
