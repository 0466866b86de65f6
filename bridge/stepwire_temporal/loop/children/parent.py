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
    show,
    supervisor_id,
    unreported,
)
from stepwire_temporal.loop.inputs import MAX_TEXT_LENGTH, post_once
from stepwire_temporal.loop.payloads import Admission
from stepwire_temporal.runs.activity import current_run
from stepwire_temporal.runs.recovery import ending_of

_TENDING_INTERVAL = 3.0
_STARTED = (
    "It is running in the background. Its result will arrive as a message. Carry on with other "
    "work, or end your reply to wait for it."
)


@activity.defn(name=payloads.RESERVE_CHILDREN)
async def reserve_children(admission: Admission) -> dict[str, str]:
    """Give a card to each call that there is room for. Returns their sessions, by call id."""
    async with current_run() as run:
        run.check()
        await run.refresh()  # an earlier attempt may have been at work
        known = cards(run.record)
        for call in admission.calls:
            running = sum(card.status == "running" for card in known.values())
            if call.id not in known and running < admission.max_children:
                known[call.id] = card = ChildStatus(
                    f"{call.name}-{len(known) + 1}",
                    child_session(run.session_name, run.record.openings[0].run_id, call.id),
                    background=call.name in admission.background,
                )
                await show(run, call.id, card)
        return {call.id: known[call.id].session for call in admission.calls if call.id in known}


@activity.defn(name=payloads.AWAIT_CHILD)
async def await_child(call: ToolCall) -> None:
    """The step of a call that starts a child. It is always safe to repeat."""
    async with current_run() as run, run.step(label=call.name, call_id=call.id) as step:
        await run.refresh()
        if (card := cards(run.record).get(call.id)) is None:
            problem = "Too many children are running. Wait for one to finish, or stop one."
            raise ApplicationError(problem, non_retryable=True)
        output: object = {"child": card.name, "status": _STARTED}
        if not card.background:
            await wait_on_children(run, lambda: cards(run.record)[call.id].status != "running")
            run.check()  # after an abort, the child's words so far are no result
            card = cards(run.record)[call.id]
            output = await outcome_of(card)
            if card.status == "error":
                raise ApplicationError(output, non_retryable=True)
        step.write({"type": "tool-output-available", "toolCallId": call.id, "output": output})


@activity.defn(name=payloads.AWAIT_ANY_CHILD)
async def await_any_child() -> None:
    """The model has nothing to do until a child ends or somebody steers."""
    async with current_run() as run:

        def has_news() -> bool:
            statuses = {card.status for card in unreported(run).values()}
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
    for card in left_unreported(run):  # each branch that follows needs a report of its own
        await _report(run, card, f"{card.report_id}-{run.record.openings[0].run_id}")
    for card in unreported(run).values():
        if card.status != "running":
            await _report(run, card, card.report_id)


async def _report(run: AgentRun, card: ChildStatus, message_id: str) -> None:
    text = await outcome_of(card)
    if (excess := len(text) - MAX_TEXT_LENGTH) > 0:
        text = f"{text[:MAX_TEXT_LENGTH]}\n[Cut: {excess:,} more characters.]"
    text = f"[Report from {card.name}, not from the user]\n{text}"
    await post_once(run.feed, message_id, text, run_id=run.id)


async def wait_on_children(run: AgentRun, condition: Callable[[], bool]) -> None:
    """Wait for `condition` or an abort. Meanwhile, write off any child whose tether is gone."""
    async with run.abort_signal.interrupting():
        while not await run.feed.until(condition, _TENDING_INTERVAL):
            await asyncio.gather(
                *(
                    _write_off_if_lost(run, call_id, card)
                    for call_id, card in cards(run.record).items()
                    if card.status == "running"
                )
            )


async def _write_off_if_lost(run: AgentRun, call_id: str, card: ChildStatus) -> None:
    since = run.record.openings[-1].timestamp
    if await ending_of(activity.client(), supervisor_id(card.session), since):
        await run.refresh()
        if cards(run.record)[call_id].status == "running":
            with suppress(Refused):
                lost = replace(card, status="error", latest="Its workflow is gone.")
                await show(run, call_id, lost)
