"""What passes between the agent's workflow and its activities. It is stored in history."""

from dataclasses import dataclass, field, replace

from stepwire.sessions.agent.step import Outcome, ToolCall
from stepwire_temporal.runs.payloads import ActivityPolicy, OpenRunResult, Overlap

WORKFLOW = "stepwire.agent"
STEER = "steer"
STOP = "stop"

BEGIN = "stepwire.agent.policy"
INFER = "stepwire.agent.infer"
TOOL = "stepwire.agent.tool"
PUBLISH_STOP = "stepwire.agent.halt"
WRITE_FINDINGS = "stepwire.agent.sum_up"
WRITE_FALLBACK_FINDINGS = "stepwire.agent.sum_up_plainly"
RESERVE_CHILDREN = "stepwire.child.admit"
AWAIT_CHILD = "stepwire.child.follow"
AWAIT_ANY_CHILD = "stepwire.child.idle"
PUBLISH_CALL = "stepwire.child.begin"
SAVE_ASSIGNMENT = "stepwire.child.save_assignment"
LOAD_ASSIGNMENT = "stepwire.child.load_assignment"

# Why a workflow refuses a steer or a stop.
STOPPING = "The run is stopping."
CONCLUDING = "The run is concluding."
SUSPENDING = "The run is suspending."
NO_MODEL = "A background tool has no model to read a steer."


def for_role(activity_name: str, role: str) -> str:
    """An activity's name for one agent of a tree. A role is a path of tool names, like `.logs`."""
    return activity_name + role


@dataclass(frozen=True)
class SharedBudget:
    """What the child in `session` and all its descendants may spend together."""

    session: str
    steps: int | None
    tokens: int | None


@dataclass(frozen=True)
class RemainingBudget:
    """What is left of a child's budget. `deadline` is in Unix seconds."""

    steps: int | None = None
    tokens: int | None = None
    deadline: float | None = None
    shared: list[SharedBudget] = field(default_factory=list)
    """Its ancestors' budgets, and its own if it has sub-agents."""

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


@dataclass(frozen=True)
class Delegate:
    """A tool whose calls become children."""

    background: bool
    task_queue: str | None
    is_agent: bool = False
    steps: int | None = None
    tokens: int | None = None
    seconds: float | None = None
    shared_steps: int | None = None
    shared_tokens: int | None = None
    """These two are set if its own sub-agents spend from its budget."""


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
    lists_tools: bool = False
    """Whether a run may have more tools, whose policies come with each `Inference`."""
    sequential_tools: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Beginning(Policy):
    """The settings, and the run that the same activity opened."""

    opened: OpenRunResult | None = None
    """None in a history that has another activity for that."""


@dataclass(frozen=True)
class InferInput:
    steers: list[str]
    """The ids of accepted steers, which the prompt must not miss."""
    only_for_news: bool
    """Whether the model has had its say, and is to be called only if a steer is unread."""
    check_calls: bool = False
    """Whether a tool call may have no result yet, and be waiting or due to run again."""
    budgets: list[SharedBudget] = field(default_factory=list)


@dataclass(frozen=True)
class Inference:
    outcome: Outcome
    go_on: bool
    """Whether the model has more to read, once any calls have been run."""
    needs_input: bool = False
    awaits_children: bool = False
    tokens: int | None = None
    """What the model call used. None if there was no call to make."""
    listed_tools: dict[str, ActivityPolicy] = field(default_factory=dict)
    """How to run those of the outcome's calls whose tools `Policy` does not know."""
    spent: str | None = None
    """The part of a shared budget for want of which the model was not called."""
    sequential_tools: list[str] = field(default_factory=list)
    """Those of `listed_tools` whose calls run alone."""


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
    """What a stopped run had established, as `Controls.stop` gives it.

    As a workflow's result it has none of the words, which keeps them out of Temporal's history.

    Args:
        reason: Why it was told to stop.
        text: Its summary.
    """

    reason: str
    text: str
