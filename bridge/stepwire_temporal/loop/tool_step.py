"""The step of one tool call: its policy, its approval or other wait, and its result."""

import json
import secrets
from typing import Any

import pydantic_core
from temporalio.exceptions import ApplicationError

from stepwire.errors import ConfigurationError, InvalidInput, ToolError
from stepwire.failures import kind_of
from stepwire.sessions.agent.step import Step, ToolCall
from stepwire.wire.chunks import Chunk
from stepwire.wire.events import Answer
from stepwire.wire.identity import root_session
from stepwire_temporal.loop.adapter import LoopAgent, ToolPolicy, ToolRequest, WaitFor
from stepwire_temporal.runs.activity import ActivityRun
from stepwire_temporal.runs.failures import as_failure, is_run_cancelled, shown_text
from stepwire_temporal.runs.payloads import RUN_CANCELLED

CHILD_CANNOT_WAIT = "people can watch a child, but cannot answer it."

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


async def run_call(agent: LoopAgent, run: ActivityRun, step: Step, call: ToolCall) -> None:
    """One attempt at one call: publish its result, or leave it waiting."""
    policy = await policy_of(agent, run, call.name)
    request = await _request(run, step, call)
    once = policy.runs_once(approved=request.approved)
    # Temporal's single attempt is not enough: a reset schedules the activity afresh.
    if once and len(run.record.steps[step.id]) > 1:
        raise ToolError("The call was interrupted and is not repeated. It may have taken effect.")
    # A background tool runs as a child's call, and what was approved is the parent's.
    if policy.approval and not (request.approved or policy.background):
        output = WaitFor("approval")
    elif policy.browser:
        _check_may_wait(run, request)
        return  # a suspension lets a client give any call its result
    else:
        try:
            output = await agent.adapter.call_tool(run, step, request)
        except Exception as error:
            if step.abort_signal.aborted and _reads_as_a_stop(error):
                raise
            raise _tool_failure(call.name, error, final=once or None) from None
    if not isinstance(output, WaitFor):
        _write_result(step, call.id, output)
        return
    _check_may_wait(run, request)
    if output.what == "approval":
        step.write(approval_request(call.id))
    else:  # the finish reason is what `calls_to_run_again` looks for
        step.write({"type": "finish", "finishReason": "tool-calls"})


async def _request(run: ActivityRun, step: Step, call: ToolCall) -> ToolRequest:
    arguments = await step.load_arguments(call.id)
    decision = run.open_state.calls[call.id].decision if run.open_state else None
    if decision != "result":
        return ToolRequest(call.id, call.name, arguments, approved=decision == "approved")
    answers = (entry for entry in run.record.transcript.entries if isinstance(entry, Answer))
    answer = await run.resolve(next(each.value for each in answers if each.call_id == call.id))
    return ToolRequest(call.id, call.name, arguments, answered=True, answer=answer)


def _check_may_wait(run: ActivityRun, call: ToolRequest) -> None:
    if run.session_name != root_session(run.session_name):
        raise ToolError(f"The call cannot wait: {CHILD_CANNOT_WAIT}")
    if call.approved or call.answered:
        raise ToolError("The call cannot wait again: each call takes one approval or one answer.")


def approval_request(call_id: str) -> Chunk:
    """The chunk that makes a call wait for a person. Viewers get it when the run suspends."""
    approval_id = f"approval-{secrets.token_hex(8)}"
    return {"type": "tool-approval-request", "toolCallId": call_id, "approvalId": approval_id}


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


def jsonable(value: Any) -> Any:
    """Data that any JSON library can carry. An odd value is no error: the tool's work is done."""
    data = pydantic_core.to_jsonable_python(value, bytes_mode="base64", fallback=str)
    text = json.dumps(data, ensure_ascii=False)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return json.loads(text, parse_int=_portable_integer, parse_constant=lambda not_finite: None)


def _portable_integer(digits: str) -> int | str:
    number = int(digits)
    return number if -(2**63) <= number < 2**64 else digits
