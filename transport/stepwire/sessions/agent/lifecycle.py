"""An invocation's place in a run, and how it suspends or ends that run.

Any process may close a run, any number of times: the rules keep the first.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from stepwire.errors import Refused, RunCancelled, RunClosed
from stepwire.fold.parts import INTERRUPTED, NOT_RUN
from stepwire.fold.run import Attempt, Run
from stepwire.fold.state import RunState
from stepwire.sessions.agent.abort import AbortSignal
from stepwire.sessions.feeds.feed import Feed
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.codec import encode
from stepwire.wire.events import (
    AgentEvent,
    Output,
    RunEnd,
    RunReason,
    RunSuspend,
    StepEnd,
    StepReason,
)
from stepwire.wire.message import Action, Headers, well_formed

E = TypeVar("E", bound=AgentEvent)

_RUN_ERROR_CODE = "104008"
_MAX_ERROR_LENGTH = 1000
_MAX_BATCH = 20
_MAX_ROUNDS = 10


class RunWriter:
    """The base of `AgentRun`: one invocation of a run, as its steps and its close write to it.

    It reads everything from the fold, so any process can make one from three ids.
    """

    def __init__(self, feed: SavedFeed, run_id: str, invocation_id: str | None) -> None:
        self.feed = feed
        self.id = run_id
        """The run's id. A created run has none until it has started."""
        self.invocation_id = invocation_id or ""
        self.abort_signal = AbortSignal()
        """Fires on a cancel, earlier or yet to come, on the outside signal, and at the close."""

    @property
    def session_name(self) -> str:
        return self.feed.name

    @property
    def record(self) -> Run:
        """The run as viewers see it. Only read it."""
        if (run := self.feed.conversation.runs_by_id.get(self.id)) is None:
            raise RunClosed(f"Session {self.feed.name} has no run {self.id}.")
        return run

    @property
    def open_state(self) -> RunState | None:
        """The run's state, unless it has ended or passed to another invocation."""
        state = self.feed.conversation.state.runs.get(self.id)
        return state if state and (state.invocations[-1] or "") == self.invocation_id else None

    @property
    def cancelled(self) -> bool:
        run = self.record
        stopped = run.status == "cancelled" or (run.cancel_requested and not run.end)
        return stopped or self.abort_signal.reason == "cancelled"

    @property
    def reply_key(self) -> str:
        """The wire id of the message that the agent is writing."""
        drafts = reversed(self.record.transcript.drafts.values())
        replies = (draft.key for draft in drafts if draft.role == "assistant")
        return next(replies, f"{self.id}-reply")

    def check(self) -> None:
        """Raise unless new work may start."""
        if self.cancelled:
            raise RunCancelled("The run was stopped.")
        if not self.open_state or self.open_state.suspension:
            taken = self.record.status == "active"
            status = "held by a later invocation" if taken else f"already {self.record.status}"
            raise RunClosed(f"Run {self.id} takes no more work from here: it is {status}.")

    def event(self, event_type: type[E], **fields: Any) -> E:
        """An event of this invocation. Stock readers need `parent` wherever a page may begin."""
        opening = self.record.openings[-1]
        return event_type(
            run_id=self.id,
            invocation_id=self.invocation_id or None,
            input_id=opening.input_id,
            parent=self.record.parent,
            run_client_id=opening.run_client_id,
            input_client_id=opening.input_client_id,
            **fields,
        )


async def end_run(run: RunWriter, reason: RunReason, error: str | None = None) -> None:
    """Close open parts and calls, then end. Once a run is told to stop, it ends as cancelled."""

    def batch(state: RunState) -> list[AgentEvent]:
        end = run.event(RunEnd, reason="cancelled" if run.cancelled else reason)
        events: list[AgentEvent] = [*_close_calls(run, state, end.reason != "complete")]
        if end.reason == "error":
            end.error_code = _RUN_ERROR_CODE
            end.error_message = well_formed(error or "The run failed.")[:_MAX_ERROR_LENGTH]
        if not state.suspension:  # whose invocation has had its finish
            events += _finish(run, end)
        end.stream_lengths = _stream_lengths(run, run.record.active_attempts)
        return [*events, end]

    failed = reason == "error" and not run.cancelled
    if await _close(run, batch, "failed" if failed else "cancelled", lambda _: False):
        await _repeat_lifecycle(run)
    await run.feed.save()


async def suspend_run(run: RunWriter, expires_at: int | None = None) -> None:
    """Ask for the approvals that the run's steps left, then suspend."""

    def batch(state: RunState) -> list[AgentEvent]:
        requests = [
            _about_call(run, call_id, {"kind": "tool-approval-request", "approvalId": approval})
            for call_id, approval in held_approvals(run).items()
            if (call := state.calls.get(call_id)) and call.undecided and not call.asked
        ]
        finish = _output(run, {"kind": "finish", "finishReason": "tool-calls"})
        lengths = _stream_lengths(run, run.record.active_attempts)
        suspend = run.event(RunSuspend, expires_at=expires_at, stream_lengths=lengths)
        return [*requests, finish, suspend]

    await _close(run, batch, "cancelled", lambda state: bool(state.suspension or run.cancelled))
    if run.cancelled:  # a cancel may land just ahead of the suspend, with nobody left to hear
        await end_run(run, "cancelled")
    else:
        await run.feed.save()


