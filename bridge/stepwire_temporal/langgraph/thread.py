"""Where the conversation on screen and a graph's saved state meet.

A run that was stopped or that failed showed more than its graph saved. The next run hands that
to the graph ahead of its own question, so that the two agree and each tool call has a result.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from stepwire.fold.conversation import Conversation
from stepwire.fold.prompt import INTERRUPTED, ChatMessage
from stepwire.fold.run import Run
from stepwire.fold.transcript import Draft, Slot
from stepwire.sessions.feeds.large import whole_prompt, whole_value
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire_temporal.langgraph.driver.protocol import IN_TOOL, State
from stepwire_temporal.langgraph.store import Head

CARD_PREFIX = "interrupt-"
"""Starts the id of a tool call that stands for an interrupt."""
REQUEST_PART = "data-run"
"""The part of a user's message that holds the `input`, `config` and `context` of an HTTP run."""
_RESERVED_SETTINGS = ("__", "checkpoint", "langgraph_", "thread_id", "run_id")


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


async def request_of(feed: SavedFeed, run: Run) -> dict[str, Any]:
    for draft in _question(feed.conversation, run):
        for slot in draft.slots:
            if slot.part["type"] == REQUEST_PART:
                request = await whole_value(feed, slot.part["data"])
                return request if isinstance(request, dict) else {}
    return {}


def safe_config(config: Any) -> dict[str, Any]:
    """A client may set the graph's own settings, but not choose a checkpoint or an identity."""
    config = config if isinstance(config, dict) else {}
    settings = given if isinstance(given := config.get("configurable"), dict) else {}
    own = {key: value for key, value in settings.items() if not key.startswith(_RESERVED_SETTINGS)}
    limit = config.get("recursion_limit")
    return {"configurable": own} | ({"recursion_limit": limit} if isinstance(limit, int) else {})


async def question_of(feed: SavedFeed, run: Run) -> list[ChatMessage]:
    """The messages that a run was asked: those of an HTTP run's input, or what the user typed."""
    given = (await request_of(feed, run)).get("input")
    if isinstance(given, dict) and "messages" in given:
        messages = given["messages"]
        return messages if isinstance(messages, list) else [messages]
    return await _user_messages(feed, _question(feed.conversation, run)) if given is None else []


async def unsaved_messages(
    feed: SavedFeed, runs: Sequence[Run], base: Head | None, state: State | None
) -> list[ChatMessage]:
    """What `runs` show beyond `state`, which is the state at `base`."""
    keys = [key_of(run) for run in runs]
    first = keys.index(base.run) if base and base.run in keys else None
    base_run = None if first is None else runs[first]
    messages = [await _result(feed, base_run, call_id) for call_id in _unanswered_calls(state)]
    for index, run in enumerate(runs[first:], first or 0):
        messages += [] if run is base_run else await _question_again(feed, runs[index:])
        messages += await whole_prompt(
            feed, _steps(run, base.serial if base and run is base_run else "")
        )
        messages += await _user_messages(feed, [d for d in run.drafts if d.role == "user"])
    return with_real_results(messages)


def with_real_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Where a client has sent a call's result as its next input, drop the stand-in before it."""
    kept: list[ChatMessage] = []
    answered: set[str] = set()
    for message in reversed(messages):
        call_id = message.get("tool_call_id") if isinstance(message, dict) else None
        if not isinstance(call_id, str):
            answered.clear()  # another turn may use the same ids
        elif call_id in answered:
            continue
        else:
            answered.add(call_id)
        kept.append(message)
    return kept[::-1]


async def _question_again(feed: SavedFeed, runs: Sequence[Run]) -> list[ChatMessage]:
    """That of the first of `runs`. If it may have made one fail, only as the screen shows it.

    Given whole, a message that the graph cannot take would fail every later run too.
    """
    question = await question_of(feed, runs[0])
    outcome = next((run.status for run in runs if run.status != "cancelled"), None)
    if question and outcome == "error":
        return await _user_messages(feed, _question(feed.conversation, runs[0]))
    return question


def _question(conversation: Conversation, run: Run) -> list[Draft]:
    asker = conversation.tree.owners.get(run.parent or "")
    return [] if asker is None or isinstance(asker, Run) else asker.drafts


async def _user_messages(feed: SavedFeed, drafts: list[Draft]) -> list[ChatMessage]:
    return [
        message | {"id": draft.id}
        for draft in drafts
        for message in await whole_prompt(feed, [draft])
    ]


def _steps(run: Run, after: str) -> list[Draft]:
    """A draft for each step, since the parts of parallel tasks are mixed in the reply."""
    steps: dict[str | None, Draft] = {}
    private = {key for key, tries in run.steps.items() if IN_TOOL in (tries[0].start.label or "")}
    for slot in _replies(run):
        is_card = slot.part.get("toolCallId", "").startswith(CARD_PREFIX)
        if slot.source and slot.source.serial > after and not is_card:
            steps.setdefault(slot.source.step_id, Draft("", "", "assistant")).slots.append(slot)
    return [draft for key, draft in steps.items() if key not in private]


def _replies(run: Run) -> Iterator[Slot]:
    return (slot for draft in run.drafts if draft.role == "assistant" for slot in draft.slots)


def _unanswered_calls(state: State | None) -> list[str]:
    """The calls that a state's messages end with, and that have no result."""
    values = state["values"] if state else None
    messages = values.get("messages") if isinstance(values, dict) else None
    answered = set()
    for message in reversed(messages if isinstance(messages, list) else []):
        if not isinstance(message, dict):
            break
        if "tool_call_id" not in message:
            calls = [call["id"] for call in message.get("tool_calls") or ()]
            return [call_id for call_id in calls if call_id not in answered]
        answered.add(message["tool_call_id"])
    return []


async def _result(feed: SavedFeed, run: Run | None, call_id: str) -> ChatMessage:
    if slot := run and run.transcript.calls.get(call_id):
        return (await whole_prompt(feed, [Draft("", "", "assistant", [slot])]))[-1]
    return {"role": "tool", "tool_call_id": call_id, "content": INTERRUPTED}
