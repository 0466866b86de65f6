"""`AgentAdapter`: what the loop asks of an agent, and the options that it runs one under."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, Literal, Protocol, runtime_checkable

from temporalio.common import RetryPolicy

from stepwire.errors import ConfigurationError
from stepwire.options import Count, Duration, Name, checked
from stepwire.sessions.agent.step import Step
from stepwire_temporal.app import Authorize
from stepwire_temporal.loop.resources import Resource
from stepwire_temporal.runs.activity import ActivityRun
from stepwire_temporal.runs.hooks import Hooks
from stepwire_temporal.runs.naming import AppName
from stepwire_temporal.runs.payloads import DEFAULT_TASK_QUEUE, ActivityPolicy, Overlap, check_retry


@checked
@dataclass(frozen=True, kw_only=True)
class ToolPolicy:
    """How the loop runs a tool's calls. Each field means what the same option of `@tool` does."""

    approval: bool | Callable[..., Any] = False
    approver: Name | None = None
    browser: bool = False
    timeout: Duration | None = None
    retry: RetryPolicy | None = None
    at_most_once: bool | None = None
    task_queue: Name | None = None
    resources: Sequence[Resource[Any]] = ()
    background: bool = False
    sequential: bool = False

    def __post_init__(self) -> None:
        if self.approver and not self.approval:
            object.__setattr__(self, "approval", True)
        if self.approval and self.at_most_once is None:
            object.__setattr__(self, "at_most_once", True)
        if self.retry is not None:
            check_retry("retry", self.retry)
        if self.browser and self.approval:
            raise ConfigurationError(
                "a browser tool cannot take an approval: the client that runs it has to ask."
            )
        if self.browser and (self.resources or self.background):
            raise ConfigurationError(
                "a browser tool has no resources, and no background to run in."
            )
        if self.at_most_once and self.retry is not None and self.retry.maximum_attempts != 1:
            raise ConfigurationError(
                "it runs at most once (the default with approval), so it cannot be retried. "
                "Drop retry, or pass at_most_once=False."
            )

    @property
    def marks(self) -> dict[str, bool]:
        """The fields that a call's `tool-input` chunks need under this policy."""
        marks = {"clientExecuted": self.browser, "atMostOnce": self.at_most_once}
        return {name: True for name, is_set in marks.items() if is_set}

    def runs_once(self, *, approved: bool) -> bool:
        """Whether a call runs at most once. By default it does if a person had to approve it."""
        if self.at_most_once is None:
            return approved and self.retry is None
        return self.at_most_once


@dataclass(frozen=True)
class ToolRequest:
    """A tool call to run. If it has waited, this also holds what it waited for."""

    id: str
    name: str
    arguments: Any
    approvals: Sequence[str] = ()
    """The ids of the callers who have approved it, one for each time that it asked."""
    answers: Sequence[Any] = ()
    """What clients have answered it, one for each time that it asked."""

    @property
    def approved(self) -> bool:
        """Whether a person has approved it."""
        return bool(self.approvals)

    @property
    def approved_by(self) -> str | None:
        """The id of the caller who approved it last."""
        return self.approvals[-1] if self.approvals else None

    @property
    def answered(self) -> bool:
        """Whether a client has sent `answer`, which may itself be None."""
        return bool(self.answers)

    @property
    def answer(self) -> Any:
        """The latest of `answers`."""
        return self.answers[-1] if self.answers else None


@checked
@dataclass(frozen=True)
class WaitFor:
    """Returned in place of a tool's result: the run suspends, and later runs the call again.

    Args:
        approver: The role that a caller needs to decide an approval. The default is the tool's.
        question: What the client is to answer, as JSON. Viewers see it.
    """

    what: Literal["approval", "client"]
    _: KW_ONLY
    approver: Name | None = None
    question: Any = None

    def __post_init__(self) -> None:
        if self.question is not None if self.what == "approval" else self.approver:
            raise ConfigurationError(
                "WaitFor: an approver goes with 'approval', and a question with 'client'."
            )


