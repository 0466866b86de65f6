"""What a POST asks for, and the ids that follow from it, so that asking twice changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepwire.errors import InvalidInput, Refused
from stepwire.fold.conversation import Conversation
from stepwire.fold.run import Run
from stepwire.fold.tree import Question
from stepwire.sessions.feeds.feed import Feed
from stepwire.wire.events import Answer, ClientEvent, Input, Output, UserPart
from stepwire.wire.identity import derive_id

_SECONDS_FOR_EACH_QUESTION = 1.0
_MAX_AWAITED_QUESTIONS = 3


class UnknownInput(InvalidInput):
    """The session has no event with the id that was given."""


@dataclass(frozen=True)
class Invocation:
    """Points at the input that a run should act on. It holds no content."""

    session_name: str
    input_event_id: str

    @classmethod
    def from_json(cls, body: Any) -> "Invocation":
        """Read a client's POST body. Other fields are left alone."""
        values = []
        for name in ("sessionName", "inputEventId"):
            value = body.get(name) if isinstance(body, Mapping) else None
            if not (value and isinstance(value, str)):
                raise InvalidInput(f"The body must be a JSON object with a string {name}.")
            values.append(value)
        return cls(*values)


class Plan(NamedTuple):
    """The run and invocation for an input, and the input that they should open with.

    `trigger` is None when there is nothing to open: that has happened, or is not yet due.
    """

    run_id: str
    invocation_id: str
    trigger: Input | None
    waiting: bool = False
    """Whether the run still needs other answers."""


async def find_input(feed: Feed, event_id: str) -> ClientEvent:
    """The event that a POST names. Raises if it is not in the session, or was refused."""
    await feed.await_verdict(event_id)
    if (received := feed.conversation.received.get(event_id)) is None:
        raise UnknownInput(f"Session {feed.name} has no input with the event id {event_id[:80]!r}.")
    if received.verdict.kind == "refuse":
        raise Refused(received.verdict.reason)
    if received.verdict.kind == "ignore" and isinstance(received.event, Input):
        raise Refused("This input names a run that the session does not have.")
    return received.event


async def await_earlier_questions(feed: Feed, event: Input) -> None:
    """Let the runs of the questions just ahead of `event` start first, since workflows race.

    One whose POST was refused never gets a run, so each is given only a moment.
    """

    def earlier() -> list[Question]:
        conversation = feed.conversation
        question = conversation.tree.owners.get(event.message_id)
        is_stopped = event.message_id in conversation.state.early_cancels
        if is_stopped or not isinstance(question, Question) or question.replies:
            return []
        return conversation.tree.unanswered_before(question)

    if count := min(len(earlier()), _MAX_AWAITED_QUESTIONS):
        await feed.until(lambda: not earlier(), count * _SECONDS_FOR_EACH_QUESTION)


def plan(feed: Feed, event: Input, invocation_id: str | None = None) -> Plan:
    """What `event` calls for. Unless one is given, the invocation's id is derived from that."""
    conversation = feed.conversation
    if isinstance(event, Answer):
        return _plan_continuation(feed, event, invocation_id)
    if isinstance(event, UserPart) and event.run_id:
        steered = conversation.runs_by_id[event.run_id]
        return Plan(steered.id, steered.invocation_id or "", None)
    if run_id := conversation.state.served.get(event.message_id):
        return Plan(run_id, conversation.runs_by_id[run_id].openings[0].invocation_id or "", None)
    invocation_id = invocation_id or derive_id(feed.name, "input", event.message_id)
    return Plan(invocation_id, invocation_id, event)


def _plan_continuation(feed: Feed, answer: Answer, invocation_id: str | None) -> Plan:
    run = feed.conversation.runs_by_id[feed.conversation.state.answered_run(answer)]
    for opening in run.openings:
        if opening.serial > answer.serial:
            return Plan(opening.run_id, opening.invocation_id or "", None)
    if run.end:
        raise Refused("This tool call's run has ended.")
    invocation_id = invocation_id or derive_id(feed.name, "after", run.invocation_id or run.id)
    if (trigger := final_answer(feed.conversation, run)) is None:
        return Plan(run.id, invocation_id, None, waiting=True)
    return Plan(invocation_id if trigger.fork else run.id, invocation_id, trigger)


def final_answer(conversation: Conversation, run: Run) -> Answer | None:
    """The answer with which a suspended run carries on, once every call has been settled."""
    state = conversation.state.runs.get(run.id)
    if not (state and state.suspension and state.settled):
        return None
    answers = [
        entry
        for entry in run.transcript.entries
        if not isinstance(entry, Output | UserPart) and entry.serial > run.openings[-1].serial
    ]
    # A client that forked is showing its copy, and nothing else would reach it.
    return max(answers, key=lambda answer: (answer.fork, answer.serial), default=None)
