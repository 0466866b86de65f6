"""Ending the runs whose messages a channel has lost, as when its store goes back in time."""

from dataclasses import replace

from stepwire.channel.link import GAP_CODE
from stepwire.fold.conversation import Conversation
from stepwire.fold.parts import INTERRUPTED
from stepwire.fold.rules import COUNT
from stepwire.fold.run import Run
from stepwire.wire.codec import encode
from stepwire.wire.events import AgentEvent, Input, Output, Regenerate, RunEnd, RunStart, UserPart
from stepwire.wire.identity import AGENT_ID, derive_id

LOST_CODE = str(GAP_CODE)
"""The error code of such an ending."""
LOST = "The channel lost this run's newest messages. Its work may have taken effect."


def has_lost_run(conversation: Conversation) -> bool:
    ends = (run.end for run in conversation.runs_by_id.values())
    return any(end and end.error_code == LOST_CODE for end in ends)


def lost_runs(session: str, before: Conversation, after: Conversation) -> list[RunStart]:
    """A start for each run that was known or due before a loss, and has no ending after it."""
    starts = [
        start_of(run, run_id)
        for run_id, run in before.runs_by_id.items()
        if run_id not in after.state.ended
    ]
    for event_id, received in before.received.items():
        event = received.event
        asks = isinstance(event, Regenerate) or (isinstance(event, UserPart) and not event.run_id)
        if isinstance(event, Input) and asks and event_id not in after.received:
            key, state = event.message_id, before.state
            if received.verdict is COUNT and key not in state.served and key not in state.withdrawn:
                starts.append(_start_for(session, event))
    return starts


def start_of(run: Run, run_id: str) -> RunStart:
    """What stands in for a run's start, so that there is something to end."""
    first = run.openings[0]
    return RunStart(
        run_id=run_id,
        invocation_id=run.invocation_id,
        input_id=first.input_id if run_id == first.run_id else None,  # a fork has another
        parent=run.parent,
        regenerates=run.regenerates,
        retries=run.retries,
    )


def _start_for(session: str, event: Input) -> RunStart:
    key = event.message_id
    run_id = derive_id(session, "input", key)
    start = RunStart(run_id=run_id, invocation_id=run_id, input_id=key, parent=key)
    if isinstance(event, Regenerate):
        return replace(
            start, parent=event.parent, regenerates=event.regenerates, retries=event.retries
        )
    return start


def end_in_fold(conversation: Conversation, starts: list[RunStart]) -> None:
    """For a viewer, which may not publish: show the runs that are wholly gone as failed.

    A run that the channel still has is left for a worker or a gateway to end.
    """
    for start in starts:
        if start.run_id not in conversation.runs_by_id:
            for event in (start, _end(start)):
                serial = conversation.state.last_serial + "!"  # next, and before any real one
                conversation.apply(encode(replace(event, serial=serial, sender=AGENT_ID)))


def repeat_of(end: RunEnd) -> RunEnd:
    """An ending that only the ledger has, to publish again.

    It changes no fold that has read the ledger, and tells the others that they should.
    """
    return RunEnd(
        run_id=end.run_id,
        parent=end.parent,
        reason=end.reason,
        error_code=LOST_CODE,
        error_message=end.error_message,
    )


def _end(start: RunStart) -> RunEnd:
    return RunEnd(
        run_id=start.run_id,
        parent=start.parent,
        reason="error",
        error_code=LOST_CODE,
        error_message=LOST,
    )


def closing_batches(conversation: Conversation, start: RunStart) -> list[list[AgentEvent]]:
    """For the agent: what to publish to end a lost run for every viewer."""
    run_id, end = start.run_id, _end(start)
    if run_id in conversation.state.ended:
        return []
    if (state := conversation.state.runs.get(run_id)) is None:
        return [[start, end]]
    transcript = conversation.runs_by_id[run_id].transcript
    attempts = {step.start_serial for step in state.steps.values() if not step.ending}
    end.stream_lengths = {
        entry.serial: len(entry.data)
        for entry in transcript.entries
        if isinstance(entry, Output) and entry.status and entry.start_serial in attempts
    }
    results = [
        Output(
            run_id=run_id,
            parent=start.parent,
            message_id=transcript.calls[call_id].draft.key,
            codec={"kind": "tool-output-error", "toolCallId": call_id},
            data={"errorText": INTERRUPTED},
        )
        for call_id, call in state.calls.items()
        if call.result_by is None
    ]
    return [[event] for event in (*results, end)]
