"""The step of one tool call: its policy, its approval or other wait, and its result."""

import inspect
import secrets
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from temporalio import activity
from temporalio.exceptions import ApplicationError

from stepwire.errors import ConfigurationError, InvalidInput, ToolError
from stepwire.failures import kind_of
from stepwire.sessions.agent.step import Step, ToolCall
from stepwire.sessions.agent.waits import answers_to, approvers_of, unfinished_calls
from stepwire.wire.chunks import Chunk, ToolApprovalRequestChunk
from stepwire.wire.identity import caller_id, has_role
from stepwire_temporal.loop.adapter import LoopAgent, ToolPolicy, ToolRequest, WaitFor
from stepwire_temporal.loop.results import jsonable
from stepwire_temporal.runs.activity import ActivityRun
from stepwire_temporal.runs.context import step_id_for
from stepwire_temporal.runs.failures import as_failure, describe, is_run_cancelled, shown_text
from stepwire_temporal.runs.functions import call_function
from stepwire_temporal.runs.payloads import RUN_CANCELLED

APPROVERS_RECORD = "child.approvers"
"""The kind of a background tool's record of who approved the call in its parent's session."""

_INTERRUPTED = (
    "The call timed out, or its worker stopped, and it is not repeated. It may have taken effect."
)
_UNDELIVERABLE = "The tool ran, but its result cannot be delivered: "


async def policy_of(agent: LoopAgent, run: ActivityRun, name: str) -> ToolPolicy:
    """The policy of a tool, be it fixed or listed for this run."""
    if name in agent.fixed_tools:
        return agent.fixed_tools[name]
    policy = await agent.adapter.tool_policy(run, name)
    if policy.background or policy.resources:
        raise ConfigurationError(
            f"Tool {name!r}: only a tool in an Agent's own list can have resources or run in the "
            "background, since a worker registers these when it starts."
        )
    return policy


async def run_call(agent: LoopAgent, run: ActivityRun, call: ToolCall) -> bool:
    """One attempt at one call: publish its result, or leave it waiting and return False.

    All that precedes the tool precedes its step too. So Temporal may retry even a call that runs
    at most once: only an attempt that has started the step counts.
    """
    if activity.info().attempt > 1 or not _is_known_in_full(run, call.id):
        await run.refresh()
    earlier = run.record.steps.get(step_id_for(run.invocation_id), [])
    is_due = earlier[-1].status != "complete" if earlier else _is_unfinished(run, call.id)
    prepared = None
    if is_due and not run.abort_signal.aborted:
        async with run.abort_signal.interrupting():
            prepared = await _prepare(agent, run, call, has_begun=bool(earlier))
    async with run.step(label=call.name, call_id=call.id) as step:
        if prepared and not step.finished and _is_unfinished(run, call.id):
            await _carry_out(agent, run, step, prepared)
    return not _is_unfinished(run, call.id)


class _Prepared(NamedTuple):
    request: ToolRequest
    policy: ToolPolicy
    runs_once: bool
    needs_approval: bool


def _is_known_in_full(run: ActivityRun, call_id: str) -> bool:
    """Whether this worker has seen the end of the step that made a call."""
    if (state := run.open_state) is None or call_id not in state.calls:
        return False
    step = state.steps.get(state.calls[call_id].made_by)
    return step is not None and step.ending == "complete"


def _is_unfinished(run: ActivityRun, call_id: str) -> bool:
    return run.open_state is None or call_id in unfinished_calls(run.record, run.open_state)


async def _prepare(
    agent: LoopAgent, run: ActivityRun, call: ToolCall, *, has_begun: bool
) -> _Prepared:
    policy = await policy_of(agent, run, call.name)
    approvers = await _approvers(run, policy, call.id)
    request = await _request(run, call, approvers)
    runs_once = policy.runs_once(approved=request.approved)
    if runs_once and (has_begun or activity.info().heartbeat_details):
        raise ToolError(_INTERRUPTED)
    # The role is checked again, since a deploy may have added it while the call waited.
    is_approved = any(not policy.approver or has_role(each, policy.approver) for each in approvers)
    try:
        needs_approval = not is_approved and await _needs_approval(agent, run, policy, request)
    except Exception as error:
        if run.abort_signal.aborted and _reads_as_a_stop(error):
            raise
        is_final = isinstance(error, ConfigurationError | InvalidInput)
        raise _tool_failure(call.name, error, final=is_final or None) from None
    return _Prepared(request, policy, runs_once, needs_approval)


async def _carry_out(agent: LoopAgent, run: ActivityRun, step: Step, prepared: _Prepared) -> None:
    request, policy, runs_once, needs_approval = prepared
    if runs_once and len(run.record.steps[step.id]) > 1:  # only the step's start settles a race
        raise ToolError(_INTERRUPTED)
    if policy.browser:
        return  # a suspension lets a client give any call its result
    if needs_approval:
        step.write(approval_request(request.id, policy.approver))
        return
    if runs_once:
        activity.heartbeat("begun")  # for a retry, should a power cut take the step from the log
    try:
        output = await agent.adapter.call_tool(run, step, request)
    except Exception as error:
        if step.abort_signal.aborted and _reads_as_a_stop(error):
            raise
        raise _tool_failure(request.name, error, final=runs_once or None) from None
    if not isinstance(output, WaitFor):
        _write_result(step, request.id, output)
        return
    if output.what == "approval":
        step.write(approval_request(request.id, output.approver or policy.approver))
        return
    if output.question is not None or request.approved or request.answered:
        step.write(question(request.id, jsonable(output.question)))
    step.write({"type": "finish", "finishReason": "tool-calls"})  # `only_waited` looks for this


