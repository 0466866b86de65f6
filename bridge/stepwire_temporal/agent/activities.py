"""The agent's activities: one model call, or one tool call."""

from collections.abc import Callable
from typing import Any

from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.step import Outcome, Step, ToolCall
from stepwire_temporal.agent.agent import Agent
from stepwire_temporal.agent.calling import run_tool
from stepwire_temporal.agent.subagents import delegates_among
from stepwire_temporal.agent.tools import Tool
from stepwire_temporal.agent.trimming import fit, token_limit
from stepwire_temporal.loop import findings, payloads
from stepwire_temporal.loop.children.parent import collect
from stepwire_temporal.loop.children.status import unreported
from stepwire_temporal.loop.payloads import Inference, InferInput, Policy
from stepwire_temporal.models import stream_reply
from stepwire_temporal.runs.activity import current_run
from stepwire_temporal.runs.context import step_id_for
from stepwire_temporal.runs.payloads import ActivityPolicy

_MODEL_LABEL = "model"


class AgentActivities:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._tools = {tool.name: tool for tool in agent.tools}
        self._delegates = delegates_among(agent.tools)

    @property
    def all(self) -> list[Callable[..., Any]]:
        return [self.policy, self.infer, self.write_findings, self.call_tool]

    @activity.defn(name=payloads.POLICY)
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
            delegates=self._delegates,
            max_children=agent.max_children,
            max_history_events=agent.max_history_events,
            findings_seconds=agent.findings_timeout.total_seconds(),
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

    @activity.defn(name=payloads.INFER)
    async def infer(self, prompting: InferInput) -> Inference:
        async with current_run() as run:
            # These are read ahead of the step's start, which is what catches a worker up.
            if prompting.steers or prompting.only_for_news or self._delegates:
                await run.refresh()
            if self._delegates:
                await collect(run)
            step_id = step_id_for(run.invocation_id)
            has_news = step_id in run.record.steps or run.record.transcript.pending_steers
            if prompting.only_for_news and not has_news:  # the last call read the steer already
                return self._inference(run, Outcome("complete"), None)
            async with run.step(label=_MODEL_LABEL) as step:
                self._check_max_steps(run)
                outcome = await self._reply(step)
            tokens = step.usage.get("inputTokens", 0) + step.usage.get("outputTokens", 0)
            return self._inference(run, outcome, tokens)

    def _inference(self, run: AgentRun, outcome: Outcome, tokens: int | None) -> Inference:
        needs_input = run.needs_input
        steered = bool(run.record.transcript.pending_steers)
        has_more = outcome.kind == "tool_calls" or (outcome.kind == "complete" and steered)
        awaits_children = outcome.kind != "cancelled" and self._delegates and unreported(run)
        return Inference(
            outcome, has_more and not needs_input, needs_input, bool(awaits_children), tokens
        )

    @activity.defn(name=payloads.WRITE_FINDINGS)
    async def write_findings(self, seconds: float) -> str:
        return await findings.write_findings(seconds, self._reply)

    def _check_max_steps(self, run: AgentRun) -> None:
        steps, limit = run.record.steps.values(), self._agent.max_steps
        starts = (attempts[0].start for attempts in steps)
        # A tool's step bears the tool's name, which may be the same word.
        if sum(start.label == _MODEL_LABEL and not start.call_id for start in starts) > limit:
            message = f"The agent reached its limit of {limit} model calls (max_steps)."
            raise ApplicationError(message, type="MaxSteps", non_retryable=True)

    async def _reply(self, step: Step, last_request: str | None = None) -> Outcome:
        agent, messages = self._agent, await step.load_messages()
        taken_ids = {message["tool_call_id"] for message in messages if message["role"] == "tool"}
        if agent.instructions:
            messages.insert(0, {"role": "system", "content": agent.instructions})
        limit = agent.prompt_tokens or await token_limit(agent.model)
        messages = await fit(messages, limit, agent.trim)
        options = agent.model_options
        if last_request:
            messages = [*messages, {"role": "user", "content": last_request}]
            # The tools stay declared: some providers refuse a history of calls without them.
            options = {**options, "tool_choice": "none"} if agent.tools else options
        chunks = stream_reply(
            agent.model, messages, agent.tools, taken_ids=taken_ids, options=options
        )
        return await step.pipe(chunks)

    @activity.defn(name=payloads.TOOL)
    async def call_tool(self, call: ToolCall) -> None:
        if (tool := self._tools.get(call.name)) is None:
            raise ApplicationError(f"There is no tool {call.name!r} any more.", non_retryable=True)
        async with current_run() as run, run.step(label=call.name, call_id=call.id) as step:
            if not step.finished:
                await run_tool(tool, call.id, run, step)