async def abandon_work(run: RunWriter) -> None:
    """Close open attempts and calls as an end would, but leave the run open for a last step."""
    await _close(run, lambda state: [*_close_calls(run, state)], "cancelled", lambda _: False)


def held_approvals(run: RunWriter) -> dict[str, str]:
    """The approvals that the run's completed steps asked for: call id to approval id."""
    ends = (attempts[-1].end for attempts in run.record.steps.values())
    return {
        call_id: approval
        for end in ends
        if end and end.approvals
        for call_id, approval in end.approvals.items()
    }


async def publish_denials(run: RunWriter) -> None:
    """The stock `useChat` shows a denial only once the agent repeats it."""
    calls = run.open_state.calls if run.open_state else {}
    denials = [
        _about_call(run, call_id, {"kind": "tool-output-denied"})
        for call_id, call in calls.items()
        if call.decision == "denied" and call.result_by is None
    ]
    with suppress(Refused):
        await _publish(run, [*denials])


async def _close(
    run: RunWriter,
    batch: Callable[[RunState], list[AgentEvent]],
    step_reason: StepReason,
    is_done: Callable[[RunState], bool],
) -> bool:
    """Whether this call did the closing. A refusal means that the log moved, so look again."""
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        if run.open_state is None or is_done(run.open_state):
            break
        try:
            await _end_attempts(run, step_reason)
            if run.open_state:
                await _publish(run, batch(run.open_state))
                return True
        except Refused:
            if not rounds_left:
                raise
    return False


async def _publish(run: RunWriter, events: list[AgentEvent]) -> None:
    for start in range(0, len(events), _MAX_BATCH):
        await run.feed.publish(*events[start : start + _MAX_BATCH])


async def _end_attempts(run: RunWriter, reason: StepReason) -> None:
    """Fence off attempts whose workers are dead or slow, so that the run stops changing."""
    feed = run.feed
    streams = [s for s in feed.conversation.state.streams.values() if s.run_id == run.id]
    # Hosted Ably would merge a slow worker's next append into a stream that we had closed, so
    # there the attempt's end, with its lengths, has to come first.
    await _close_streams(feed, [s for s in streams if feed.enforces_rules or not s.start_serial])
    ends: list[AgentEvent] = [
        run.event(
            StepEnd,
            step_id=attempt.start.step_id,
            start_serial=attempt.start.serial,
            reason=reason,
            stream_lengths=_stream_lengths(run, [attempt]),
        )
        for attempt in run.record.active_attempts
    ]
    await _publish(run, ends)
    if not feed.enforces_rules:
        attempts = (tries[-1] for tries in run.record.steps.values())
        cut = {a.start.serial for a in attempts if a.end and a.end.stream_lengths is not None}
        await _close_streams(feed, [stream for stream in streams if stream.start_serial in cut])


async def _close_streams(feed: Feed, streams: list[Output]) -> None:
    async def close(stream: Output) -> None:
        last = replace(stream, action=Action.APPEND, data="", status="cancelled", timestamp=0)
        await (await feed.sync()).publish(feed.name, [encode(last)])

    for stream in streams:
        with suppress(Refused):
            await feed.with_retries(partial(close, stream))


def _stream_lengths(run: RunWriter, attempts: list[Attempt]) -> dict[str, int] | None:
    if run.feed.enforces_rules:
        return None  # the relay turns late appends away
    starts = {attempt.start.serial for attempt in attempts}
    return {
        entry.serial: len(entry.data)
        for entry in (run.record.transcript.entries if starts else ())
        if isinstance(entry, Output) and entry.status and entry.start_serial in starts
    }


def _close_calls(run: RunWriter, state: RunState, is_cut_short: bool = True) -> list[Output]:
    begun = {attempts[0].start.call_id for attempts in run.record.steps.values()}
    if is_cut_short and not state.suspension:  # no step says when a delegated call begins
        begun |= {call_id for call_id, call in state.calls.items() if call.delegated}
    return [
        replace(
            _about_call(run, call_id, {"kind": "tool-output-error"}),
            data={"errorText": INTERRUPTED if call_id in begun else NOT_RUN},
        )
        for call_id, call in state.calls.items()
        if call.result_by is None and call.decision in (None, "approved")
    ]


def _finish(run: RunWriter, end: RunEnd) -> list[Output]:
    reasons = {"complete": run.record.finish_reason or "stop", "cancelled": "other"}
    finish = _output(run, {"kind": "finish", "finishReason": reasons.get(end.reason, "error")})
    if end.reason == "error":
        return [replace(_output(run, {"kind": "error"}), data=end.error_message), finish]
    return [finish]


async def _repeat_lifecycle(run: RunWriter) -> None:
    """Where pages are cut anywhere, a stock reader needs a run's state on the page of its end."""
    record = run.record
    if not run.feed.enforces_rules and record.end:
        start, *resumes = (opening for opening in record.openings if opening.run_id == record.id)
        repeats = [start, *resumes[-1:], record.end]
        await run.feed.publish(*(replace(e, serial="", timestamp=0) for e in repeats))


def _output(run: RunWriter, codec: Headers) -> Output:
    return run.event(Output, message_id=run.reply_key, codec=codec)


def _about_call(run: RunWriter, call_id: str, codec: Headers) -> Output:
    message_id = run.record.transcript.calls[call_id].draft.key
    return run.event(Output, message_id=message_id, codec=codec | {"toolCallId": call_id})
