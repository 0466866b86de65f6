"""The loop's activities, which call an adapter's model and tools, and the `App` that has them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from stepwire.errors import ConfigurationError, RunCancelled
from stepwire.fold.parts import tool_name
from stepwire.fold.prompt import chat_messages
from stepwire.fold.run import FINDINGS_STEP, STOP_STEP, Attempt, Run
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.step import Outcome, ToolCall
from stepwire.sessions.agent.waits import due_calls, unfinished_calls
from stepwire_temporal.app import App
from stepwire_temporal.loop import budgets, child_calls, children, payloads, resident, supervisor
from stepwire_temporal.loop.adapter import AgentAdapter, LoopAgent, LoopOptions, ToolPolicy
from stepwire_temporal.loop.children import collect, unreported, wait_on_children
from stepwire_temporal.loop.payloads import (
    Beginning,
    Delegate,
    Inference,
    InferInput,
    Policy,
    StopRequest,
    for_role,
)
from stepwire_temporal.loop.requests import NO_REASON, reason_of
from stepwire_temporal.loop.resources import ResourceActivities, ResourceWorkflow
from stepwire_temporal.loop.retries import (
    DEFAULT_RETRY,
    limiting_faults,
    recording_shutdown,
    waiting_out_outages,
)
from stepwire_temporal.loop.tool_step import hold_delegations, policy_of, run_call
from stepwire_temporal.loop.workflow import AgentWorkflow
from stepwire_temporal.runs.activity import ActivityRun, screened_run
from stepwire_temporal.runs.context import step_id_for
from stepwire_temporal.runs.lifecycle import open_run_activity
from stepwire_temporal.runs.naming import AppSource
from stepwire_temporal.runs.payloads import ActivityPolicy, OpenRunInput
from stepwire_temporal.runs.usage import tokens_used

_ABORT_GRACE = 1.0
_MAX_NOTES_LENGTH = 4000
FINDINGS_REQUEST = (
    "You have been told to stop. Call no more tools. Sum up your findings for whoever carries on: "
    "what is established, and on what evidence; what is ruled out; and what is still open.\n\n"
    "The reason for the stop: "
)


@activity.defn(name=payloads.PUBLISH_STOP)
async def publish_stop(request: StopRequest) -> None:
    """Publish the stop. That is what aborts the run's other steps, and its children."""
    async with screened_run(after_stop=True) as run:
        async with run.step(step_id=STOP_STEP, label="stop", calls_model=False) as step:
            reason = await reason_of(run.feed, request)
            if not await run.allows_reason(reason, request.by):
                reason = NO_REASON
            step.write({"type": "data-stop", "data": {"reason": reason, "by": request.by}})
        await run.feed.until(lambda: not run.record.active_attempts, _ABORT_GRACE)
        await run.abandon_work()


async def write_findings(seconds: float, agent: LoopAgent) -> str:
    """The body of the closing step. When time is up, what has been written by then stands."""
    deadline = activity.info().scheduled_time.timestamp() + seconds
    async with screened_run(after_stop=True, whole=agent.needs_whole_log) as run:
        await run.refresh()
        await _gather_reports(run, deadline - seconds / 2 - time.time())
        async with run.step(step_id=FINDINGS_STEP, label="findings") as step:
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.time()):
                    if not step.finished:
                        await agent.adapter.call_model(
                            run, step, f"{FINDINGS_REQUEST}{run.record.stop_reason}"
                        )
            await step.pipe(())  # stores the rest of what a timeout interrupted
            if not (step.abort_signal.aborted or run.record.findings):
                step.write(_without_model(run.record))
        return _result(run)


@activity.defn(name=payloads.WRITE_FALLBACK_FINDINGS)
async def write_fallback_findings(_: None) -> str:
    """For when the closing step has failed, as it will if the model is what is down."""
    async with screened_run(after_stop=True) as run:
        async with run.step(step_id=FINDINGS_STEP, label="findings", calls_model=False) as step:
            step.write(_without_model(run.record))
        return _result(run)


