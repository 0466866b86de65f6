"""What passes between the agent's workflow and its activities. It is stored in history."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from temporalio.api.common.v1 import RetryPolicy as RetryPolicyMessage
from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError
from stepwire.sessions.agent.step import Outcome, ToolCall
from stepwire_temporal.runs.contracts import Overlap

WORKFLOW = "stepwire.agent"
STEER = "steer"
STOP = "stop"

POLICY = "stepwire.agent.policy"
INFER = "stepwire.agent.infer"
TOOL = "stepwire.agent.tool"
PUBLISH_STOP = "stepwire.agent.halt"
WRITE_FINDINGS = "stepwire.agent.sum_up"
WRITE_FALLBACK_FINDINGS = "stepwire.agent.sum_up_plainly"
RESERVE_CHILDREN = "stepwire.child.admit"
AWAIT_CHILD = "stepwire.child.follow"
AWAIT_ANY_CHILD = "stepwire.child.idle"
PUBLISH_CALL = "stepwire.child.begin"

# Why a workflow refuses a steer or a stop.
STOPPING = "The run is stopping."
CONCLUDING = "The run is concluding."
SUSPENDING = "The run is suspending."
NO_MODEL = "A background tool has no model to read a steer."


def for_role(activity_name: str, role: str) -> str:
    """An activity's name for one agent of a tree. A role is a path of tool names, like `.logs`."""
    return activity_name + role


@dataclass(frozen=True)
class RemainingBudget:
    """What is left of a child's budget. `deadline` is in Unix seconds."""

    steps: int | None = None
    tokens: int | None = None
    deadline: float | None = None

    def after_step(self, tokens: int) -> "RemainingBudget":
        return replace(
            self,
            steps=None if self.steps is None else self.steps - 1,
            tokens=None if self.tokens is None else self.tokens - tokens,
        )

    @property
    def spent(self) -> str | None:
        """Which part has run out, if any."""
        left = {"steps": self.steps, "tokens": self.tokens}
        return next(
            (name for name, count in left.items() if count is not None and count <= 0), None
        )


@dataclass(frozen=True)
class AgentInput:
    """The workflow's input. An `Invocation` reads as one with every default."""

    session_name: str
    input_event_id: str
    role: str = ""
    tool: str | None = None
    """Set for a child that runs one tool, and no model."""
    allowance: RemainingBudget = field(default_factory=RemainingBudget)
    steers: list[str] = field(default_factory=list)
    """Accepted before a continue-as-new, and not yet read."""
    go_on: bool = True
    """False if the model had finished by then, so that only news calls it again."""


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


@dataclass(frozen=True)
class Delegate:
    """A tool whose calls become children."""

    background: bool
    task_queue: str | None
    is_agent: bool = False
    steps: int | None = None
    tokens: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Policy:
    """The agent's settings as they were when a workflow began, so that a deploy can change them."""

    inference: ActivityPolicy
    any_tool: ActivityPolicy
    special_tools: dict[str, ActivityPolicy] = field(default_factory=dict)
    overlap: Overlap = "queue"
    expiry_seconds: float | None = None
    delegates: dict[str, Delegate] = field(default_factory=dict)
    max_children: int = 0
    max_history_events: int | None = None
    findings_seconds: float = 30


@dataclass(frozen=True)
class InferInput:
    steers: list[str]
    """The ids of accepted steers, which the prompt must not miss."""
    only_for_news: bool
    """Whether the model has had its say, and is to be called only if a steer is unread."""


@dataclass(frozen=True)
class Inference:
    outcome: Outcome
    go_on: bool
    """Whether the model has more to read, once any calls have been run."""
    needs_input: bool = False
    awaits_children: bool = False
    tokens: int | None = None
    """What the model call used. None if there was no call to make."""


@dataclass(frozen=True)
class Admission:
    calls: list[ToolCall]
    background: list[str]
    """The names of the tools that run in the background."""
    max_children: int


@dataclass(frozen=True)
class StopRequest:
    reason: str
    by: str | None = None
    record: str | None = None
    """The key of a ledger record with the real reason, since history outlives a deletion."""


@dataclass(frozen=True)
class Findings:
    """What a stopped run had established. As a workflow's result, it has none of the words."""

    reason: str
    text: str
