"""A run's children, as its log records them. So they outlast continue-as-new and suspension."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import dropwhile
from typing import Literal

from stepwire.fold.run import Run
from stepwire.fold.transcript import Draft
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.feeds.files import load_prompt
from stepwire.wire.events import Output
from stepwire.wire.identity import child_run_id
from stepwire_temporal.runs.activity import open_session

_KIND = "data-child"

Status = Literal["running", "complete", "stopped", "cancelled", "error"]


@dataclass(frozen=True)
class ChildStatus:
    """A `data-child` part. It stands in the message of its call, and has that call's id."""

    name: str
    """What the parent's model calls the child."""
    session: str
    background: bool
    status: Status = "running"
    steps: int = 0
    latest: str = ""
    """The label of the child's newest step or, if it failed, why."""

    @property
    def report_id(self) -> str:
        return f"{child_run_id(self.session)}-report"


def cards(run: Run) -> dict[str, ChildStatus]:
    """Each child, by the id of the call that started it."""
    return _cards_in(run.transcript.drafts.values())


def _cards_in(drafts: Iterable[Draft]) -> dict[str, ChildStatus]:
    return {
        slot.part["id"]: ChildStatus(**slot.part["data"])
        for draft in drafts
        if draft.role == "assistant"
        for slot in draft.slots
        if slot.part["type"] == _KIND
    }


def unreported(run: AgentRun) -> dict[str, ChildStatus]:
    """The children whose outcome the parent's model has not been given."""
    calls = run.open_state.calls if run.open_state else {}
    shown = {draft.id for draft in run.record.drafts}  # not their keys, which a fork changes
    return {
        call_id: card
        for call_id, card in cards(run.record).items()
        if card.report_id not in shown
        and call_id in calls
        and (card.background or not calls[call_id].result_by)
    }


def left_unreported(run: AgentRun) -> list[ChildStatus]:
    """Background children of earlier runs that ended too soon to give the model their outcomes."""
    path = run.feed.conversation.tree.path(through=run.record)
    left: list[ChildStatus] = []
    shown: list[str] = []
    for record, drafts in dropwhile(lambda each: each.node is not run.record, reversed(path)):
        if not isinstance(record, Run):
            continue
        if record.status == "complete" and len(drafts) == len(record.drafts):
            break  # it read every report, and no regeneration has cut one away
        shown += (draft.id for draft in drafts)
        if record.end:
            left[:0] = (
                card
                for card in _cards_in(drafts).values()
                if card.background and not any(key.startswith(card.report_id) for key in shown)
            )
    return left


async def show(run: AgentRun, call_id: str, card: ChildStatus) -> None:
    """Outside any step, since a child outlives the step that started it."""
    output = run.event(
        Output,
        message_id=run.record.transcript.calls[call_id].draft.key,
        codec={"kind": _KIND, "id": call_id},
        data=asdict(card),
    )
    await run.feed.publish(output)


async def outcome_of(card: ChildStatus) -> str:
    """What came of a child that has ended, or whose parent has, for the parent's model."""
    if card.status == "error":
        return f"It failed: {card.latest}"
    async with open_session(card.session) as feed:
        child = feed.conversation.runs_by_id.get(child_run_id(card.session))
        if child and child.end and child.stopping:
            return f"It was stopped. {child.stop_reason}\n\n{child.findings or ''}".strip()
        if child and child.error:
            return f"It failed: {child.error}"
        if child is None or child.status != "complete":
            return "It was cancelled."
        messages = await load_prompt(feed, child.drafts)
    said = [message["content"] for message in messages if message["role"] != "user"]
    return (said[-1] if said else None) or "It gave no answer."


def supervisor_id(session_name: str) -> str:
    return f"{child_run_id(session_name)}-tether"