async def _gather_reports(run: AgentRun, seconds: float) -> None:
    def all_ended() -> bool:
        return all(child.status != "running" for child in unreported(run).values())

    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wait_on_children(run, all_ended)
    await collect(run)


def _without_model(run: Run) -> str:
    results = sum(
        slot.part["state"] == "output-available" for slot in run.transcript.calls.values()
    )
    text = f"The model gave no summary. Tool calls that finished, with results above: {results}."
    for message in reversed(chat_messages(run.drafts)):
        if message["role"] == "assistant" and message["content"]:
            return f"{text} Its last note:\n\n{message['content'][-_MAX_NOTES_LENGTH:]}"
    return text


def _result(run: AgentRun) -> str:
    if run.cancelled:
        raise RunCancelled("The run was cancelled while it summed up.")
    return ""  # the findings are in the log: history would outlive a deletion


_MODEL_LABEL = "model"

_WORKFLOWS: list[type] = [
    ResourceWorkflow,
    supervisor.ChildSupervisorWorkflow,
    resident.ResidentWorkflow,
    resident.AlarmWorkflow,
]
_SHARED_ACTIVITIES: list[Callable[..., Any]] = [
    publish_stop,
    write_fallback_findings,
    children.reserve_children,
    children.await_child,
    children.await_any_child,
    children.publish_call,
    children.save_assignment,
    children.load_assignment,
    supervisor.send_task,
    supervisor.supervise_child,
    resident.deliver,
    resident.forget,
    resident.forward_schedule,
]


def adapter_app(adapter: AgentAdapter, *, source: AppSource | None = None, **options: Any) -> App:
    """An `App` that runs `adapter` on the loop.

    Args:
        source: The object that the adapter wraps, from which the app gets its default name.
        options: Those of `Agent` that are not about its model or its prompt, such as `max_steps`.
    """
    if isinstance(adapter, type) or not isinstance(adapter, AgentAdapter):
        raise ConfigurationError(
            f"adapter_app takes an instance of a subclass of AgentAdapter, not {adapter!r}."
        )
    given = LoopOptions(**options)

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[Any]:
        async with given.open_lifespan() as deps, adapter.lifespan():
            yield deps

    source = source or AppSource(adapter, settings=adapter)
    return loop_app(LoopAgent(adapter, replace(given, lifespan=lifespan)), source)


def loop_app(root: LoopAgent, source: AppSource | None) -> App:
    """The `App` of an agent and its sub-agents."""
    roles = dict(_roles(root))
    tools = [tool for agent in roles.values() for tool in agent.fixed_tools.values()]
    resources = ResourceActivities(resource for tool in tools for resource in tool.resources)
    own = [each for role, agent in roles.items() for each in _activities(agent, role)]
    queues = {tool.task_queue for tool in tools if tool.task_queue} - {root.options.task_queue}

    async def prepare() -> None:
        for agent in roles.values():
            await agent.adapter.prepare()

    return App(
        workflow=AgentWorkflow,
        name=root.options.name,
        activities=[*own, *resources.all, *_SHARED_ACTIVITIES],
        workflows=_WORKFLOWS,
        task_queue=root.options.task_queue,
        other_task_queues=sorted(queues),
        authorize=root.options.authorize,
        prepare=prepare,
        controls=True,
        source=source,
        **root.options.hook_options(),
    )


def _roles(agent: LoopAgent, role: str = "") -> Iterator[tuple[str, LoopAgent]]:
    """`agent` and all that are below it, each with the suffix of its activities' names."""
    yield role, agent
    for name, subagent in agent.subagents.items():
        yield from _roles(subagent, f"{role}.{name}")


