"""The agent's side of one run."""

import asyncio
import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Protocol
from uuid import uuid4

from stepwire.errors import InvalidInput, Refused, RunClosed
from stepwire.failures import report_failure
from stepwire.fold.conversation import Conversation
from stepwire.fold.parts import tool_name
from stepwire.fold.prompt import drafts_before
from stepwire.fold.run import Run, RunStatus
from stepwire.fold.state import is_steer
from stepwire.options import checked_call
from stepwire.sessions.agent import closing
from stepwire.sessions.agent.abort import AbortSignal
from stepwire.sessions.agent.invocation import Invocation, await_earlier_questions, find_input, plan
from stepwire.sessions.agent.step import Step, ToolCall
from stepwire.sessions.agent.tenure import Tenure
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import (
    AgentEvent,
    Answer,
    Input,
    Regenerate,
    RunEnd,
    RunReason,
    RunResume,
    RunStart,
    StepStart,
    UserPart,
)
from stepwire.wire.identity import AGENT_ID, caller_id
from stepwire.wire.ui import UIMessage

_DELIVERY_LAG = 0.1


class OutsideSignal(Protocol):
    """Anything that can be waited for, such as an `asyncio.Event` or an `AbortSignal`."""

    async def wait(self) -> object: ...


class AgentRun:
    """Made by `AgentSession.create_run`, then started; or by `adopt_run`, then loaded."""

    def __init__(
        self, tenure: Tenure, invocation: Invocation | None, signal: OutsideSignal | None
    ) -> None:
        self._tenure = tenure
        self._invocation = invocation
        self._signal = signal
        self._watching: ExitStack | None = None

    @property
    def id(self) -> str:
        """The run's id. A created run has none until it has started."""
        return self._tenure.run_id

    @property
    def invocation_id(self) -> str:
        return self._tenure.invocation_id or ""

    @property
    def abort_signal(self) -> AbortSignal:
        """Fires on a cancel, earlier or yet to come, on the outside signal, and at the close."""
        return self._tenure.abort_signal

    @property
    def status(self) -> RunStatus:
        return self._ready().run.status

    @property
    def caller(self) -> str | None:
        """Who asked for this run."""
        return caller_id(asker_of(self._ready().run))

    @property
    def retries(self) -> str | None:
        """The failed or stopped run whose finished steps are in the prompt, if this is a retry."""
        return self._ready().run.retries

    @property
    def view(self) -> list[UIMessage]:
        """The conversation up to and including this run."""
        tenure = self._ready()
        return [draft.message for draft in drafts_before(tenure.feed.conversation.tree, tenure.run)]

    @property
    def approved_calls(self) -> list[ToolCall]:
        """The calls that a person approved and that have no result yet."""
        tenure = self._ready()
        return [
            ToolCall(call_id, tool_name(tenure.run.transcript.calls[call_id].part))
            for call_id, call in (tenure.state.calls if tenure.state else {}).items()
            if call.decision == "approved" and call.result_by is None
        ]

    @property
    def needs_input(self) -> bool:
        """Whether this invocation has made a call that only a client can settle."""
        tenure = self._ready()
        approvals, steps = closing.held_approvals(tenure), tenure.run.steps
        return any(
            steps[call.made_by][-1].start.invocation_id == tenure.invocation_id
            for call_id, call in (tenure.state.calls if tenure.state else {}).items()
            if call.result_by is None and call.made_by and (call.browser or call_id in approvals)
        )

    async def start(self) -> None:
        """Open the run, or resume it if the input is an answer. Safe to repeat.

        Raises `RunClosed` if another invocation has served the input, or this one is over.
        """
        if self._invocation is None:
            raise InvalidInput("An adopted run has already started: load it instead.")
        tenure, feed = self._tenure, self._tenure.feed
        event = await find_input(feed, self._invocation.input_event_id)
        if not isinstance(event, Input) or is_steer(event):
            raise InvalidInput("A cancel or a steer starts no run.")
        await await_earlier_questions(feed, event)
        planned = plan(feed, event, tenure.invocation_id)
        if planned.waiting:
            raise Refused("The run cannot resume until each of its calls has an answer.")
        tenure.run_id = planned.run_id
        tenure.invocation_id = tenure.invocation_id or planned.invocation_id
        if planned.trigger:
            try:
                await feed.publish(*_opening(feed, tenure, planned.trigger))
            except Refused as refusal:
                raise RunClosed(str(refusal)) from None
        if not tenure.state or tenure.state.suspension:
            raise RunClosed(f"This input was already served: its run is {tenure.run.status}.")
        self._watch()
        await closing.publish_denials(tenure)

    async def load(self) -> None:
        """Catch up with a run that another process started, and with any cancel of it."""
        tenure = self._tenure

        def is_known() -> bool:
            run = tenure.feed.conversation.runs_by_id.get(tenure.run_id)
            return (
                any(o.invocation_id == tenure.invocation_id for o in run.openings) if run else False
            )

        if not await tenure.feed.until(is_known, _DELIVERY_LAG):
            await tenure.feed.refresh()
        if not is_known():
            raise RunClosed(
                f"Session {tenure.feed.name} has no run {self.id} "
                f"with the invocation {self.invocation_id}."
            )
        self._watch()

    @checked_call
    def create_step(
        self,
        step_id: str | None = None,
        *,
        rank: str | None = None,
        label: str | None = None,
        call_id: str | None = None,
    ) -> Step:
        """An attempt at a step. One with the same `step_id` as an earlier attempt replaces it.

        With a `rank`, only a higher rank can replace an attempt, and nothing replaces a complete
        one. `label` names the step for viewers, and `call_id` is the tool call that it runs.
        """
        start = self._ready().event(
            StepStart, step_id=step_id or uuid4().hex, rank=rank, label=label, call_id=call_id
        )
        return Step(self._tenure, start)

    @checked_call
    async def suspend(self, *, expires_in: timedelta | None = None) -> None:
        """Wait for clients' answers. A later invocation resumes the run under the same id."""
        expires_at = int((time.time() + expires_in.total_seconds()) * 1000) if expires_in else None
        await closing.suspend_run(self._ready(), expires_at)

    @checked_call
    async def end(
        self, reason: RunReason = "complete", *, error: str | BaseException | None = None
    ) -> None:
        """End the run, unless it has ended. After a cancel, the reason is always `cancelled`.

        An exception as `error` is logged, and viewers get only its kind and a reference.
        """
        tenure = self._ready()
        if isinstance(error, BaseException):
            error = report_failure(error, what="A run", session=tenure.feed.name, run_id=self.id)
        await closing.end_run(tenure, "error" if error else reason, error)

    def _ready(self) -> Tenure:
        if self._watching is None:
            verb = "start" if self._invocation else "load"
            raise InvalidInput(f"Await the run's {verb}() first.")
        return self._tenure

    def _watch(self) -> None:
        if self._watching is None:
            self._watching = ExitStack()
            self._watching.enter_context(self._tenure.feed.listening(self._tenure.watch))
            if self._signal:
                self._watching.callback(asyncio.create_task(self._forward(self._signal)).cancel)
        self._tenure.watch()

    async def _forward(self, signal: OutsideSignal) -> None:
        await signal.wait()
        self.abort_signal.abort()

    def _release(self) -> None:
        if self._watching:
            self._watching.close()


