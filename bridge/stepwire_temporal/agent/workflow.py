"""The agent's loop. It carries ids: every word is in the channel or the ledger."""

import asyncio
from collections.abc import Coroutine
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception

from stepwire.sessions.agent.invocation import Invocation
from stepwire.sessions.agent.step import ToolCall
from stepwire_temporal.agent import contracts
from stepwire_temporal.agent.contracts import (
    AgentInput,
    Findings,
    Inference,
    InferInput,
    Policy,
    StopRequest,
    for_role,
)
from stepwire_temporal.agent.dispatch import Dispatcher
from stepwire_temporal.runs.failures import is_run_cancelled
from stepwire_temporal.runs.scope import WorkflowRun, open_run, run_locally, uninterrupted
from stepwire_temporal.runs.watching import long_wait_options

_FINDINGS_SLACK = timedelta(seconds=2)


@workflow.defn(name=contracts.WORKFLOW, sandboxed=False)  # passed through, so a sandbox only costs
class AgentWorkflow:
    """One invocation: from a message, or from the answers to a suspension, to the next rest."""

    @workflow.init
    def __init__(self, assignment: AgentInput) -> None:
        self._role = assignment.role
        self._has_model = not assignment.tool
        self._left = assignment.allowance
        self._steers = list(assignment.steers)
        self._go_on = assignment.go_on
        self._stop: StopRequest | None = None
        self._leaving: str | None = None
        """Why it is too late for a request, once it is."""

    @workflow.update(name=contracts.STEER)
    def steer(self, message_id: str) -> None:
        self._steers.append(message_id)

    @steer.validator
    def _check_steer(self, message_id: str) -> None:
        if not self._has_model:
            raise ApplicationError(contracts.NO_MODEL)
        if self._stop:
            raise ApplicationError(contracts.STOPPING)
        if self._leaving not in (None, contracts.SUSPENDING):  # a resume reads it from the log
            raise ApplicationError(contracts.CONCLUDING)

    @workflow.update(name=contracts.STOP)
    def stop(self, request: StopRequest) -> None:
        self._stop = self._stop or request

    @stop.validator
    def _check_stop(self, request: StopRequest) -> None:
        if self._leaving and not self._stop:
            raise ApplicationError(self._leaving)

    @workflow.run
    async def run(self, assignment: AgentInput) -> Findings | None:
        asking = run_locally(for_role(contracts.POLICY, self._role), None, Policy)
        policy = self._policy = await uninterrupted(asking)
        expiry = timedelta(seconds=policy.expiry_seconds) if policy.expiry_seconds else None
        invocation = Invocation(assignment.session_name, assignment.input_event_id)
        async with open_run(invocation, overlap=policy.overlap, approval_expiry=expiry) as run:
            self._tools = Dispatcher(run, policy, self._role)
            work = self._call_alone(assignment.tool) if assignment.tool else self._converse(run)
            await self._until_stopped(work)
            if self._stop:
                return await self._conclude(run, self._stop)
            if not self._leaving:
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
            self._leaving = contracts.CONCLUDING
            raise
        finally:
            task.cancel()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _converse(self, run: WorkflowRun) -> None:
        """Returns with `_leaving` set, or else at a boundary at which to continue as new."""
        await self._tools.call(run.approved_calls)
        while not self._stop:
            inference = await self._infer()
            await self._tools.call(inference.outcome.calls)
            self._go_on = inference.go_on
            if inference.needs_input:
                self._leaving = contracts.SUSPENDING
                return
            is_idle = not (self._go_on or self._steers)
            if is_idle and not inference.awaits_children:
                self._leaving = contracts.CONCLUDING  # no await since the look at `_steers`
                return
            if spent := self._left.spent:
                self._run_out_of(spent)
            elif is_idle:
                heartbeat = self._policy.inference.heartbeat_timeout
                await workflow.execute_activity(
                    contracts.AWAIT_ANY_CHILD, **long_wait_options(heartbeat)
                )
            if self._history_is_long():
                return

    async def _infer(self) -> Inference:
        steers, self._steers = self._steers, []
        inference: Inference = await workflow.execute_activity(
            for_role(contracts.INFER, self._role),
            InferInput(steers, only_for_news=not self._go_on),
            result_type=Inference,
            **self._policy.inference.options(),
        )
        if inference.tokens is not None:
            self._left = self._left.after_step(inference.tokens)
        return inference

    def _run_out_of(self, part: str) -> None:
        self._stop = self._stop or StopRequest(f"Its budget of {part} is spent.")

    def _history_is_long(self) -> bool:
        info, limit = workflow.info(), self._policy.max_history_events
        is_past_limit = limit is not None and info.get_current_history_length() >= limit
        return is_past_limit or info.is_continue_as_new_suggested()

    async def _call_alone(self, name: str) -> None:
        call = await run_locally(contracts.PUBLISH_CALL, name, ToolCall)
        await self._tools.call_directly(call)
        self._leaving = contracts.CONCLUDING

    async def _conclude(self, run: WorkflowRun, stop: StopRequest) -> Findings:
        summing_up = for_role(contracts.WRITE_FINDINGS, self._role)
        run._self_sealing |= {contracts.PUBLISH_STOP, summing_up, contracts.WRITE_FALLBACK_FINDINGS}
        await run_locally(contracts.PUBLISH_STOP, stop)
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
            text = await run_locally(contracts.WRITE_FALLBACK_FINDINGS, None, str)
        return Findings(stop.reason, text)
