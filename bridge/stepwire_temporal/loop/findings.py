"""A stop with findings: abort what is in flight, then sum up in one last step."""

import asyncio
import time
from contextlib import suppress

from temporalio import activity

from stepwire.errors import RunCancelled
from stepwire.fold.prompt import chat_messages
from stepwire.fold.run import FINDINGS_STEP, STOP_STEP, Run
from stepwire.sessions.agent.run import AgentRun
from stepwire_temporal.loop import payloads
from stepwire_temporal.loop.adapter import AgentAdapter
from stepwire_temporal.loop.children.parent import collect, wait_on_children
from stepwire_temporal.loop.children.status import unreported
from stepwire_temporal.loop.payloads import StopRequest
from stepwire_temporal.loop.requests import reason_of
from stepwire_temporal.runs.activity import current_run

_ABORT_GRACE = 1.0
_MAX_NOTES_LENGTH = 4000
REQUEST = (
    "You have been told to stop. Call no more tools. Sum up your findings for whoever carries on: "
    "what is established, and on what evidence; what is ruled out; and what is still open.\n\n"
    "The reason for the stop: "
)


@activity.defn(name=payloads.PUBLISH_STOP)
async def publish_stop(request: StopRequest) -> None:
    """Publish the stop. That is what aborts the run's other steps, and its children."""
    async with current_run(after_stop=True) as run:
        async with run.step(step_id=STOP_STEP, label="stop") as step:
            reason = await reason_of(run.feed, request)
            step.write({"type": "data-stop", "data": {"reason": reason, "by": request.by}})
        await run.feed.until(lambda: not run.record.active_attempts, _ABORT_GRACE)
        await run.abandon_work()


async def write_findings(seconds: float, adapter: AgentAdapter) -> str:
    """The body of the closing step. When time is up, what has been written by then stands."""
    deadline = activity.info().scheduled_time.timestamp() + seconds
    async with current_run(after_stop=True) as run:
        await run.refresh()
        await _gather_reports(run, deadline - seconds / 2 - time.time())
        async with run.step(step_id=FINDINGS_STEP, label="findings") as step:
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.time()):
                    if not step.finished:
                        await adapter.call_model(run, step, f"{REQUEST}{run.record.stop_reason}")
            await step.pipe(())  # stores the rest of what a timeout interrupted
            if not (step.abort_signal.aborted or run.record.findings):
                step.write(_without_model(run.record))
        return _result(run)


@activity.defn(name=payloads.WRITE_FALLBACK_FINDINGS)
async def write_fallback_findings(_: None) -> str:
    """For when the closing step has failed, as it will if the model is what is down."""
    async with current_run(after_stop=True) as run:
        async with run.step(step_id=FINDINGS_STEP, label="findings") as step:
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