def asker_of(run: Run) -> str | None:
    """The client id of whoever asked. Only the agent is believed when it asks for someone else."""
    first = run.openings[0]
    return first.run_client_id if first.input_client_id == AGENT_ID else first.input_client_id


def tenure_of(run: AgentRun) -> Tenure:
    """For the bridge, which needs more of the fold than users should depend on."""
    return run._tenure


def _opening(feed: SavedFeed, tenure: Tenure, trigger: Input) -> list[AgentEvent]:
    is_resume = isinstance(trigger, Answer) and not trigger.fork
    opening = (RunResume if is_resume else RunStart)(
        run_id=tenure.run_id,
        invocation_id=tenure.invocation_id,
        input_id=trigger.message_id,
        parent=trigger.message_id,
        run_client_id=trigger.run_client_id,
        input_client_id=trigger.sender,
    )
    if isinstance(trigger, Answer):
        run = feed.conversation.runs_by_id[feed.conversation.state.answered_run(trigger)]
        opening.parent = run.parent
        if trigger.fork:  # stock readers would leave the forked run suspended for good
            return [opening, Tenure(feed, run.id, run.invocation_id).event(RunEnd)]
    elif isinstance(opening, RunStart) and isinstance(trigger, Regenerate):
        _place_again(feed.conversation, opening, trigger)
    elif isinstance(opening, RunStart) and isinstance(trigger, UserPart):
        opening.fork_of = trigger.fork_of
    return [opening]


def _place_again(conversation: Conversation, start: RunStart, trigger: Regenerate) -> None:
    """Say where a regeneration or a retry goes, by the log rather than by its sender's screen."""
    start.parent, start.regenerates = trigger.parent, trigger.regenerates
    runs, name = conversation.runs_by_id, trigger.regenerates or ""
    run = runs.get(trigger.retries or name) or conversation.tree.owners.get(name)
    if not isinstance(run, Run):
        return
    keys = [draft.key for draft in run.drafts]
    if trigger.retries and not run.turned_away:
        start.parent, start.retries = keys[-1] if keys else run.parent, run.id
    elif name not in keys[1:]:  # the whole run is replaced, so the new one takes its place
        start.parent, start.retries = run.parent, run.retries
        # A reply that replaced the rest of another has to go on hiding it.
        start.regenerates = run.regenerates or trigger.regenerates
