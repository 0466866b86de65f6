"""What passes between the agent's workflow and its activities. It is stored in history."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio.common import RetryPolicy

from stepwire.sessions.step import Outcome
from stepwire_temporal.runs.contracts import Overlap

POLICY = "stepwire.agent.policy"
INFER = "stepwire.agent.infer"
TOOL = "stepwire.agent.tool"
TOOL_FAILED = "stepwire.agent.tool_failed"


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
class Policy:
    """The agent's settings as they were when a workflow began, so that a deploy can change them."""

    inference: ActivityPolicy
    any_tool: ActivityPolicy
    special_tools: dict[str, ActivityPolicy] = field(default_factory=dict)
    overlap: Overlap = "queue"
    expiry_seconds: float | None = None


@dataclass(frozen=True)
class Inference:
    outcome: Outcome
    go_on: bool
    """Whether the model has more to read, once any calls have been run."""


@dataclass(frozen=True)
class ToolFailure:
    call_id: str
    step_id: str
    rank: str
    message: str
