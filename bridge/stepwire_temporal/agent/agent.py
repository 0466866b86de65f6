"""`Agent`: a model, its instructions and tools, and the policies that they run under."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any

from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError
from stepwire_temporal.access import Authorize
from stepwire_temporal.agent.contracts import check_retry
from stepwire_temporal.agent.tools import Tool
from stepwire_temporal.agent.trimming import Trim, trim_prompt
from stepwire_temporal.runs.contracts import Overlap
from stepwire_temporal.runs.scope import check_overlap

DEFAULT_TASK_QUEUE = "stepwire"
_OPTIONAL = ("approval_expiry", "max_history_events", "prompt_tokens")


def _three_attempts() -> RetryPolicy:
    return RetryPolicy(initial_interval=timedelta(seconds=1), maximum_attempts=3)


@dataclass(frozen=True)
class Agent:
    """A chat agent.

    Args:
        model: Any litellm model, such as `openai/gpt-4.1`.
        model_options: Passed to litellm with each request, such as `temperature`.
        retry: For model calls.
        timeout: For one attempt at a model call.
        tool_retry: For tools that set none of their own.
        tool_timeout: For one attempt at a tool that sets none of its own.
        heartbeat_timeout: How long a worker may be silent before its step is tried again.
        max_steps: The most model calls in one run.
        max_children: The most sub-agents and background tools that one run has going at once.
        max_history_events: Continue as new at this length, if Temporal has not yet suggested it.
        findings_timeout: How long a stopped run may take to sum up.
        prompt_tokens: How long a prompt may be. By default, 80% of the model's context window.
        trim: Shortens a longer prompt, given the messages and that limit. It may be async.
        overlap: What a message does when it arrives during a run: `queue`, `interrupt`, `reject`.
        approval_expiry: How long an approval or a browser tool waits. By default, for ever.
        authorize: Decides who may do what, at the gateway.
    """

    model: str
    instructions: str = ""
    tools: Sequence[Tool[..., Any]] = ()
    _: KW_ONLY
    model_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    retry: RetryPolicy = field(default_factory=_three_attempts)
    timeout: timedelta = timedelta(minutes=10)
    tool_retry: RetryPolicy = field(default_factory=_three_attempts)
    tool_timeout: timedelta = timedelta(minutes=10)
    heartbeat_timeout: timedelta = timedelta(seconds=10)
    max_steps: int = 50
    max_children: int = 8
    max_history_events: int | None = None
    findings_timeout: timedelta = timedelta(seconds=30)
    prompt_tokens: int | None = None
    trim: Trim = trim_prompt
    overlap: Overlap = "queue"
    approval_expiry: timedelta | None = None
    task_queue: str = DEFAULT_TASK_QUEUE
    authorize: Authorize | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.model, str) and self.model.strip()):
            raise ConfigurationError("An Agent needs a model's name, such as 'openai/gpt-4.1'.")
        object.__setattr__(self, "model", self.model.strip())
        if not isinstance(self.instructions, str):
            raise ConfigurationError(f"instructions must be text, not {self.instructions!r}.")
        for name in ("max_steps", "max_children", "max_history_events", "prompt_tokens"):
            value = getattr(self, name)
            is_positive = isinstance(value, int) and value > 0
            if not (is_positive or (value is None and name in _OPTIONAL)):
                raise ConfigurationError(f"{name} must be 1 or more, not {value!r}.")
        if not callable(self.trim):
            raise ConfigurationError(f"trim must be a function, not {self.trim!r}.")
        check_overlap(self.overlap)
        self._check_policies()
        self._check_tools()

    def _check_policies(self) -> None:
        for name in (
            "timeout",
            "tool_timeout",
            "heartbeat_timeout",
            "findings_timeout",
            "approval_expiry",
        ):
            value = getattr(self, name)
            is_positive = isinstance(value, timedelta) and value > timedelta(0)
            if not (is_positive or (value is None and name in _OPTIONAL)):
                raise ConfigurationError(f"{name} must be a positive timedelta, not {value!r}.")
        check_retry("retry", self.retry)
        check_retry("tool_retry", self.tool_retry)

    def _check_tools(self) -> None:
        if not isinstance(self.tools, Iterable):
            raise ConfigurationError(f"tools must be a list, not {self.tools!r}.")
        object.__setattr__(self, "tools", list(self.tools))
        for tool in self.tools:
            if not isinstance(tool, Tool):
                raise ConfigurationError(f"{tool!r} is not a tool: decorate it with @tool.")
        for name, count in Counter(tool.name for tool in self.tools).items():
            if count > 1:
                raise ConfigurationError(f"{count} tools are called {name!r}.")
