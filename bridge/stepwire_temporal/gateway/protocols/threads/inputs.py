"""What a request for a run does to its thread: send, edit, regenerate, answer or resolve."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stepwire.errors import InvalidInput, Refused
from stepwire.fold.run import Run
from stepwire.fold.tree import Question
from stepwire.wire.identity import MAX_NAME_LENGTH, derive_id
from stepwire.wire.message import json_text
from stepwire.wire.ui import Part
from stepwire_temporal.gateway.auth import require
from stepwire_temporal.gateway.caller_session import IdTaken
from stepwire_temporal.gateway.events import InvocationHandle, pending_calls
from stepwire_temporal.gateway.protocols.threads.requests import (
    NewRun,
    Place,
    invalid_as_unprocessable,
    unprocessable,
)
from stepwire_temporal.gateway.protocols.threads.responses import Thread, messages_of
from stepwire_temporal.state import RunInput

_MADE_UP = "do-not-render-"
"""Starts the id of a result that Agent Chat UI invents for a call that has none."""

_ANSWERED = "That interrupt was already answered. Reload to see what waits now."

_USER, _ASSISTANT = ("user", "human"), ("assistant", "ai")


async def start(thread: Thread, body: NewRun) -> InvocationHandle:
    given, place = body.run_input(), body.checkpoint.checkpoint_map or Place()
    at = _run_at(thread, body.checkpoint.checkpoint_id or body.checkpoint_id)
    if place.reply is not None and not body.command:
        return await _replace(thread, body, given, place)
    if given.value is not None:
        where = {} if body.checkpoint.is_implicit else _going_on_from(thread, at)
        return await _send(thread, body, given, **where)
    if waiting := _waiting(thread, at, place):
        return await _answer(thread, body, given, waiting)
    if body.command:
        raise Refused("This thread has no interrupt to resume.")
    runs = thread.session.feed.conversation.tree.runs(at)
    if at is None or at is runs[-1]:
        raise unprocessable("A run needs an input.")
    # Nothing in this request tells a repeat, so it counts as one until another run has ended.
    every = thread.session.feed.conversation.runs_by_id.values()
    key = f"after {at.id} {sum(bool(run.end) for run in every)}"
    return await thread.session.regenerate(runs[runs.index(at) + 1].id, key=key)


async def resolve(thread: Thread, body: NewRun) -> InvocationHandle:
    """End the runs that wait for answers, so that none of their calls runs."""
    body.run_input()  # which refuses an input beside the command
    at = _run_at(thread, body.checkpoint.checkpoint_id or body.checkpoint_id)
    if not (waiting := _waiting(thread, at, body.checkpoint.checkpoint_map or Place())):
        raise Refused("This thread has no interrupt to resolve.")
    for run in waiting:
        await thread.session.cancel(run.id)
    feed = thread.session.feed
    await feed.until(lambda: not any(run.id in feed.conversation.state.runs for run in waiting))
    return thread.session.invocation_of(waiting[-1])


def _waiting(thread: Thread, at: Run | None, place: Place) -> list[Run]:
    """Decisions name no call, so a late or repeated one must not fall on the run's next wait."""
    waiting = thread.waiting(at)
    if waiting and at and place.head not in (None, at.invocation_id):
        raise Refused(_ANSWERED)
    return waiting


def _run_at(thread: Thread, checkpoint_id: str | None) -> Run | None:
    runs = thread.session.feed.conversation.runs_by_id
    if checkpoint_id and checkpoint_id not in runs:
        raise unprocessable("checkpoint is not one of this thread's checkpoints.")
    return runs.get(checkpoint_id or "")


def _going_on_from(thread: Thread, run: Run | None) -> dict[str, Any]:
    """Where a message goes that follows a run, as arguments of `send`."""
    if run is None or run is thread.head():
        return {}
    nodes = [node for node, _ in thread.session.feed.conversation.tree.path(run)]
    later = (node for node in nodes[nodes.index(run) :] if isinstance(node, Question))
    return {"edits": question.draft.id} if (question := next(later, None)) else {"after": run.id}


async def _replace(thread: Thread, body: NewRun, given: RunInput, place: Place) -> InvocationHandle:
    """Edit the question of the reply at `place` or, with no input, regenerate that reply."""
    conversation = thread.session.feed.conversation
    if not (run := _run_at(thread, place.reply)):
        raise unprocessable(
            "The history that was fetched does not tell which turn this message is in. "
            "To edit or regenerate an older one, fetch history with a higher limit."
        )
    # After a failure the hook keeps its history, so its next try looks like a repeat.
    since = list(conversation.runs_by_id.values())[place.runs :]
    key = f"{run.id} {place.runs} {sum(each.status == 'error' for each in since)}"
    if given.value is None:
        return await thread.session.regenerate(run.id, key=key)
    question = conversation.tree.question_of(run)
    if question is None or any(draft.role == "user" for draft in run.drafts):
        raise unprocessable(
            "A turn to which messages were added while it ran cannot be edited here."
        )
    return await _send(thread, body, given, key, edits=question.draft.id)


