"""A run's children, as its log records them. So they outlast continue-as-new and suspension."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import dropwhile
from typing import Literal

from stepwire.fold.run import Run
from stepwire.fold.transcript import Draft
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.feeds.files import load_prompt
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Output
from stepwire.wire.identity import child_run_id
from stepwire_temporal.runs.activity import open_session

_CHILD_PART = "data-child"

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
    return _children_in(run.transcript.drafts.values())


def _children_in(drafts: Iterable[Draft]) -> dict[str, ChildStatus]:
    return {
        slot.part["id"]: ChildStatus(**slot.part["data"])
        for draft in drafts
        if draft.role == "assistant"
        for slot in draft.slots
        if slot.part["type"] == _CHILD_PART
    }


def unreported(run: AgentRun) -> dict[str, ChildStatus]:
    """The children whose outcome the parent's model has not been given."""
    calls = run.open_state.calls if run.open_state else {}
    shown = {draft.id for draft in run.record.drafts}  # not their keys, which a fork changes
    return {
        call_id: child
        for call_id, child in cards(run.record).items()
        if child.report_id not in shown
        and call_id in calls
        and (child.background or not calls[call_id].result_by)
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
                child
                for child in _children_in(drafts).values()
                if child.background and not any(key.startswith(child.report_id) for key in shown)
            )
    return left


def progress_of(child: ChildStatus, feed: SavedFeed) -> ChildStatus:
    """A child's status, brought up to date from the child's own session."""
    if (run := feed.conversation.runs_by_id.get(child_run_id(feed.name))) is None:
        return child
    steps = list(run.work_steps.values())
    label = steps[-1][0].start.label if steps else None
    child = replace(child, steps=len(steps), latest=run.error or label or "")
    if run.end is None:
        return child
    return replace(child, status="stopped" if run.stopping else run.end.reason)


async def show(run: AgentRun, call_id: str, child: ChildStatus) -> None:
    """Publish a child's status, outside any step: a child outlives the step that started it."""
    output = run.event(
        Output,
        message_id=run.record.transcript.calls[call_id].draft.key,
        codec={"kind": _CHILD_PART, "id": call_id},
        data=asdict(child),
    )
    await run.feed.publish(output)


async def outcome_of(child: ChildStatus) -> str:
    """What came of a child that has ended, or whose parent has, for the parent's model."""
    if child.status == "error":
        return f"It failed: {child.latest}"
    async with open_session(child.session) as feed:
        run = feed.conversation.runs_by_id.get(child_run_id(child.session))
        if run and run.end and run.stopping:
            return f"It was stopped. {run.stop_reason}\n\n{run.findings or ''}".strip()
        if run and run.error:
            return f"It failed: {run.error}"
        if run is None or run.status != "complete":
            return "It was cancelled."
        messages = await load_prompt(feed, run.drafts)
    said = [message["content"] for message in messages if message["role"] != "user"]
    return (said[-1] if said else None) or "It gave no answer."


def supervisor_id(session_name: str) -> str:
    return f"{child_run_id(session_name)}-tether"
