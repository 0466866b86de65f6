"""The parent's activities: admit children, wait for them, and collect what they found."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import orjson
from temporalio import activity
from temporalio.exceptions import ApplicationError

from stepwire.errors import Refused
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.step import ToolCall
from stepwire.wire.identity import child_session
from stepwire_temporal.loop import payloads
from stepwire_temporal.loop.children.status import (
    ChildStatus,
    cards,
    left_unreported,
    outcome_of,
    progress_of,
    show,
    supervisor_id,
    unreported,
)
from stepwire_temporal.loop.payloads import Admission
from stepwire_temporal.loop.requests import MAX_TEXT_LENGTH, post_once
from stepwire_temporal.runs.activity import current_run, open_session
from stepwire_temporal.runs.recovery import ending_of, wait_recovering

_STARTED = (
    "It is running in the background. Its result will arrive as a message. Carry on with other "
    "work, or end your reply to wait for it."
)


@activity.defn(name=payloads.RESERVE_CHILDREN)
async def reserve_children(admission: Admission) -> dict[str, str]:
    """Show a child for each call, up to the limit. Returns their sessions, by call id."""
    async with current_run() as run:
        run.check()
        await run.refresh()  # an earlier attempt may have been at work
        known = cards(run.record)
        for call in admission.calls:
            running = sum(child.status == "running" for child in known.values())
            if call.id not in known and running < admission.max_children:
                known[call.id] = child = ChildStatus(
                    f"{call.name}-{len(known) + 1}",
                    child_session(run.session_name, run.record.openings[0].run_id, call.id),
                    background=call.name in admission.background,
                )
                await show(run, call.id, child)
        return {call.id: known[call.id].session for call in admission.calls if call.id in known}


@activity.defn(name=payloads.AWAIT_CHILD)
async def await_child(call: ToolCall) -> None:
    """The step of a call that starts a child. It is always safe to repeat."""
    async with current_run() as run, run.step(label=call.name, call_id=call.id) as step:
        await run.refresh()
        if (child := cards(run.record).get(call.id)) is None:
            problem = "Too many children are running. Wait for one to finish, or stop one."
            raise ApplicationError(problem, non_retryable=True)
        output: object = {"child": child.name, "status": _STARTED}
        if not child.background:
            await wait_on_children(run, lambda: cards(run.record)[call.id].status != "running")
            run.check()  # after an abort, the child's words so far are no result
            child = cards(run.record)[call.id]
            output = await outcome_of(child)
            if child.status == "error":
                raise ApplicationError(output, non_retryable=True)
        step.write({"type": "tool-output-available", "toolCallId": call.id, "output": output})


@activity.defn(name=payloads.AWAIT_ANY_CHILD)
async def await_any_child() -> None:
    """The model has nothing to do until a child ends or somebody steers."""
    async with current_run() as run:

        def has_news() -> bool:
            statuses = {child.status for child in unreported(run).values()}
            return statuses != {"running"} or bool(run.record.transcript.pending_steers)

        await wait_on_children(run, has_news)
        run.check()


@activity.defn(name=payloads.PUBLISH_CALL)
async def publish_call(name: str) -> ToolCall:
    """In a background tool's child: make the call that a model would have made."""
    call = ToolCall("call", name)
    async with current_run() as run, run.step(label="start") as step:
        arguments = await run.resolve(orjson.loads(step.messages[0]["content"]))
        await step.send(
            {
                "type": "tool-input-available",
                "toolCallId": call.id,
                "toolName": name,
                "input": arguments,
            }
        )
    return call


async def collect(run: AgentRun) -> None:
    """Hand over each ended child's outcome as a steer, which the prompt takes in exactly once."""
    await _catch_up_after_suspension(run)
    for child in left_unreported(run):  # each branch that follows needs a report of its own
        await _report(run, child, f"{child.report_id}-{run.record.openings[0].run_id}")
    for child in unreported(run).values():
        if child.status != "running":
            await _report(run, child, child.report_id)


async def _report(run: AgentRun, child: ChildStatus, message_id: str) -> None:
    text = await outcome_of(child)
    if (excess := len(text) - MAX_TEXT_LENGTH) > 0:
        text = f"{text[:MAX_TEXT_LENGTH]}\n[Cut: {excess:,} more characters.]"
    text = f"[Report from {child.name}, not from the user]\n{text}"
    await post_once(run.feed, message_id, text, run_id=run.id)


async def wait_on_children(run: AgentRun, condition: Callable[[], bool]) -> None:
    """Wait for `condition` or an abort. Meanwhile, fail any child whose supervisor is gone."""

    async def recover() -> None:
        await _catch_up_after_suspension(run)
        await asyncio.gather(*(_fail_if_lost(run, *each) for each in _running(run).items()))

    async with run.abort_signal.interrupting():
        await wait_recovering(run.feed, condition, recover)


def _running(run: AgentRun) -> dict[str, ChildStatus]:
    return {key: child for key, child in cards(run.record).items() if child.status == "running"}


async def _catch_up_after_suspension(run: AgentRun) -> None:
    """Show which children ended while their supervisors slept, without waiting for them to wake."""
    if len(run.record.openings) > 1:
        for call_id, child in _running(run).items():
            async with open_session(child.session) as feed:
                current = progress_of(child, feed)
            if current.status != "running":
                with suppress(Refused):
                    await show(run, call_id, current)


async def _fail_if_lost(run: AgentRun, call_id: str, child: ChildStatus) -> None:
    since = run.record.openings[-1].timestamp
    if await ending_of(activity.client(), supervisor_id(child.session), since):
        await run.refresh()
        if call_id in _running(run):
            with suppress(Refused):
                lost = replace(child, status="error", latest="Its workflow is gone.")
                await show(run, call_id, lost)
