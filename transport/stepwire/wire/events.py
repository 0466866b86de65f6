"""Typed events: what a channel message means. `stepwire.wire.codec` converts both ways."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from stepwire.wire.message import Action, Headers
from stepwire.wire.ui import Part

RunReason = Literal["complete", "cancelled", "error"]
StepReason = Literal["complete", "failed", "cancelled"]
Decision = Literal["approved", "denied", "result", "error"]
WithdrawalReason = Literal["refused", "discarded", "busy"]

BUSY = "Another reply is in progress. Send this again when it has finished."
"""The error of a run that overlapped another and was turned away. Stored runs are known by it."""


@dataclass(kw_only=True, slots=True)
class Event:
    """What every event has. The server fills these in, so they are empty before a publish."""

    NAME: ClassVar[str]

    serial: str = ""
    timestamp: int = 0
    sender: str | None = None


@dataclass(kw_only=True, slots=True)
class Malformed(Event):
    """A message with one of our names that cannot be read."""

    problem: str


@dataclass(kw_only=True, slots=True)
class ClientEvent(Event):
    """An event that a POST to the gateway can name."""

    event_id: str = ""


@dataclass(kw_only=True, slots=True)
class Cancel(ClientEvent):
    """Asks to stop a run, named by its id or by the input that it answers."""

    NAME = "ai-cancel"

    run_id: str | None = None
    input_id: str | None = None


@dataclass(kw_only=True, slots=True)
class Withdrawal(ClientEvent):
    """Takes back an input that no run has taken. To a stock reader it is a cancel.

    With a `refusal`, which says why, the agent can also take back a steer or a message with a run.
    """

    NAME = "ai-cancel"

    input_id: str
    withdrawn: WithdrawalReason
    refusal: str | None = None


@dataclass(kw_only=True, slots=True)
class Input(ClientEvent):
    """Something for the agent to act on."""

    NAME = "ai-input"

    message_id: str
    parent: str | None = None
    run_client_id: str | None = None


@dataclass(kw_only=True, slots=True)
class UserPart(Input):
    """One part of a user's message. With `fork_of` it is an edit, with `run_id` a steer.

    `after_run` names the run that it follows, if that has no message for `parent` to name.
    `news` marks a resident agent's, which no person wrote though it may be in a caller's name.
    """

    part: Part
    ui_id: str
    fork_of: str | None = None
    run_id: str | None = None
    after_run: str | None = None
    news: bool = False
    metadata: dict[str, Any] | None = None


@dataclass(kw_only=True, slots=True)
class Regenerate(Input):
    """Asks for a reply in place of the message `regenerates`, or to carry on the run `retries`."""

    regenerates: str | None = None
    retries: str | None = None


@dataclass(kw_only=True, slots=True)
class Answer(Input):
    """Settles a tool call. `value` is a reason, a result or an error's text.

    With `fork`, the sender has copied the run's messages under the ids in `fork_ids` and expects
    a new run to carry on from there. The copies' content is never read.
    """

    run_id: str
    call_id: str
    decision: Decision
    value: Any = None
    asked_at: str | None = None
    """The serial of the request or question that it answers. A stock client names none."""
    fork: bool = False
    fork_ids: tuple[str, ...] = ()


@dataclass(kw_only=True, slots=True)
class AgentEvent(Event):
    """An event that only the agent may publish."""

    run_id: str
    invocation_id: str | None = None
    input_id: str | None = None
    parent: str | None = None
    run_client_id: str | None = None
    input_client_id: str | None = None


@dataclass(kw_only=True, slots=True)
class RunStart(AgentEvent):
    """Opens a run."""

    NAME = "ai-run-start"

    fork_of: str | None = None
    regenerates: str | None = None
    retries: str | None = None


@dataclass(kw_only=True, slots=True)
class RunResume(AgentEvent):
    """Hands a suspended run to a new invocation."""

    NAME = "ai-run-resume"


@dataclass(kw_only=True, slots=True)
class Closing(AgentEvent):
    """An event after which some attempts may write no more.

    `stream_lengths` gives, in code points and by serial, how much of those attempts' streams was
    accepted. Hosted Ably merges a later append into history, where nothing else would show it.
    """

    stream_lengths: dict[str, int] | None = None


@dataclass(kw_only=True, slots=True)
class RunSuspend(Closing):
    """Pauses a run until its pending calls are answered, or until `expires_at` (Unix ms)."""

    NAME = "ai-run-suspend"

    expires_at: int | None = None


@dataclass(kw_only=True, slots=True)
class RunEnd(Closing):
    """Ends a run."""

    NAME = "ai-run-end"

    reason: RunReason = "complete"
    error_code: str | None = None
    error_message: str | None = None


@dataclass(kw_only=True, slots=True)
class StepStart(AgentEvent):
    """Opens an attempt at a step. Of two attempts, the one with the higher `rank` is the later.

    A `seal` is an empty attempt that stands for a failure the workflow has already acted on.
    """

    NAME = "ai-step-start"

    step_id: str
    rank: str | None = None
    seal: bool = False
    label: str | None = None
    call_id: str | None = None


@dataclass(kw_only=True, slots=True)
class StepEnd(Closing):
    """Ends an attempt. `approvals` (call id to approval id) are asked for when the run suspends."""

    NAME = "ai-step-end"

    step_id: str
    start_serial: str
    reason: StepReason = "complete"
    finish_reason: str | None = None
    usage: dict[str, int] | None = None
    model: str | None = None
    approvals: dict[str, str] | None = None
    approvers: dict[str, str] | None = None
    """The role that must decide, for those of the approvals that have one, by call id."""
    error_message: str | None = None
    """Why it failed, in words that anyone may read."""
    retry_reason: str | None = None
    retry_after: int | None = None
    """After a failure that is waited out: the milliseconds until the next attempt."""
    shutdown: bool = False
    """Whether it failed only because its worker was shut down."""


@dataclass(kw_only=True, slots=True)
class Output(AgentEvent):
    """One UI chunk or, with a `status`, a stream: its creation, an append or its whole text."""

    NAME = "ai-output"

    message_id: str
    codec: Headers = field(default_factory=dict)
    data: Any = ""
    action: Action = Action.CREATE
    status: str | None = None
    stream_id: str | None = None
    step_id: str | None = None
    start_serial: str | None = None
    steers: list[str] | None = None

    @property
    def kind(self) -> str:
        return self.codec.get("kind", "")

    @property
    def call_id(self) -> str:
        return self.codec.get("toolCallId", "")

    @property
    def transient(self) -> bool:
        """Whether it is a data chunk for live viewers alone."""
        return self.flag("transient") and self.kind.startswith("data-")

    def flag(self, name: str) -> bool:
        return self.codec.get(name) == "true"


AGENT_EVENT_TYPES = (RunStart, RunResume, RunSuspend, RunEnd, StepStart, StepEnd, Output)
AGENT_EVENTS = frozenset(event_type.NAME for event_type in AGENT_EVENT_TYPES)
