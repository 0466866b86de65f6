"""The agent's activities: one model call, or one tool call."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from stepwire.errors import Refused
from stepwire.sessions.run import AgentRun, tenure_of
from stepwire.sessions.step import Outcome, Step, ToolCall
from stepwire_temporal.agent import contracts
from stepwire_temporal.agent.agent import Agent
from stepwire_temporal.agent.calling import run_tool
from stepwire_temporal.agent.contracts import ActivityPolicy, Inference, Policy, ToolFailure
from stepwire_temporal.agent.tools import Tool
from stepwire_temporal.agent.trimming import fit, token_limit
from stepwire_temporal.model import ModelError, stream_reply
from stepwire_temporal.runs.steps import adopted_run, attempt

_MODEL_LABEL = "model"


class AgentActivities:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._tools = {tool.name: tool for tool in agent.tools}

    @property
    def all(self) -> list[Callable[..., Any]]:
        return [self.policy, self.infer, self.call_tool, self.report_tool_failure]

    @activity.defn(name=contracts.POLICY)
    async def policy(self, _: None) -> Policy:
        agent = self._agent
        any_tool = ActivityPolicy.of(agent.tool_timeout, agent.heartbeat_timeout, agent.tool_retry)
        tools = {name: self._tool_policy(tool) for name, tool in self._tools.items()}
        return Policy(
            inference=ActivityPolicy.of(agent.timeout, agent.heartbeat_timeout, agent.retry),
            any_tool=any_tool,
            special_tools={name: policy for name, policy in tools.items() if policy != any_tool},
            overlap=agent.overlap,
            expiry_seconds=agent.approval_expiry.total_seconds() if agent.approval_expiry else None,
        )

    def _tool_policy(self, tool: Tool[..., Any]) -> ActivityPolicy:
        agent = self._agent
        retry = RetryPolicy(maximum_attempts=1) if tool.at_most_once else tool.retry
        return ActivityPolicy.of(
            tool.timeout or agent.tool_timeout,
            agent.heartbeat_timeout,
            retry or agent.tool_retry,
            tool.task_queue,
        )

    @activity.defn(name=contracts.INFER)
    async def infer(self) -> Inference:
        async with adopted_run() as run:
            async with attempt(run, label=_MODEL_LABEL) as step:
                self._check_max_steps(run)
                outcome = await self._reply(step)
            steered = bool(tenure_of(run).run.transcript.pending_steers)
            has_more = outcome.kind == "tool_calls" or (outcome.kind == "complete" and steered)
            return Inference(outcome, go_on=has_more and not run.needs_input)

    def _check_max_steps(self, run: AgentRun) -> None:
        steps, limit = tenure_of(run).run.steps.values(), self._agent.max_steps
        if sum(attempts[0].start.label == _MODEL_LABEL for attempts in steps) > limit:
            message = f"The agent reached its limit of {limit} model calls (max_steps)."
            raise ApplicationError(message, type="MaxSteps", non_retryable=True)

    async def _reply(self, step: Step) -> Outcome:
        agent, messages = self._agent, await step.load_messages()
        taken_ids = {message["tool_call_id"] for message in messages if message["role"] == "tool"}
        if agent.instructions:
            messages.insert(0, {"role": "system", "content": agent.instructions})
        limit = agent.prompt_tokens or await token_limit(agent.model)
        messages = await fit(messages, limit, agent.trim)
        chunks = stream_reply(
            agent.model, messages, agent.tools, taken_ids=taken_ids, options=agent.model_options
        )
        try:
            return await step.pipe(chunks)
        except ModelError as error:
            raise ApplicationError(
                str(error),
                type="ModelError",
                non_retryable=not error.retryable,
                next_retry_delay=error.retry_after,
            ) from None

    @activity.defn(name=contracts.TOOL)
    async def call_tool(self, call: ToolCall) -> None:
        if (tool := self._tools.get(call.name)) is None:
            raise ApplicationError(f"There is no tool {call.name!r} any more.", non_retryable=True)
        async with adopted_run() as run, attempt(run, label=call.name, call_id=call.id) as step:
            if not step.finished:
                await run_tool(tool, call.id, run, step)

    @activity.defn(name=contracts.TOOL_FAILED)
    async def report_tool_failure(self, failure: ToolFailure) -> None:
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