@runtime_checkable
class AgentAdapter(Protocol):
    """What stepwire needs to run another framework's agent. Subclass it, and use `adapter_app`.

    One instance serves many runs, and each call may be on another worker, so keep nothing about a
    run on `self`.
    """

    @abstractmethod
    async def call_model(self, run: ActivityRun, step: Step, final_request: str | None) -> None:
        """Make one model call, and write its reply to `step`.

        The loop runs the tool calls that were written, and then asks for another model call. It
        also asks for one after a reply with no calls whose finish reason is `tool-calls`.

        Args:
            final_request: After a stop with findings: a last user's message, to answer in words.
        """

    @abstractmethod
    async def call_tool(self, run: ActivityRun, step: Step, call: ToolRequest) -> Any:
        """Run one tool call. Returns its result, or a `WaitFor`."""

    async def tool_policy(self, run: ActivityRun, name: str) -> ToolPolicy:
        """How to run the calls of one tool."""
        return ToolPolicy()

    async def read_arguments(self, run: ActivityRun, call: ToolRequest) -> Mapping[str, Any]:
        """A call's arguments as its tool will get them, for an `approval` function to judge."""
        return dict(call.arguments)

    async def prepare(self) -> None:
        """Load whatever is slow. A worker awaits this before it takes its first task."""

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        """What each worker holds while it runs, within the app's own `lifespan`."""
        return nullcontext()


def _three_attempts() -> RetryPolicy:
    return RetryPolicy(initial_interval=timedelta(seconds=1), maximum_attempts=3)


@partial(checked, label="adapter_app")
@dataclass(frozen=True, kw_only=True)
class LoopOptions(Hooks):
    """The options that `Agent`, `adapter_app` and the frameworks built on that have in common.

    Args:
        name: Tells its work from another app's. The default comes from where it is defined.
        retry: For model calls. By default a fault gets 3 attempts, and an outage 2 minutes.
        timeout: For one attempt at a model call.
        silence_timeout: How long a model may send nothing.
        tool_retry: For tools that set none of their own. The default is 3 attempts.
        tool_timeout: For one attempt at a tool that sets none of its own.
        heartbeat_timeout: How long a worker may be silent before its step is tried again.
        max_steps: The most model calls in one run. Reaching it ends the run with an error.
        max_children: The most sub-agents and background tools that one run has going at once.
        max_history_events: Continue as new at this length, if Temporal has not yet suggested it.
        findings_timeout: How long a stopped run may take to sum up.
        overlap: What a message does when it arrives during a run: `queue`, `interrupt`, `reject`.
        approval_expiry: How long a call waits for an approval or a client. By default, for ever.
        task_queue: The Temporal task queue. Each app in a namespace needs its own.
        authorize: Decides who may do what, at the gateway.
    """

    name: AppName | None = None
    retry: RetryPolicy | None = None
    timeout: Duration = timedelta(minutes=10)
    silence_timeout: Duration = timedelta(minutes=5)
    tool_retry: RetryPolicy = field(default_factory=_three_attempts)
    tool_timeout: Duration = timedelta(minutes=10)
    heartbeat_timeout: Duration = timedelta(seconds=10)
    max_steps: Count = 50
    max_children: Count = 8
    max_history_events: Count | None = None
    findings_timeout: Duration = timedelta(seconds=30)
    overlap: Overlap = "queue"
    approval_expiry: Duration | None = None
    task_queue: Name = DEFAULT_TASK_QUEUE
    authorize: Authorize | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.retry is not None:
            check_retry("retry", self.retry)
        check_retry("tool_retry", self.tool_retry)


@checked
@dataclass(frozen=True, kw_only=True)
class Budget:
    """What one delegation may spend. When any part runs out, the child stops with its findings.

    Args:
        steps: Model calls. The default is the sub-agent's `max_steps`.
        tokens: Input and output together, as the provider counts them.
        time: How long it may work. A wait for a person does not count.
    """

    steps: Count | None = None
    tokens: Count | None = None
    time: Duration | None = None


@dataclass(frozen=True)
class LoopAgent:
    """An adapter, with all that a worker knows of it before any run.

    Args:
        fixed_tools: The policies of the tools that every run has.
        lists_tools: Whether a run may have other tools too, whose policies the adapter gives.
        subagents: The agents that some of `fixed_tools` delegate to, by the tool's name.
        budget: What one delegation to this agent may spend.
        needs_whole_log: False if the adapter asks the feed for the older turns that it reads.
    """

    adapter: AgentAdapter
    options: LoopOptions
    fixed_tools: Mapping[str, ToolPolicy] = field(default_factory=dict)
    lists_tools: bool = True
    subagents: Mapping[str, "LoopAgent"] = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)
    needs_whole_log: bool = True

    def activity_policy(self, tool: ToolPolicy) -> ActivityPolicy:
        """The options of the activity that runs a tool. `run_call` sees to `at_most_once`."""
        return ActivityPolicy.of(
            tool.timeout or self.options.tool_timeout,
            self.options.heartbeat_timeout,
            tool.retry or self.options.tool_retry,
            tool.task_queue,
        )
