"""Where the conversation on screen and a graph's saved state meet.

A run that was stopped or that failed showed more than its graph saved. The next run hands that
to the graph ahead of its own question, so that the two agree and each tool call has a result.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from stepwire.fold.conversation import Conversation
from stepwire.fold.prompt import INTERRUPTED, ChatMessage, chat_messages
from stepwire.fold.run import Run
from stepwire.fold.transcript import Draft, Slot
from stepwire_temporal.langgraph.driver.protocol import State
from stepwire_temporal.langgraph.store import Head

CARD_PREFIX = "interrupt-"
"""Starts the id of a tool call that stands for an interrupt."""
REQUEST_PART = "data-run"
"""The part of a user's message that holds the `input`, `config` and `context` of an HTTP run."""


def key_of(run: Run) -> str:
    """A run's first id. The stock client's answers give a run new ones."""
    return run.openings[0].run_id


def base_head(
    conversation: Conversation, runs: Sequence[Run], heads: dict[str, Head]
) -> Head | None:
    """The head of the last of `runs` to have one, or else of a run too old to be in view."""
    in_view = [heads[key_of(run)] for run in runs if key_of(run) in heads]
    too_old = [head for head in heads.values() if head.run not in conversation.runs_by_id]
    return next(reversed([*too_old, *in_view]), None)


def request_of(conversation: Conversation, run: Run) -> dict[str, Any]:
    for draft in _question(conversation, run):
        for slot in draft.slots:
            if slot.part["type"] == REQUEST_PART and isinstance(data := slot.part["data"], dict):
                return data
    return {}


def question_of(conversation: Conversation, run: Run) -> list[ChatMessage]:
    """The messages that a run was asked: those of an HTTP run's input, or what the user typed."""
    given = request_of(conversation, run).get("input")
    if isinstance(given, dict) and "messages" in given:
        messages = given["messages"]
        return messages if isinstance(messages, list) else [messages]
    return _user_messages(_question(conversation, run)) if given is None else []


def unsaved_messages(
    conversation: Conversation, runs: Sequence[Run], base: Head | None, state: State | None
) -> list[ChatMessage]:
    """What `runs` show beyond `state`, which is the state at `base`."""
    keys = [key_of(run) for run in runs]
    first = keys.index(base.run) if base and base.run in keys else None
    messages = _missing_results(state, None if first is None else runs[first])
    for run in runs[first:]:
        is_base = base is not None and key_of(run) == base.run
        messages += [] if is_base else question_of(conversation, run)
        messages += chat_messages(_steps(run, base.serial if base and is_base else ""))
        messages += _user_messages([draft for draft in run.drafts if draft.role == "user"])
    return messages


def saved_messages(state: State | None) -> list[Any] | None:
    values = state["values"] if state else None
    messages = values.get("messages") if isinstance(values, dict) else None
    return messages if isinstance(messages, list) else None


def _question(conversation: Conversation, run: Run) -> list[Draft]:
    asker = conversation.tree.owners.get(run.parent or "")
    return [] if asker is None or isinstance(asker, Run) else asker.drafts


def _user_messages(drafts: list[Draft]) -> list[ChatMessage]:
    return [message | {"id": draft.id} for draft in drafts for message in chat_messages([draft])]


def _steps(run: Run, after: str) -> list[Draft]:
    """A draft for each step, since the parts of parallel tasks are mixed in the reply."""
    steps: dict[str | None, Draft] = {}
    for slot in _replies(run):
        is_card = slot.part.get("toolCallId", "").startswith(CARD_PREFIX)
        if slot.source and slot.source.serial > after and not is_card:
            steps.setdefault(slot.source.step_id, Draft("", "", "assistant")).slots.append(slot)
    return list(steps.values())


def _replies(run: Run) -> Iterator[Slot]:
    return (slot for draft in run.drafts if draft.role == "assistant" for slot in draft.slots)


def _missing_results(state: State | None, run: Run | None) -> list[ChatMessage]:
    """Results for the calls that the state ends with."""
    answered = set()
    for message in reversed(saved_messages(state) or []):
        if not isinstance(message, dict):
            break
        if "tool_call_id" not in message:
            calls = [call["id"] for call in message.get("tool_calls") or ()]
            return [_result(run, call_id) for call_id in calls if call_id not in answered]
        answered.add(message["tool_call_id"])
    return []


def _result(run: Run | None, call_id: str) -> ChatMessage:
    if slot := run and run.transcript.calls.get(call_id):
        return chat_messages([Draft("", "", "assistant", [slot])])[-1]
    return {"role": "tool", "tool_call_id": call_id, "content": INTERRUPTED}