def _activities(agent: LoopAgent, role: str) -> list[Callable[..., Any]]:
    fixed_policy = _policy(agent)

    @activity.defn(name=for_role(payloads.BEGIN, role))
    async def begin(opening: OpenRunInput) -> Beginning:
        return Beginning(**vars(fixed_policy), opened=await open_run_activity(opening))

    @activity.defn(name=for_role(payloads.INFER, role))
    async def infer(asked: InferInput) -> Inference:
        async with screened_run(whole=agent.needs_whole_log) as run:
            with limiting_faults(agent.options, run):
                return await _infer(agent, run, asked, has_children=bool(fixed_policy.delegates))

    @activity.defn(name=for_role(payloads.WRITE_FINDINGS, role))
    async def sum_up(seconds: float) -> str:
        with limiting_faults(agent.options):
            return await write_findings(seconds, agent)

    @activity.defn(name=for_role(payloads.TOOL, role))
    async def call_tool(call: ToolCall) -> bool | None:
        """Returns False if the call waits."""
        async with screened_run(whole=agent.needs_whole_log) as run:
            return await run_call(agent, run, call)

    return [begin, infer, sum_up, call_tool]


def _policy(agent: LoopAgent) -> Policy:
    options, any_tool = agent.options, agent.activity_policy(ToolPolicy())
    tools = {name: agent.activity_policy(tool) for name, tool in agent.fixed_tools.items()}
    return Policy(
        inference=ActivityPolicy.of(
            options.timeout, options.heartbeat_timeout, options.retry or DEFAULT_RETRY
        ),
        any_tool=any_tool,
        special_tools={name: policy for name, policy in tools.items() if policy != any_tool},
        overlap=options.overlap,
        expiry_seconds=options.approval_expiry.total_seconds() if options.approval_expiry else None,
        delegates=dict(_delegates(agent)),
        max_children=options.max_children,
        max_history_events=options.max_history_events,
        findings_seconds=options.findings_timeout.total_seconds(),
        lists_tools=agent.lists_tools,
        sequential_tools=[name for name, tool in agent.fixed_tools.items() if tool.sequential],
    )


def _delegates(agent: LoopAgent) -> Iterator[tuple[str, Delegate]]:
    for name, tool in agent.fixed_tools.items():
        if child := agent.subagents.get(name):
            steps, tokens = child.options.max_steps, child.budget.tokens
            seconds = child.budget.time.total_seconds() if child.budget.time else None
            shared = (child.budget.steps, tokens) if child.subagents else (None, None)
            yield (
                name,
                Delegate(tool.background, tool.task_queue, True, steps, tokens, seconds, *shared),
            )
        elif tool.background:
            yield name, Delegate(background=True, task_queue=None)


async def _infer(
    agent: LoopAgent, run: ActivityRun, asked: InferInput, *, has_children: bool
) -> Inference:
    """Call the model, unless an earlier tool call has to be settled first or there is no news."""
    # These are read ahead of the step's start, which is what catches a worker up.
    if asked.steers or asked.only_for_news or asked.check_calls or has_children:
        await run.refresh()
    await run.check_inputs()  # a refused steer is no news, here and below
    is_retry = step_id_for(run.invocation_id) in run.record.steps
    tokens, has_waiting_call, is_idle = None, False, asked.only_for_news
    if has_children:
        await children.collect(run)
        await children.resume_children(agent, run)
        is_idle |= asked.check_calls and _has_had_its_say(run.record)
    is_idle &= not (is_retry or run.record.transcript.pending_steers)
    if has_children and not is_retry:
        await children.ask_for_children(run, background=is_idle)
    checks_calls = (asked.check_calls or has_children) and not is_retry
    if checks_calls and (unsettled := _unsettled_calls(run)):
        outcome, has_waiting_call = unsettled, unsettled.kind == "needs_input"
    elif is_idle:
        outcome = Outcome("complete")  # the last call read the steer already
    else:
        steps = len(_model_steps(run.record)) + (not is_retry) if asked.budgets else 0
        if spent := await budgets.claim_step(run, asked.budgets, steps):
            return Inference(Outcome("complete"), go_on=False, spent=spent)
        outcome, tokens = await _call_model(agent, run)
        await budgets.record_spending(run, asked.budgets, steps)
    needs_input = has_waiting_call or run.needs_input
    if outcome.kind == "complete":
        await run.check_inputs()
    steered = bool(run.record.transcript.pending_steers)
    has_more = outcome.kind == "tool_calls" or (outcome.kind == "complete" and steered)
    names = {call.name for call in outcome.calls} - agent.fixed_tools.keys()
    listed = {name: await policy_of(agent, run, name) for name in names}
    return Inference(
        outcome,
        go_on=has_more and not needs_input,
        needs_input=needs_input,
        awaits_children=has_children and outcome.kind != "cancelled" and bool(unreported(run)),
        tokens=tokens,
        listed_tools={name: agent.activity_policy(tool) for name, tool in listed.items()},
        sequential_tools=[name for name, tool in listed.items() if tool.sequential],
    )


