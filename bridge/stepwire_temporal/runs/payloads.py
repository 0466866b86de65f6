"""What passes between workflows and activities. All of it is stored in workflow history."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal

from temporalio.api.common.v1 import RetryPolicy as RetryPolicyMessage
from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError
from stepwire.sessions.agent.invocation import Invocation
from stepwire.sessions.agent.step import ToolCall

DEFAULT_TASK_QUEUE = "stepwire"
"""The Temporal task queue of an app that names none."""

OPEN = "stepwire.run.open"
CHECK_TURN = "stepwire.run.check_turn"
WAIT = "stepwire.run.wait"
FAIL_STEP = "stepwire.run.seal"
CLOSE = "stepwire.run.close"
RECOVER = "stepwire.run.tend"
TOOL_FAILED = "stepwire.agent.tool_failed"
RUN_ACTIVITIES = (OPEN, CHECK_TURN, WAIT, FAIL_STEP, CLOSE, RECOVER)

STOPPED = "stepwire.run.stopped"
"""The signal that tells a workflow of a Stop which none of its activities has heard."""

GUARD_WORKFLOW = "stepwire.guard"
SESSION_MEMO = "stepwire.session"
"""On the first workflow of a run, whose id is that of the run."""

HOOKS_WORKFLOW = "stepwire.hooks"
HOOKS_MEMO = "stepwire.has_hooks"

RUN_CANCELLED = "RunCancelled"
"""The type of the failure that an activity reports when its run was stopped."""

Overlap = Literal["queue", "interrupt", "reject"]
"""What a message does during a run: it waits for that run, stops it, or is turned away."""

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
    """Set when this continues another workflow run, whose unfinished steps it must fail."""
    has_hooks: bool = False
    """Whether the app that started the workflow has any."""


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
    is_unguarded: bool = False


@dataclass(frozen=True)
class GuardInput:
    """A run, and the workflow type that continues it."""

    ref: RunRef
    workflow: str


@dataclass(frozen=True)
class WatchedRun:
    """A run by its first id, and how many of its suspensions need no more telling."""

    session_name: str
    run_id: str
    suspensions: int = 0


def guard_workflow_id(workflow_id: str, workflow_run_id: str) -> str:
    return f"{workflow_id}-guard-{workflow_run_id[-8:]}"


def hooks_workflow_id(first_run_id: str) -> str:
    return f"{first_run_id}-hooks"


@dataclass(frozen=True)
class ToolFailure:
    call_id: str
    step_id: str
    rank: str
    message: str


def check_retry(name: str, policy: RetryPolicy) -> None:
    for interval in (policy.initial_interval, policy.maximum_interval or timedelta(0)):
        if not isinstance(interval, timedelta):
            raise ConfigurationError(f"The intervals of {name} are timedeltas, not {interval!r}.")
    try:
        policy.apply_to_proto(RetryPolicyMessage())
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"Temporal would refuse {name}: {error}.") from None


@dataclass(frozen=True)
class ActivityPolicy:
    """An activity's options in a form that any payload converter can carry. Times are seconds."""

    timeout: float
    heartbeat_timeout: float
    attempts: int
    first_backoff: float
    backoff_factor: float
    longest_backoff: float | None
    final_error_types: list[str]
    task_queue: str | None

    @classmethod
    def of(
        cls,
        timeout: timedelta,
        heartbeat_timeout: timedelta,
        retry: RetryPolicy,
        task_queue: str | None = None,
    ) -> "ActivityPolicy":
        """The policy with these options."""
        check_retry("retry", retry)
        return cls(
            timeout.total_seconds(),
            heartbeat_timeout.total_seconds(),
            retry.maximum_attempts,
            retry.initial_interval.total_seconds(),
            retry.backoff_coefficient,
            retry.maximum_interval.total_seconds() if retry.maximum_interval else None,
            list(retry.non_retryable_error_types or ()),
            task_queue,
        )

    def options(self) -> dict[str, Any]:
        """Its options, as keywords for `workflow.execute_activity`."""
        longest = timedelta(seconds=self.longest_backoff) if self.longest_backoff else None
        return {
            "start_to_close_timeout": timedelta(seconds=self.timeout),
            "heartbeat_timeout": timedelta(seconds=self.heartbeat_timeout),
            "task_queue": self.task_queue,
            "retry_policy": RetryPolicy(
                initial_interval=timedelta(seconds=self.first_backoff),
                backoff_coefficient=self.backoff_factor,
                maximum_interval=longest,
                maximum_attempts=self.attempts,
                non_retryable_error_types=self.final_error_types,
            ),
        }
