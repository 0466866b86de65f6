"""One attempt at one tool call."""

import asyncio
from contextlib import suppress
from typing import Any

from temporalio.exceptions import ApplicationError

from stepwire.errors import InvalidInput, ToolError
from stepwire.failures import kind_of
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.step import Step
from stepwire.wire.identity import root_session
from stepwire_temporal.agent.tools import UNDELIVERABLE, Tool, ToolContext
from stepwire_temporal.loop.resources import handle_of
from stepwire_temporal.runs.failures import as_failure, is_run_cancelled, shown_text
from stepwire_temporal.runs.payloads import RUN_CANCELLED

_PROGRESS_INTERVAL = 0.1


async def run_tool(tool: Tool[..., Any], call_id: str, run: AgentRun, step: Step) -> None:
    """Run `tool` on the arguments that the agent published, and publish its result."""
    # Temporal's single attempt is not enough: a reset schedules the activity afresh.
    if tool.at_most_once and len(run.record.steps[step.id]) > 1:
        message = "The call was interrupted and is not repeated. It may have taken effect."
        raise ApplicationError(message, non_retryable=True)
    progress = _Progress(step, call_id)
    context = ToolContext(
        session=root_session(run.session_name),
        caller=run.caller,
        run_id=run.id,
        idempotency_key=f"{run.id}-{call_id}",
        abort_signal=step.abort_signal,
        on_progress=progress.report,
        handles={resource.name: await handle_of(resource, run) for resource in tool.resources},
    )
    arguments = await step.load_arguments(call_id)
    try:
        output = await tool.invoke(arguments, context)
    except Exception as error:
        if step.abort_signal.aborted and _reads_as_a_stop(error):
            raise
        raise _tool_failure(tool, error) from None
    finally:
        progress.close()
    try:
        step.write({"type": "tool-output-available", "toolCallId": call_id, "output": output})
    except InvalidInput as error:
        raise InvalidInput(f"{UNDELIVERABLE}{error}") from None


def _tool_failure(tool: Tool[..., Any], error: Exception) -> ApplicationError:
    """Settled here, since further out it could be taken for news about the tool's own run."""
    if _reads_as_a_stop(error):
        cause, error = error, ToolError(shown_text(error) or "")
        error.__cause__ = cause
    return as_failure(error, what=f"Tool {tool.name}")


def _reads_as_a_stop(error: Exception) -> bool:
    return kind_of(error) == RUN_CANCELLED or is_run_cancelled(error)


class _Progress:
    """Publishes the first value at once, and then only the newest of each interval."""

    def __init__(self, step: Step, call_id: str) -> None:
        self._step = step
        self._call_id = call_id
        self._waiting: list[Any] = []
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def report(self, value: Any) -> None:
        self._waiting = [value]
        if self._timer is None:
            self._publish()

    def close(self) -> None:
        self._closed = True

    def _publish(self) -> None:
        self._timer = None
        if self._closed or not self._waiting:
            return
        with suppress(InvalidInput):  # progress that is too large is no reason to fail the tool
            self._step.write(
                {
                    "type": "tool-output-available",
                    "toolCallId": self._call_id,
                    "output": self._waiting.pop(),
                    "preliminary": True,
                }
            )
        self._timer = asyncio.get_running_loop().call_later(_PROGRESS_INTERVAL, self._publish)
