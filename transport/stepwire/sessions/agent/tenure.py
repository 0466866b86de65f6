"""One invocation's hold on a run, which its steps and its close all write under."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from stepwire.errors import RunCancelled, RunClosed
from stepwire.fold.conversation import Update
from stepwire.fold.run import Run
from stepwire.fold.state import RunState
from stepwire.sessions.agent.abort import AbortSignal
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import AgentEvent, Output

E = TypeVar("E", bound=AgentEvent)


@dataclass
class Tenure:
    """Reads everything from the fold, so that any process can pick it up from three ids."""

    feed: SavedFeed
    run_id: str
    invocation_id: str | None
    abort_signal: AbortSignal = field(default_factory=AbortSignal)
    concluding: bool = False
    """Whether this hold is for the steps of a stop with findings, which stops all others."""

    @property
    def run(self) -> Run:
        if (run := self.feed.conversation.runs_by_id.get(self.run_id)) is None:
            raise RunClosed(f"Session {self.feed.name} has no run {self.run_id}.")
        return run

    @property
    def state(self) -> RunState | None:
        """The run's state, unless it has ended or passed to another invocation."""
        state = self.feed.conversation.state.runs.get(self.run_id)
        return state if state and state.invocations[-1] == self.invocation_id else None

    @property
    def cancelled(self) -> bool:
        run = self.run
        stopped = run.status == "cancelled" or (run.cancel_requested and not run.end)
        return stopped or self.abort_signal.reason == "cancelled"

    @property
    def reply_key(self) -> str:
        """The wire id of the message that the agent is writing."""
        drafts = reversed(self.run.transcript.drafts.values())
        replies = (draft.key for draft in drafts if draft.role == "assistant")
        return next(replies, f"{self.run_id}-reply")

    def check(self) -> None:
        """Raise unless new work may start."""
        if self.cancelled:
            raise RunCancelled("The run was stopped.")
        if not self.state or self.state.suspension:
            taken = self.run.status == "active"
            status = "held by a later invocation" if taken else f"already {self.run.status}"
            raise RunClosed(f"Run {self.run_id} takes no more work from here: it is {status}.")

    def watch(self, update: Update | None = None) -> None:
        """A feed listener that fires the abort signal."""
        if update is None or not isinstance(update.event, Output):
            try:
                self.check()
                if self.run.stopping and not self.concluding:
                    self.abort_signal.abort("cancelled")
            except RunCancelled:
                self.abort_signal.abort("cancelled")
            except RunClosed:
                self.abort_signal.abort("closed")

    def event(self, event_type: type[E], **fields: Any) -> E:
        """An event of this invocation. Stock readers need `parent` wherever a page may begin."""
        opening = self.run.openings[-1]
        return event_type(
            run_id=self.run_id,
            invocation_id=self.invocation_id,
            input_id=opening.input_id,
            parent=self.run.parent,
            run_client_id=opening.run_client_id,
            input_client_id=opening.input_client_id,
            **fields,
        )
