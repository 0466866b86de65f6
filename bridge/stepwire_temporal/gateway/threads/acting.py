"""Starting, resuming and stopping runs, by publishing what the caller's own client would."""

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from stepwire.channel.connection import Connection
from stepwire.channel.tokens import Token, caller_token
from stepwire.errors import Refused
from stepwire.fold.run import Run
from stepwire.sessions.agent.invocation import find_input, plan
from stepwire.wire.codec import encode
from stepwire.wire.events import Answer, Cancel, ClientEvent, Decision, UserPart, Withdrawal
from stepwire.wire.message import checked_size, json_text
from stepwire.wire.references import file_for
from stepwire.wire.ui import Part
from stepwire_temporal.gateway.auth import require
from stepwire_temporal.gateway.backend import Backend
from stepwire_temporal.gateway.threads.bodies import NewRun, unprocessable
from stepwire_temporal.gateway.threads.thread import RUN_RECORD, Thread, ThreadRun

_BUSY = "This thread already has a run in progress."
_RACE_MS = 30_000
"""An older question that has no run by now was never asked of a gateway, or is on record."""


async def start(backend: Backend, thread: Thread, body: NewRun) -> ThreadRun:
    if unserved := body.command.keys() - {"resume"}:
        raise unprocessable(f"This server does not support command.{min(unserved)}.")
    if body.command and body.whole_input is not None:
        raise unprocessable("Give an input or a command, not both.")
    is_new = body.whole_input is not None
    events = await (_question(thread, body) if is_new else _answers(thread, body))
    in_the_way = await _runs_to_interrupt(thread, body) if is_new else []
    event = await _publish(backend, thread, events)
    if in_the_way:  # only now, since a question that is turned down must stop nothing
        await _cancel(backend, thread, in_the_way)
    rejects = body.multitask_strategy == "reject"
    if rejects and isinstance(event, UserPart) and _has_lost_a_race(thread, event):
        withdrawal = Withdrawal(event_id=str(uuid4()), input_id=event.message_id, withdrawn="busy")
        await thread.feed.publish(withdrawal)
        raise Refused(_BUSY)
    planned = await backend.act(thread.feed, event)
    assert planned is not None
    request = {
        "run": planned.run_id,
        "event": event.event_id,
        "created_at": event.timestamp,
        "metadata": body.metadata,
        "multitask_strategy": body.multitask_strategy,
    }
    run_id = planned.invocation_id
    await thread.feed.ledger.records.put(thread.id, RUN_RECORD, run_id, request, owner=run_id)
    return ThreadRun(thread, run_id, request)


async def watch(backend: Backend, run: ThreadRun) -> None:
    """See that a run gets its ending, though the gateway that took it may be gone."""
    feed = run.thread.feed
    received = feed.conversation.received.get(run.request.get("event", ""))
    if received and run.run is None and "run" in run.request:
        await backend.act(feed, received.event)
    backend.watcher.watch(feed.name)


async def cancel(backend: Backend, run: ThreadRun) -> None:
    require(run.thread.caller, "cancel")
    reply = run.run
    if not run.is_last or (reply and reply.end):
        raise Refused("This run is already over.")
    await watch(backend, run)
    await _cancel(backend, run.thread, [reply.id if reply else run.id])


async def _cancel(backend: Backend, thread: Thread, run_ids: Sequence[str]) -> None:
    cancels = [Cancel(event_id=str(uuid4()), run_id=run_id) for run_id in run_ids]
    await backend.act(thread.feed, await _publish(backend, thread, cancels))


async def _question(thread: Thread, body: NewRun) -> Sequence[ClientEvent]:
    require(thread.caller, "send")
    parts = await thread.dialect.parts(thread.feed, body)
    drafts = [draft for shown in thread.feed.conversation.tree.path() for draft in shown.drafts]
    event_id, key, parent = str(uuid4()), str(uuid4()), drafts[-1].key if drafts else None
    return [
        UserPart(event_id=event_id, message_id=key, ui_id=key, parent=parent, part=part)
        for part in parts
    ]


