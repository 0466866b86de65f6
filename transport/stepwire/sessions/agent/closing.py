"""Suspending and ending. Any process may do it, any number of times: the rules keep the first."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from stepwire.errors import Refused
from stepwire.fold.parts import INTERRUPTED, NOT_RUN
from stepwire.fold.run import Attempt
from stepwire.fold.state import RunState
from stepwire.sessions.agent.tenure import Tenure
from stepwire.sessions.feeds.feed import Feed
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

_RUN_ERROR_CODE = "104008"
_MAX_ERROR_LENGTH = 1000
_MAX_BATCH = 20
_MAX_ROUNDS = 10


async def end_run(tenure: Tenure, reason: RunReason, error: str | None = None) -> None:
    """Close open parts and calls, then end. Once a run is told to stop, it ends as cancelled."""

    def batch(state: RunState) -> list[AgentEvent]:
        end = tenure.event(RunEnd, reason="cancelled" if tenure.cancelled else reason)
        events: list[AgentEvent] = [*_close_calls(tenure, state, end.reason != "complete")]
        if end.reason == "error":
            end.error_code = _RUN_ERROR_CODE
            end.error_message = well_formed(error or "The run failed.")[:_MAX_ERROR_LENGTH]
        if not state.suspension:  # whose invocation has had its finish
            events += _finish(tenure, end)
        end.stream_lengths = _stream_lengths(tenure, tenure.run.active_attempts)
        return [*events, end]

    failed = reason == "error" and not tenure.cancelled
    if await _close(tenure, batch, "failed" if failed else "cancelled", lambda _: False):
        await _repeat_lifecycle(tenure)
    await tenure.feed.save()


async def suspend_run(tenure: Tenure, expires_at: int | None = None) -> None:
    """Ask for the approvals that the run's steps left, then suspend."""

    def batch(state: RunState) -> list[AgentEvent]:
        requests = [
            _about_call(tenure, call_id, {"kind": "tool-approval-request", "approvalId": approval})
            for call_id, approval in held_approvals(tenure).items()
            if (call := state.calls.get(call_id)) and call.undecided and not call.asked
        ]
        finish = _output(tenure, {"kind": "finish", "finishReason": "tool-calls"})
        lengths = _stream_lengths(tenure, tenure.run.active_attempts)
        suspend = tenure.event(RunSuspend, expires_at=expires_at, stream_lengths=lengths)
        return [*requests, finish, suspend]

    await _close(
        tenure, batch, "cancelled", lambda state: bool(state.suspension or tenure.cancelled)
    )
    if tenure.cancelled:  # a cancel may land just ahead of the suspend, with nobody left to hear
        await end_run(tenure, "cancelled")
    else:
        await tenure.feed.save()


async def abandon_work(tenure: Tenure) -> None:
    """Close open attempts and calls as an end would, but leave the run open for a last step."""
    await _close(tenure, lambda state: [*_close_calls(tenure, state)], "cancelled", lambda _: False)


def held_approvals(tenure: Tenure) -> dict[str, str]:
    """The approvals that the run's completed steps asked for: call id to approval id."""
    ends = (attempts[-1].end for attempts in tenure.run.steps.values())
    return {
        call_id: approval
        for end in ends
        if end and end.approvals
        for call_id, approval in end.approvals.items()
    }


async def publish_denials(tenure: Tenure) -> None:
    """The stock `useChat` shows a denial only once the agent repeats it."""
    calls = tenure.state.calls if tenure.state else {}
    denials = [
        _about_call(tenure, call_id, {"kind": "tool-output-denied"})
        for call_id, call in calls.items()
        if call.decision == "denied" and call.result_by is None
    ]
    with suppress(Refused):
        await _publish(tenure, [*denials])


async def _close(
    tenure: Tenure,
    batch: Callable[[RunState], list[AgentEvent]],
    step_reason: StepReason,
    is_done: Callable[[RunState], bool],
) -> bool:
    """Whether this call did the closing. A refusal means that the log moved, so look again."""
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        if tenure.state is None or is_done(tenure.state):
            break
        try:
            await _end_attempts(tenure, step_reason)
            if tenure.state:
                await _publish(tenure, batch(tenure.state))
                return True
        except Refused:
            if not rounds_left:
                raise
    return False