async def hold_delegations(agent: LoopAgent, run: ActivityRun, step: Step) -> None:
    """In a model's step: ask the approval functions of the sub-agents that it called.

    Any other call asks in its own step, but a delegation's begins once its child has.
    """
    policies = {name: agent.fixed_tools[name] for name in agent.subagents}
    if not any(callable(policy.approval) for policy in policies.values()):
        return
    for call in (await step.pipe(())).calls:
        if policy := policies.get(call.name):
            try:
                if await _needs_approval(agent, run, policy, await _request(run, call, [])):
                    step.write(approval_request(call.id, policy.approver))
            except Exception as error:
                text = describe(_tool_failure(call.name, error, final=True))
                step.write({"type": "tool-output-error", "toolCallId": call.id, "errorText": text})


async def _request(run: ActivityRun, call: ToolCall, approvers: list[str | None]) -> ToolRequest:
    answers = answers_to(run.record, call.id)
    return ToolRequest(
        call.id,
        call.name,
        await run.resolve(run.record.transcript.calls[call.id].part.get("input", {})),
        approvals=[caller_id(each) or "" for each in approvers],
        answers=[await run.resolve(each.value) for each in answers if each.decision == "result"],
    )


async def _approvers(run: ActivityRun, policy: ToolPolicy, call_id: str) -> list[str | None]:
    own = approvers_of(run.record, call_id)
    if not policy.background:
        return own
    read = partial(run.feed.ledger.records.get, run.session_name, APPROVERS_RECORD, "")
    record = await run.feed.with_retries(read)
    return [*(record.value if record else ()), *own]


async def _needs_approval(
    agent: LoopAgent, run: ActivityRun, policy: ToolPolicy, call: ToolRequest
) -> bool:
    if not callable(policy.approval):
        return policy.approval
    arguments = await agent.adapter.read_arguments(run, call)
    if (wanted := _named_arguments(policy.approval)) is not None:
        arguments = {name: value for name, value in arguments.items() if name in wanted}
    verdict = await call_function(policy.approval, await run.context(), **arguments)
    if verdict is None:  # a missing `return` must not let the call through
        raise ConfigurationError("An approval function returned None. Return True or False.")
    return bool(verdict)


def _named_arguments(approval: Callable[..., Any]) -> list[str] | None:
    """The arguments that an approval function takes after the context. None if it takes all."""
    parameters = list(inspect.signature(approval).parameters.values())[1:]
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return None if takes_all else [each.name for each in parameters]


def check_approval(approval: Callable[..., Any], names: Collection[str]) -> None:
    """Raise unless an approval function can be called for a tool with these arguments."""
    wanted = _named_arguments(approval)
    given = dict.fromkeys(name for name in names if wanted is None or name in wanted)
    signature = inspect.signature(approval)
    try:
        if next(iter(signature.parameters), None) in names:
            raise TypeError("the context comes first")
        signature.bind(None, **given)
    except TypeError as error:
        raise ConfigurationError(
            f"approval takes the context, and then any of the tool's arguments ({error})."
        ) from None


def approval_request(call_id: str, approver: str | None = None) -> Chunk:
    """The chunk that makes a call wait for a person. Viewers get it when the run suspends."""
    chunk: ToolApprovalRequestChunk = {
        "type": "tool-approval-request",
        "toolCallId": call_id,
        "approvalId": f"approval-{secrets.token_hex(8)}",
    }
    return {**chunk, "approver": approver} if approver else chunk


def question(call_id: str, data: Any) -> Chunk:
    """The chunk that shows what a call asks of a client, and lets the call take a new answer."""
    return {"type": "data-question", "id": call_id, "toolCallId": call_id, "data": data}


def _write_result(step: Step, call_id: str, output: Any) -> None:
    try:
        output = jsonable(output)
    except Exception as error:
        raise ToolError(f"{_UNDELIVERABLE}it has no JSON form ({type(error).__name__}).") from error
    try:
        step.write({"type": "tool-output-available", "toolCallId": call_id, "output": output})
    except InvalidInput as error:
        raise InvalidInput(f"{_UNDELIVERABLE}{error}") from None


def _tool_failure(name: str, error: Exception, final: bool | None) -> ApplicationError:
    """Settled here, since further out it could be taken for news about the tool's own run."""
    if _reads_as_a_stop(error):
        cause, error = error, ToolError(shown_text(error) or "")
        error.__cause__ = cause
    return as_failure(error, what=f"Tool {name}", final=final)


def _reads_as_a_stop(error: Exception) -> bool:
    return kind_of(error) == RUN_CANCELLED or is_run_cancelled(error)