async def _runs_to_interrupt(thread: Thread, body: NewRun) -> list[str]:
    if body.multitask_strategy == "enqueue":
        return []
    unfinished = [run for run in await thread.invocations() if not run.is_over]
    if unfinished and body.multitask_strategy == "reject":
        raise Refused(_BUSY)
    if unfinished:
        require(thread.caller, "cancel")
    return [run.run.id if run.run else run.id for run in unfinished]


def _has_lost_a_race(thread: Thread, own: UserPart) -> bool:
    """Whether the log has an unfinished question just ahead, which had no run to be seen by."""
    conversation = thread.feed.conversation
    state = conversation.state
    for event, verdict in reversed(conversation.received.values()):
        if event.timestamp < own.timestamp - _RACE_MS:
            break
        is_ahead = event.serial < own.serial and event.event_id != own.event_id
        is_ahead &= verdict.kind == "count"
        if is_ahead and isinstance(event, UserPart) and not event.run_id:
            run = conversation.runs_by_id.get(state.served.get(event.message_id, ""))
            is_withdrawn = not state.early_cancels.isdisjoint(
                (event.message_id, plan(thread.feed, event).run_id)
            )
            if run.status == "active" if run else not is_withdrawn:
                return True
    return False


async def _answers(thread: Thread, body: NewRun) -> Sequence[ClientEvent]:
    run = next(reversed(thread.runs()), None)
    calls = thread.waiting_calls(run)
    if not (run and calls):
        if body.command:
            raise Refused("This thread has no interrupt to resume.")
        raise unprocessable("A run needs an input.")
    await thread.dialect.check_resume(thread.feed, run, body)
    interrupts = await thread.interrupts(run)
    ids, given = [interrupt["id"] for interrupt in interrupts], body.command.get("resume")
    if isinstance(given, dict) and given.keys() == set(ids):
        values = [given[each] for each in ids]
    elif len(ids) == 1 and (body.command or ids == ["breakpoint"]):
        values = [given]
    else:
        raise unprocessable(f"The run is interrupted. In command.resume, answer each of {ids}.")
    return [await _answer(thread, run, *pair) for pair in zip(calls, values, strict=True)]


async def _answer(thread: Thread, run: Run, call: Part, value: Any) -> Answer:
    decision: Decision = "result"
    if call["state"] == "approval-requested":
        decision, value = _decision(value)
    is_graphs_interrupt = not thread.dialect.is_tool_call(call)
    require(thread.caller, "approve" if decision != "result" or is_graphs_interrupt else "send")
    if decision == "result" and (file := file_for(value, json_text(value))):
        await thread.feed.ledger.files.put(thread.id, file)
        value = file.reference
    key = run.transcript.calls[call["toolCallId"]].draft.key
    return Answer(
        event_id=str(uuid4()),
        message_id=key,
        parent=key,
        run_id=run.id,
        call_id=call["toolCallId"],
        decision=decision,
        value=value,
    )


def _decision(value: Any) -> tuple[Decision, str | None]:
    match value:
        case bool(approved) | {"approved": bool(approved)}:
            reason = value.get("reason") if isinstance(value, dict) else None
            return "approved" if approved else "denied", reason and str(reason)
    raise unprocessable('Answer an approval with true, false or {"approved": ..., "reason": ...}.')


async def _publish(backend: Backend, thread: Thread, events: Sequence[ClientEvent]) -> ClientEvent:
    """On a connection of the caller's, since only the channel can stamp an event as theirs."""

    async def token() -> Token:
        return caller_token(backend.pool.access, thread.caller, thread.id)

    async def attempt() -> list[str]:
        return await (await connection.link()).publish(thread.id, messages, batch_id)

    messages, batch_id, connection = [*map(encode, events)], uuid4().hex, Connection(token)
    checked_size(*messages)
    try:
        serials = await thread.feed.with_retries(attempt)
    finally:
        await connection.close()
    await thread.feed.reach(serials[-1])
    return await find_input(thread.feed, events[-1].event_id)