async def _send(
    thread: Thread, body: NewRun, given: RunInput, key: str | None = None, **where: Any
) -> InvocationHandle:
    """A repeat has the same input, and the same `key` or else the same message id."""
    session, strategy = thread.session, body.multitask_strategy
    require(session.caller, "send")
    given = await _new_input(thread, given)
    parts, own_id = await _parts(thread, given), _message_id(given.value)
    overlap = None if strategy == "enqueue" else strategy
    if own_id in session.feed.conversation.state.withdrawn:  # it was turned away, so this is new
        own_id = None
    if own_id and not key:
        with suppress(IdTaken):
            return await session.send(parts, message_id=own_id, overlap=overlap, **where)
    if (key := key or own_id) is None:
        return await session.send(parts, overlap=overlap, **where)
    message_id = derive_id(session.name, session.caller.id, key, json_text(parts))
    match messages_of(given.value):
        # An edit comes with no id, or with one by which a graph would replace the earlier message.
        case [*before, dict(last)] if _role(last) in _USER:
            value = given.value | {"messages": [*before, last | {"id": message_id}]}
            parts = await _parts(thread, replace(given, value=value))
    return await session.send(parts, message_id=message_id, overlap=overlap, **where)


async def _parts(thread: Thread, given: RunInput) -> list[Part]:
    """In a thread of its own, since the input may be 1 MiB of tiny messages."""
    with invalid_as_unprocessable():
        try:
            return await asyncio.to_thread(thread.view.parts, given)
        except InvalidInput:  # the app takes no conversation to begin with, as a graph does
            messages = messages_of(given.value)
            if not (start := _start_of_new(messages)):
                raise
            value = given.value | {"messages": messages[start:]}
            return await asyncio.to_thread(thread.view.parts, replace(given, value=value))


async def _new_input(thread: Thread, given: RunInput) -> RunInput:
    """`given` less the messages that stand for the thread's past, which only the log can tell."""
    if not (messages := messages_of(given.value)):
        return given
    messages = [each for each in messages if not str(_field(each, "id")).startswith(_MADE_UP)]
    if messages[1:] and _role(messages[-1]) in _USER and (head := _run_before(thread, given)):
        shown = messages_of((await thread.values(head))[0])
        known = {str(_field(each, "id")) for each in shown} - {"None"}
        start, left = _start_of_new(messages), _calls_left_to_client(head, shown)
        messages = [
            *(each for each in messages[:start] if str(_field(each, "tool_call_id")) in left),
            *(each for each in messages[start:-1] if str(_field(each, "id")) not in known),
            messages[-1],
        ]
    return replace(given, value=given.value | {"messages": messages})


def _run_before(thread: Thread, given: RunInput) -> Run | None:
    """The run that an input follows. A repeat must be read as it was the first time."""
    tree = thread.session.feed.conversation.tree
    if isinstance(sent := tree.owners.get(_message_id(given.value) or ""), Question):
        nodes = [node for node, _ in tree.path(sent)]
        return next((n for n in nodes[nodes.index(sent) :: -1] if isinstance(n, Run)), None)
    return thread.head()


def _start_of_new(messages: list[Any]) -> int:
    """Where the messages begin that follow the last reply or tool result, if a user's ends them."""
    if not (messages and _role(messages[-1]) in _USER):
        return 0
    past = (at for at, each in enumerate(messages, 1) if _role(each) in (*_ASSISTANT, "tool"))
    return max(past, default=0)


def _calls_left_to_client(run: Run, shown: list[Any]) -> set[str]:
    """A graph may end on calls, and take their results with its next input."""
    calls = _field(shown[-1], "tool_calls") if shown and run.status == "complete" else []
    return {call["id"] for call in calls or []}


def _message_id(value: Any) -> str | None:
    """The id that a client gave to the user's message with which an input ends."""
    match messages_of(value):
        case [*_, {"id": str(key)} as last] if _role(last) in _USER:
            is_usable = key.isprintable() and key.strip() and len(key) <= MAX_NAME_LENGTH
            return key if is_usable else None
    return None


def _role(message: Any) -> Any:
    match message:
        case str():
            return "user"
        case [role, _] | {"role": role} | {"type": role}:
            return role
    return None


def _field(message: Any, name: str) -> Any:
    return message.get(name) if isinstance(message, dict) else None


async def _answer(
    thread: Thread, body: NewRun, given: RunInput, waiting: list[Run]
) -> InvocationHandle:
    session, view = thread.session, thread.view
    with invalid_as_unprocessable():
        await view.check_resume(thread.readable(waiting[-1]), given)
    calls = [call for run in waiting for call in pending_calls(session.feed, run)]
    if not all(map(view.is_tool_call, calls)):  # an older log may not mark its interrupts so
        require(session.caller, "approve")
    are_approvals = all(call["state"] == "approval-requested" for call in calls)
    # If none is this caller's, then the refusal names the role.
    if are_approvals and (decided := body.decisions(thread.approvals(waiting) or calls)):
        return await session.answer(decided)
    interrupts = [each for run in waiting for each in await thread.interrupts(run)]
    named = by_id.keys() if isinstance(by_id := body.command.get("resume"), dict) else set()
    # Or else a late answer would be taken, whole, as the answer to the one that waits now.
    if await thread.has_asked(named - {each["id"] for each in interrupts}):
        raise Refused(_ANSWERED)
    return await session.answer(body.replies(calls, interrupts))
