"""`Agent`: a model, its instructions and tools, and the policies that they run under."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any

from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError
from stepwire_temporal.access import Authorize
from stepwire_temporal.agent.tools import Tool
from stepwire_temporal.agent.trimming import Trim, trim_prompt
from stepwire_temporal.runs.contracts import Overlap
from stepwire_temporal.runs.scope import check_overlap

DEFAULT_TASK_QUEUE = "stepwire"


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
    prompt_tokens: int | None = None
    trim: Trim = trim_prompt
    overlap: Overlap = "queue"
    approval_expiry: timedelta | None = None
    task_queue: str = DEFAULT_TASK_QUEUE
    authorize: Authorize | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.model, str) and self.model.strip()):
            raise ConfigurationError("An Agent needs a model's name, such as 'openai/gpt-4.1'.")
        if not (isinstance(self.max_steps, int) and self.max_steps > 0):
            raise ConfigurationError(f"max_steps must be 1 or more, not {self.max_steps!r}.")
        tokens = self.prompt_tokens
        if not (tokens is None or (isinstance(tokens, int) and tokens > 0)):
            raise ConfigurationError(f"prompt_tokens must be 1 or more, not {tokens!r}.")
        if not callable(self.trim):
            raise ConfigurationError(f"trim must be a function, not {self.trim!r}.")
        check_overlap(self.overlap)
        self._check_policies()
        self._check_tools()

    def _check_policies(self) -> None:
        for name in ("timeout", "tool_timeout", "heartbeat_timeout", "approval_expiry"):
            value = getattr(self, name)
            is_positive = isinstance(value, timedelta) and value > timedelta(0)
            if not (is_positive or (value is None and name == "approval_expiry")):
                raise ConfigurationError(f"{name} must be a positive timedelta, not {value!r}.")
        for name in ("retry", "tool_retry"):
            if not isinstance(value := getattr(self, name), RetryPolicy):
                raise ConfigurationError(f"{name} must be a Temporal RetryPolicy, not {value!r}.")

    def _check_tools(self) -> None:
        for tool in self.tools:
            if not isinstance(tool, Tool):
                raise ConfigurationError(f"{tool!r} is not a tool: decorate it with @tool.")
        for name, count in Counter(tool.name for tool in self.tools).items():
            if count > 1:
                raise ConfigurationError(f"{count} tools are called {name!r}.")
