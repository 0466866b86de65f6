"""The parent's activities: admit children, wait for them, and collect what they found."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import orjson
from temporalio import activity
from temporalio.exceptions import ApplicationError

from stepwire.errors import Refused
from stepwire.sessions.agent.run import tenure_of
from stepwire.sessions.agent.step import ToolCall
from stepwire.sessions.agent.tenure import Tenure
from stepwire.sessions.feeds.large import whole_value
from stepwire_temporal.agent import contracts
from stepwire_temporal.agent.children.cards import (
    Card,
    cards,
    left_unreported,
    outcome_of,
    show,
    unreported,
)
from stepwire_temporal.agent.children.names import child_session, tether_id
from stepwire_temporal.agent.contracts import Admission
from stepwire_temporal.agent.control.posting import MAX_TEXT_LENGTH, post_once
from stepwire_temporal.runs.steps import adopted_run, attempt
from stepwire_temporal.runs.upkeep import Upkeep

_TENDING_INTERVAL = 3.0
_STARTED = (
    "It is running in the background. Its result will arrive as a message. Carry on with other "
    "work, or end your reply to wait for it."
)


@activity.defn(name=contracts.ADMIT)
async def admit(admission: Admission) -> dict[str, str]:
    """Give a card to each call that there is room for. Returns their sessions, by call id."""
    async with adopted_run() as run:
        tenure = tenure_of(run)
        tenure.check()
        await tenure.feed.refresh()  # an earlier attempt may have been at work
        known = cards(tenure.run)
        for call in admission.calls:
            running = sum(card.status == "running" for card in known.values())
            if call.id not in known and running < admission.max_children:
                known[call.id] = card = Card(
                    f"{call.name}-{len(known) + 1}",
                    child_session(tenure.feed.name, tenure.run.openings[0].run_id, call.id),
                    background=call.name in admission.background,
                )
                await show(tenure, call.id, card)
        return {call.id: known[call.id].session for call in admission.calls if call.id in known}


@activity.defn(name=contracts.FOLLOW)
async def follow(call: ToolCall) -> None:
    """The step of a call that starts a child. It is always safe to repeat."""
    async with adopted_run() as run, attempt(run, label=call.name, call_id=call.id) as step:
        tenure = tenure_of(run)
        await tenure.feed.refresh()
        if (card := cards(tenure.run).get(call.id)) is None:
            problem = "Too many children are running. Wait for one to finish, or stop one."
            raise ApplicationError(problem, non_retryable=True)
        output: object = {"child": card.name, "status": _STARTED}
        if not card.background:
            await wait_on_children(tenure, lambda: cards(tenure.run)[call.id].status != "running")
            tenure.check()  # after an abort, the child's words so far are no result
            card = cards(tenure.run)[call.id]
            output = await outcome_of(card)
            if card.status == "error":
                raise ApplicationError(output, non_retryable=True)
        step.write({"type": "tool-output-available", "toolCallId": call.id, "output": output})


@activity.defn(name=contracts.IDLE)
async def idle() -> None:
    """The model has nothing to do until a child ends or somebody steers."""
    async with adopted_run() as run:
        tenure = tenure_of(run)

        def has_news() -> bool:
            statuses = {card.status for card in unreported(tenure).values()}
            return statuses != {"running"} or bool(tenure.run.transcript.pending_steers)

        await wait_on_children(tenure, has_news)
        tenure.check()


@activity.defn(name=contracts.BEGIN)
async def begin(name: str) -> ToolCall:
    """In a background tool's child: make the call that a model would have made."""
    call = ToolCall("call", name)
    async with adopted_run() as run, attempt(run, label="start") as step:
        arguments = await whole_value(
            tenure_of(run).feed, orjson.loads(step.messages[0]["content"])
        )
        await step.send(
            {
                "type": "tool-input-available",
                "toolCallId": call.id,
                "toolName": name,
                "input": arguments,
            }
        )
    return call


async def collect(tenure: Tenure) -> None:
    """Hand over each ended child's outcome as a steer, which the prompt takes in exactly once."""
    for card in left_unreported(tenure):  # each branch that follows needs a report of its own
        await _report(tenure, card, f"{card.report_id}-{tenure.run.openings[0].run_id}")
    for card in unreported(tenure).values():
        if card.status != "running":
            await _report(tenure, card, card.report_id)


async def _report(tenure: Tenure, card: Card, message_id: str) -> None:
    text = await outcome_of(card)
    if (excess := len(text) - MAX_TEXT_LENGTH) > 0:
        text = f"{text[:MAX_TEXT_LENGTH]}\n[Cut: {excess:,} more characters.]"
    text = f"[Report from {card.name}, not from the user]\n{text}"
    await post_once(tenure.feed, message_id, text, run_id=tenure.run_id)


async def wait_on_children(tenure: Tenure, condition: Callable[[], bool]) -> None:
    """Wait for `condition` or an abort. Meanwhile, write off any child whose tether is gone."""
    async with tenure.abort_signal.interrupting():
        while not await tenure.feed.until(condition, _TENDING_INTERVAL):
            await asyncio.gather(
                *(
                    _write_off_if_lost(tenure, call_id, card)
                    for call_id, card in cards(tenure.run).items()
                    if card.status == "running"
                )
            )


async def _write_off_if_lost(tenure: Tenure, call_id: str, card: Card) -> None:
    upkeep, since = Upkeep(activity.client(), "", ""), tenure.run.openings[-1].timestamp
    if await upkeep.ending_of(tether_id(card.session), since):
        await tenure.feed.refresh()
        if cards(tenure.run)[call_id].status == "running":
            with suppress(Refused):
                lost = replace(card, status="error", latest="Its workflow is gone.")
                await show(tenure, call_id, lost)
