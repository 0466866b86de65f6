"""`Agent`: a model, its instructions and tools, and the policies that they run under."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Annotated, Any

from pydantic import GetPydanticSchema
from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError
from stepwire.options import Count, Duration, Name, checked
from stepwire_temporal.access import Authorize
from stepwire_temporal.agent.tools import Tool
from stepwire_temporal.agent.trimming import Trim, trim_prompt
from stepwire_temporal.runs.naming import AppName, name_where_made
from stepwire_temporal.runs.payloads import DEFAULT_TASK_QUEUE, Overlap, check_retry

# Tools may come in any iterable, and are kept as a list.
_AnyIterable = GetPydanticSchema(lambda _, schema_of: schema_of(Iterable))


def _three_attempts() -> RetryPolicy:
    return RetryPolicy(initial_interval=timedelta(seconds=1), maximum_attempts=3)


@checked
@dataclass(frozen=True)
class Agent:
    """A chat agent.

    Args:
        model: Any litellm model, such as `openai/gpt-4.1`.
        name: Tells its work from another app's. The default comes from where it is defined.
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

    model: Name
    instructions: str = ""
    tools: Annotated[Sequence[Tool[..., Any]], _AnyIterable] = ()
    _: KW_ONLY
    name: AppName | None = None
    model_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    retry: RetryPolicy = field(default_factory=_three_attempts)
    timeout: Duration = timedelta(minutes=10)
    tool_retry: RetryPolicy = field(default_factory=_three_attempts)
    tool_timeout: Duration = timedelta(minutes=10)
    heartbeat_timeout: Duration = timedelta(seconds=10)
    max_steps: Count = 50
    max_children: Count = 8
    max_history_events: Count | None = None
    findings_timeout: Duration = timedelta(seconds=30)
    prompt_tokens: Count | None = None
    trim: Trim = trim_prompt
    overlap: Overlap = "queue"
    approval_expiry: Duration | None = None
    task_queue: Name = DEFAULT_TASK_QUEUE
    authorize: Authorize | None = None
    _default_name: Callable[[], str] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", self.model.strip())
        object.__setattr__(self, "_default_name", name_where_made(self))
        check_retry("retry", self.retry)
        check_retry("tool_retry", self.tool_retry)
        self._check_tools()

    def _check_tools(self) -> None:
        object.__setattr__(self, "tools", list(self.tools))
        for tool in self.tools:
            if not isinstance(tool, Tool):
                raise ConfigurationError(f"{tool!r} is not a tool: decorate it with @tool.")
        for name, count in Counter(tool.name for tool in self.tools).items():
            if count > 1:
                raise ConfigurationError(f"{count} tools are called {name!r}.")