async def _publish(tenure: Tenure, events: list[AgentEvent]) -> None:
    for start in range(0, len(events), _MAX_BATCH):
        await tenure.feed.publish(*events[start : start + _MAX_BATCH])


async def _end_attempts(tenure: Tenure, reason: StepReason) -> None:
    """Fence off attempts whose workers are dead or slow, so that the run stops changing."""
    feed = tenure.feed
    streams = [s for s in feed.conversation.state.streams.values() if s.run_id == tenure.run_id]
    # Hosted Ably would merge a slow worker's next append into a stream that we had closed, so
    # there the attempt's end, with its lengths, has to come first.
    await _close_streams(feed, [s for s in streams if feed.guarded or not s.start_serial])
    ends: list[AgentEvent] = [
        tenure.event(
            StepEnd,
            step_id=attempt.start.step_id,
            start_serial=attempt.start.serial,
            reason=reason,
            stream_lengths=_stream_lengths(tenure, [attempt]),
        )
        for attempt in tenure.run.active_attempts
    ]
    await _publish(tenure, ends)
    if not feed.guarded:
        attempts = (tries[-1] for tries in tenure.run.steps.values())
        cut = {a.start.serial for a in attempts if a.end and a.end.stream_lengths is not None}
        await _close_streams(feed, [stream for stream in streams if stream.start_serial in cut])


async def _close_streams(feed: Feed, streams: list[Output]) -> None:
    async def close(stream: Output) -> None:
        last = replace(stream, action=Action.APPEND, data="", status="cancelled", timestamp=0)
        await (await feed.sync()).publish(feed.name, [encode(last)])

    for stream in streams:
        with suppress(Refused):
            await feed.patiently(partial(close, stream))


def _stream_lengths(tenure: Tenure, attempts: list[Attempt]) -> dict[str, int] | None:
    if tenure.feed.guarded:
        return None  # the relay turns late appends away
    starts = {attempt.start.serial for attempt in attempts}
    return {
        entry.serial: len(entry.data)
        for entry in (tenure.run.transcript.entries if starts else ())
        if isinstance(entry, Output) and entry.status and entry.start_serial in starts
    }


def _close_calls(tenure: Tenure, state: RunState, is_cut_short: bool = True) -> list[Output]:
    begun = {attempts[0].start.call_id for attempts in tenure.run.steps.values()}
    if is_cut_short and not state.suspension:  # no step says when a delegated call begins
        begun |= {call_id for call_id, call in state.calls.items() if call.delegated}
    return [
        replace(
            _about_call(tenure, call_id, {"kind": "tool-output-error"}),
            data={"errorText": INTERRUPTED if call_id in begun else NOT_RUN},
        )
        for call_id, call in state.calls.items()
        if call.result_by is None and call.decision in (None, "approved")
    ]


def _finish(tenure: Tenure, end: RunEnd) -> list[Output]:
    reasons = {"complete": tenure.run.finish_reason or "stop", "cancelled": "other"}
    finish = _output(tenure, {"kind": "finish", "finishReason": reasons.get(end.reason, "error")})
    if end.reason == "error":
        return [replace(_output(tenure, {"kind": "error"}), data=end.error_message), finish]
    return [finish]


async def _repeat_lifecycle(tenure: Tenure) -> None:
    """Where pages are cut anywhere, a stock reader needs a run's state on the page of its end."""
    run = tenure.run
    if not tenure.feed.guarded and run.end:
        start, *resumes = (opening for opening in run.openings if opening.run_id == run.id)
        repeats = [start, *resumes[-1:], run.end]
        await tenure.feed.publish(*(replace(e, serial="", timestamp=0) for e in repeats))


def _output(tenure: Tenure, codec: Headers) -> Output:
    return tenure.event(Output, message_id=tenure.reply_key, codec=codec)


def _about_call(tenure: Tenure, call_id: str, codec: Headers) -> Output:
    message_id = tenure.run.transcript.calls[call_id].draft.key
    return tenure.event(Output, message_id=message_id, codec=codec | {"toolCallId": call_id})
