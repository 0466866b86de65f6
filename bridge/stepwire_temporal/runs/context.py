"""How an activity learns its run and its step id, with no argument passed by hand."""

import json
from collections import Counter
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload

from stepwire_temporal.runs.payloads import RunRef

HEADER = "stepwire"
SUBJECT_HEADER = "stepwire-subject"

_SUBJECT_ATTRIBUTE = "_stepwire_subject"


@dataclass(frozen=True)
class RunHeader:
    """What a workflow tells each of its activities, in a header."""

    run: RunRef | None = None
    generation: str = ""
    """Set after continue-as-new or a workflow retry, when activity ids start again."""
    slot: str = ""
    """Stands in for an id that is used again, or a local activity's, which a back-off changes."""

    def step_id(self, invocation_id: str, activity_id: str) -> str:
        return "-".join(filter(None, (invocation_id, self.slot or activity_id, self.generation)))

    def to_payload(self) -> Payload:
        return _as_payload(self)

    @classmethod
    def from_payload(cls, payload: Payload | None) -> "RunHeader":
        if payload is None:
            return cls()
        fields = json.loads(payload.data)
        return cls(fields["run"] and RunRef(**fields["run"]), fields["generation"], fields["slot"])


class StepSlots:
    """Gives `RunHeader.slot`. Temporal lets a finished activity's id be used again."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def next_for(self, activity_id: str) -> str:
        """Nothing for an id's first use, and after that a name that no step has had."""
        self._uses[activity_id] += 1
        return f"{activity_id}~{uses}" if (uses := self._uses[activity_id]) > 1 else ""


@dataclass(frozen=True)
class Subject:
    """The conversation that a workflow or an activity works for, as far as that is known.

    Only work that has one keeps its exceptions private. The rest merely shares our worker.
    """

    session: str | None = None
    run_id: str | None = None

    def to_payload(self) -> Payload:
        return _as_payload(self)

    @classmethod
    def from_payload(cls, payload: Payload | None) -> "Subject | None":
        if payload is None:
            return None
        fields = json.loads(payload.data)
        return cls(fields["session"], fields["run_id"])


def _as_payload(header: RunHeader | Subject) -> Payload:
    # Not through the payload converter, which is the user's.
    return Payload(metadata={"encoding": b"json/plain"}, data=json.dumps(asdict(header)).encode())


@dataclass
class ActivityContext:
    header: RunHeader = field(default_factory=RunHeader)
    subject: Subject | None = None
    heartbeat_details: tuple[Any, ...] | None = None
    """The activity's own last details, which our heartbeats must not erase."""
    has_opened_step: bool = False


activity_context: ContextVar[ActivityContext | None] = ContextVar("stepwire", default=None)


def current_subject() -> Subject | None:
    if workflow.in_workflow():
        return getattr(workflow.instance(), _SUBJECT_ATTRIBUTE, None)
    context = activity_context.get()
    return context.subject if context else None


def set_subject(subject: Subject) -> None:
    if workflow.in_workflow():
        setattr(workflow.instance(), _SUBJECT_ATTRIBUTE, subject)
    elif context := activity_context.get():
        context.subject = subject


def step_id_for(invocation_id: str) -> str:
    """The current activity's step id, `<invocation id>-<activity id>`. Its retries share it.

    With `StepwirePlugin` it also stays unique across continue-as-new and workflow retries.
    """
    set_subject(current_subject() or Subject(run_id=invocation_id))
    header = (activity_context.get() or ActivityContext()).header
    return header.step_id(invocation_id, activity.info().activity_id)
