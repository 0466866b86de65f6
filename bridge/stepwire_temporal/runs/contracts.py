"""What passes between workflows and activities. All of it is stored in workflow history."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from stepwire.sessions.agent.invocation import Invocation
from stepwire.sessions.agent.step import ToolCall

OPEN = "stepwire.run.open"
WAIT = "stepwire.run.wait"
FAIL_STEP = "stepwire.run.seal"
CLOSE = "stepwire.run.close"
RECOVER = "stepwire.run.tend"
TOOL_FAILED = "stepwire.agent.tool_failed"
RUN_ACTIVITIES = (OPEN, WAIT, FAIL_STEP, CLOSE, RECOVER)

RUN_CANCELLED = "RunCancelled"
"""The type of the failure that an activity reports when its run was stopped."""

Overlap = Literal["queue", "interrupt", "reject"]

_LAST_ATTEMPT = 999_999


def attempt_rank(scheduled: datetime, attempt: int = _LAST_ATTEMPT) -> str:
    """Orders a step's attempts. The number alone would not do: a reset starts it again."""
    return f"{int(scheduled.timestamp() * 1000):015d}.{attempt:06d}"


@dataclass(frozen=True)
class RunRef:
    """All that a process needs to adopt a run."""

    session_name: str
    run_id: str
    invocation_id: str


@dataclass(frozen=True)
class OpenRunInput:
    invocation: Invocation
    seal_rank: str | None
    """Set when this continues another workflow run, whose unfinished steps it must seal."""


@dataclass(frozen=True)
class OpenRunResult:
    ref: RunRef
    cancelled: bool = False
    resumed: bool = False
    caller: str | None = None
    approved_calls: list[ToolCall] = field(default_factory=list)
    must_wait: bool = False
    retries: str | None = None


@dataclass(frozen=True)
class WaitInput:
    ref: RunRef
    overlap: str


@dataclass(frozen=True)
class FailStepInput:
    ref: RunRef
    step_id: str
    rank: str


@dataclass(frozen=True)
class CloseRunInput:
    ref: RunRef
    ending: Literal["complete", "suspend", "cancelled", "error"]
    error: str | None = None
    expiry_seconds: float | None = None


@dataclass(frozen=True)
class GuardInput:
    """A run, and the workflow type that continues it."""

    ref: RunRef
    workflow: str


@dataclass(frozen=True)
class ToolFailure:
    call_id: str
    step_id: str
    rank: str
    message: str
