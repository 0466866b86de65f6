"""The loop's workflow. It carries ids: every word is in the channel or the ledger."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from itertools import groupby
from typing import Any

from temporalio import workflow
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    WorkflowAlreadyStartedError,
    is_cancelled_exception,
)

from stepwire.sessions.agent.invocation import Invocation
from stepwire.sessions.agent.step import ToolCall
from stepwire.wire.identity import CHILD_PREFIX
from stepwire_temporal.loop import payloads
from stepwire_temporal.loop.children import ONLY_CALL, supervisor_id
from stepwire_temporal.loop.payloads import (
    Admission,
    AgentInput,
    Beginning,
    Findings,
    Inference,
    InferInput,
    Policy,
    RemainingBudget,
    SharedBudget,
    StopRequest,
    for_role,
)
from stepwire_temporal.loop.supervisor import ChildSupervisorWorkflow, Delegation
from stepwire_temporal.runs.activity import long_wait_options
from stepwire_temporal.runs.failures import is_run_cancelled
from stepwire_temporal.runs.workflow import WorkflowRun, opening_of, run_locally, uninterrupted

_FINDINGS_SLACK = timedelta(seconds=2)


class Dispatcher:
    """Runs tool calls, as activities or as children."""

    def __init__(
        self, run: WorkflowRun, policy: Policy, role: str, budgets: list[SharedBudget]
    ) -> None:
        self._run = run
        self._policy = policy
        self._role = role
        self._budgets = budgets
        self._heartbeat_timeout = policy.any_tool.heartbeat_timeout
        self.tool_policies = dict(policy.special_tools)
        self.sequential_tools = set(policy.sequential_tools)
        self.has_unsettled_calls = run.resumed or bool(workflow.info().continued_run_id)
        """Whether a call may have no result. Only the log can tell, so the next step looks."""

    async def call(self, calls: Sequence[ToolCall]) -> None:
        """Run the calls until each has its result in the log or waits.

        They run in parallel, but a sequential one comes after those before it, and before the rest.
        """
        for is_alone, group in groupby(calls, lambda call: call.name in self.sequential_tools):
            for batch in [[call] for call in group] if is_alone else [[*group]]:
                await self._call_together(batch)

    async def _call_together(self, calls: Sequence[ToolCall]) -> None:
        delegated = [call for call in calls if call.name in self._policy.delegates]
        if delegated:
            await uninterrupted(self._start_children(delegated))  # no status without its child
        await asyncio.gather(
            *(self._await_child(c) if c in delegated else self.call_directly(c) for c in calls)
        )

    async def call_directly(self, call: ToolCall) -> bool:
        """Returns True if the call waits."""
        policy = self.tool_policies.get(call.name, self._policy.any_tool)
        name = for_role(payloads.TOOL, self._role)
        is_settled = await self._run.execute_tool(name, call, **policy.options())
        self.has_unsettled_calls |= not is_settled
        return is_settled is False  # None is a failure, which became its result

    async def _await_child(self, call: ToolCall) -> None:
        options = long_wait_options(self._heartbeat_timeout)
        if await self._run.execute_tool(payloads.AWAIT_CHILD, call, **options):
            self.has_unsettled_calls = True

    async def _start_children(self, calls: list[ToolCall]) -> None:
        policy = self._policy
        background = [name for name, delegate in policy.delegates.items() if delegate.background]
        admission = Admission(calls, background, policy.max_children)
        sessions = await run_locally(payloads.RESERVE_CHILDREN, admission, dict[str, str])
        await asyncio.gather(
            *(self._start_child(call, sessions[call.id]) for call in calls if call.id in sessions)
        )

    async def _start_child(self, call: ToolCall, session_name: str) -> None:
        delegate, ref = self._policy.delegates[call.name], self._run.ref
        deadline = delegate.seconds and workflow.time() + delegate.seconds
        own = SharedBudget(session_name, delegate.shared_steps, delegate.shared_tokens)
        shared = [*self._budgets, own] if own.steps or own.tokens else self._budgets
        assignment = AgentInput(
            session_name,
            "",
            role=f"{self._role}.{call.name}" if delegate.is_agent else self._role,
            tool=None if delegate.is_agent else call.name,
            allowance=RemainingBudget(delegate.steps, delegate.tokens, deadline, shared),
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


@workflow.defn(name=payloads.WORKFLOW, sandboxed=False)  # passed through, so a sandbox only costs
class AgentWorkflow:
    """One invocation: from a message, or from the answers to a suspension, to the next rest."""

    @workflow.init
    def __init__(self, assignment: AgentInput) -> None:
        self._assign(assignment)
        self._steers = list(assignment.steers)
        self._go_on = assignment.go_on
        self._stop: StopRequest | None = None
        self._leaving: str | None = None
        """Why it is too late for a request, once it is."""

    def _assign(self, assignment: AgentInput) -> None:
        self._role = assignment.role
        self._has_model = not assignment.tool
        self._left = assignment.allowance

    @workflow.update(name=payloads.STEER)
    def steer(self, message_id: str) -> None:
        self._steers.append(message_id)

    @steer.validator
    def _check_steer(self, message_id: str) -> None:
        if not self._has_model:
            raise ApplicationError(payloads.NO_MODEL)
        if self._stop:
            raise ApplicationError(payloads.STOPPING)
        if self._leaving not in (None, payloads.SUSPENDING):  # a resume reads it from the log
            raise ApplicationError(payloads.CONCLUDING)

    @workflow.update(name=payloads.STOP)
    def stop(self, request: StopRequest) -> None:
        self._stop = self._stop or request

    @stop.validator
    def _check_stop(self, request: StopRequest) -> None:
        if self._leaving and not self._stop:
            raise ApplicationError(self._leaving)

    @workflow.run
    async def run(self, assignment: AgentInput) -> Findings | None:
        is_child = assignment.session_name.startswith(CHILD_PREFIX)
        if is_child and not (assignment.role or assignment.tool):  # an answer has resumed it
            loading = run_locally(payloads.LOAD_ASSIGNMENT, assignment.session_name, AgentInput)
            saved = await uninterrupted(loading)
            assignment = replace(
                assignment, role=saved.role, tool=saved.tool, allowance=saved.allowance
            )
            self._assign(assignment)
        invocation = Invocation(assignment.session_name, assignment.input_event_id)
        begin = for_role(payloads.BEGIN, self._role)
        policy = await uninterrupted(run_locally(begin, opening_of(invocation), Beginning))
        self._policy: Policy = policy
        seconds = None if is_child else policy.expiry_seconds  # its calls expire in the root's run
        expiry = timedelta(seconds=seconds) if seconds else None
        async with WorkflowRun(
            invocation, policy.overlap, expiry, opened=policy.opened, may_defer_guard=True
        ) as run:
            self._tools = Dispatcher(run, policy, self._role, self._left.shared)
            work = (
                self._call_alone(run, assignment.tool) if assignment.tool else self._converse(run)
            )
            await self._until_stopped(work)
            if self._stop:
                return await self._conclude(run, self._stop)
            if self._leaving == payloads.SUSPENDING:
                if is_child:
                    await run_locally(
                        payloads.SAVE_ASSIGNMENT, replace(assignment, allowance=self._left)
                    )
                run.suspend()
            elif not self._leaving:
                workflow.continue_as_new(
                    replace(
                        assignment, allowance=self._left, steers=self._steers, go_on=self._go_on
                    )
                )
        return None

    async def _until_stopped(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        deadline = self._left.deadline
        try:
            await workflow.wait_condition(
                lambda: task.done() or self._stop is not None,
                timeout=deadline and max(deadline - workflow.time(), 0.001),
            )
            if not self._stop:
                task.result()
        except TimeoutError:
            self._run_out_of("time")
        except (Exception, asyncio.CancelledError):
            self._leaving = payloads.CONCLUDING
            raise
        finally:
            task.cancel()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _converse(self, run: WorkflowRun) -> None:
        """Returns with `_leaving` set, or else at a boundary at which to continue as new."""
        if not self._policy.lists_tools:  # or else the first inference names them, with policies
            await self._tools.call(run.approved_calls)
        while not self._stop:
            inference = await self._infer()
            if inference.spent:
                self._run_out_of(inference.spent)
                return
            await self._tools.call(inference.outcome.calls)
            self._go_on = inference.go_on
            if inference.needs_input:
                self._leaving = payloads.SUSPENDING
                return
            is_idle = not (self._go_on or self._steers)
            if is_idle and not inference.awaits_children:
                self._leaving = payloads.CONCLUDING  # no await since the look at `_steers`
                return
            if spent := self._left.spent:
                self._run_out_of(spent)
            elif is_idle:
                heartbeat = self._policy.inference.heartbeat_timeout
                await workflow.execute_activity(
                    payloads.AWAIT_ANY_CHILD, **long_wait_options(heartbeat)
                )
            if self._history_is_long():
                return

    async def _infer(self) -> Inference:
        steers, self._steers = self._steers, []
        check_calls, self._tools.has_unsettled_calls = self._tools.has_unsettled_calls, False
        inference: Inference = await workflow.execute_activity(
            for_role(payloads.INFER, self._role),
            InferInput(steers, not self._go_on, check_calls, self._left.shared),
            result_type=Inference,
            **self._policy.inference.options(),
        )
        self._tools.tool_policies |= inference.listed_tools
        self._tools.sequential_tools.update(inference.sequential_tools)
        if inference.tokens is not None:
            self._left = self._left.after_step(inference.tokens)
        return inference

    def _run_out_of(self, part: str) -> None:
        self._stop = self._stop or StopRequest(f"Its budget of {part} is spent.")

    def _history_is_long(self) -> bool:
        info, limit = workflow.info(), self._policy.max_history_events
        is_past_limit = limit is not None and info.get_current_history_length() >= limit
        return is_past_limit or info.is_continue_as_new_suggested()

    async def _call_alone(self, run: WorkflowRun, name: str) -> None:
        if not run.resumed:
            await run_locally(payloads.PUBLISH_CALL, name, ToolCall)
        waits = await self._tools.call_directly(ToolCall(ONLY_CALL, name))
        self._leaving = payloads.SUSPENDING if waits else payloads.CONCLUDING

    async def _conclude(self, run: WorkflowRun, stop: StopRequest) -> Findings:
        summing_up = for_role(payloads.WRITE_FINDINGS, self._role)
        run.declare_keyed_steps(payloads.PUBLISH_STOP, summing_up, payloads.WRITE_FALLBACK_FINDINGS)
        await run_locally(payloads.PUBLISH_STOP, stop)
        if not self._has_model:
            return Findings(stop.reason, "")
        seconds = self._policy.findings_seconds
        try:
            text = await workflow.execute_activity(
                summing_up,
                seconds,
                result_type=str,
                schedule_to_close_timeout=timedelta(seconds=seconds) + _FINDINGS_SLACK,
                **self._policy.inference.options(),
            )
        except ActivityError as error:
            if is_run_cancelled(error) or is_cancelled_exception(error):
                raise
            text = await run_locally(payloads.WRITE_FALLBACK_FINDINGS, None, str)
        return Findings(stop.reason, text)