def _unsettled_calls(run: ActivityRun) -> Outcome | None:
    """The calls that have their answer and are yet to run, or else whether any call waits."""
    run.check()
    record, state = run.record, run.open_state
    if state is None:
        return None
    due, unfinished = due_calls(record, state), unfinished_calls(record, state)
    is_child_waiting = child_calls.awaits_answers(run)
    if not is_child_waiting:
        due += (call_id for call_id, call in unfinished.items() if call.has_child)
    if due:
        calls = record.transcript.calls
        return Outcome("tool_calls", [ToolCall(key, tool_name(calls[key].part)) for key in due])
    begun = {attempts[0].start.call_id for attempts in record.steps.values()}
    is_waiting = any(key in begun and not call.for_child for key, call in unfinished.items())
    return Outcome("needs_input") if is_waiting or is_child_waiting else None


def _model_steps(run: Run) -> list[Attempt]:
    # A tool's step bears the tool's name, which may be the same word.
    return [
        tries[-1]
        for tries in run.steps.values()
        if tries[0].start.label == _MODEL_LABEL and not tries[0].start.call_id
    ]


def _has_had_its_say(run: Run) -> bool:
    """Whether the model's last reply was in words alone, so that it only waits for children."""
    end = steps[-1].end if (steps := _model_steps(run)) else None
    if end is None or end.reason != "complete" or end.finish_reason == "tool-calls":
        return False
    return not any(
        s.source and s.source.step_id == end.step_id for s in run.transcript.calls.values()
    )


async def _call_model(agent: LoopAgent, run: ActivityRun) -> tuple[Outcome, int]:
    """One model step. Returns what the log says came of it, and the tokens that it used."""
    async with run.step(label=_MODEL_LABEL) as step, recording_shutdown(step):
        if not step.finished:
            _check_max_steps(run, agent.options.max_steps)
            with waiting_out_outages(agent.options, run, step):
                await agent.adapter.call_model(run, step, None)
            await hold_delegations(agent, run, step)
    outcome, end = step.outcome, run.record.steps[step.id][-1].end
    if outcome.kind == "complete" and end and end.finish_reason == "tool-calls":
        outcome = Outcome("tool_calls")  # such as a handoff, which the adapter settled by itself
    return outcome, _tokens_of(run.record, step.id)


def _tokens_of(run: Run, step_id: str) -> int:
    """What a step used, with those that its activity opened beside it, such as for a summary."""
    steps = (tries for key, tries in run.steps.items() if f"{key}/".startswith(f"{step_id}/"))
    return tokens_used(tries[-1] for tries in steps)


def _check_max_steps(run: ActivityRun, limit: int) -> None:
    if len(_model_steps(run.record)) > limit:
        message = f"The agent reached its limit of {limit} model calls (max_steps)."
        raise ApplicationError(message, type="MaxSteps", non_retryable=True)
