"""Where the conversation on screen and a graph's saved state meet.

A run that was stopped or that failed showed more than its graph saved. The next run hands that
to the graph ahead of its own question, so that the two agree and each tool call has a result.
"""

from collections.abc import Sequence
from typing import Any

from stepwire.fold.abandoned import abandoned_notes
from stepwire.fold.conversation import Conversation
from stepwire.fold.parts import INTERRUPTED
from stepwire.fold.prompt import ChatMessage
from stepwire.fold.run import Run
from stepwire.fold.transcript import Draft, Slot
from stepwire.sessions.feeds.files import load_prompt, resolve_value
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire_temporal.adapters.langgraph.driver.protocol import IN_TOOL, State
from stepwire_temporal.adapters.langgraph.store import Head

CARD_PREFIX = "interrupt-"
"""Starts the id of a tool call that stands for an interrupt."""
REQUEST_PART = "data-run"
"""The part of a user's message that holds the `input`, `config` and `context` of an HTTP run."""
_RESERVED_SETTINGS = ("__", "checkpoint", "langgraph_", "thread_id", "run_id")


def key_of(run: Run) -> str:
    """A run's first id. The stock client's answers give a run new ones."""
    return run.openings[0].run_id


def tries_of(conversation: Conversation, run: Run) -> list[Run]:
    """The failed or stopped runs that `run` carries on from, oldest first, and then itself."""
    return [each for each in _all_tries(conversation, run) if each is run or not each.turned_away]


def call_in(runs: Sequence[Run], call_id: str) -> Slot | None:
    """A tool call, as the last of `runs` to have it shows it."""
    slots = (run.transcript.calls.get(call_id) for run in reversed(runs))
    return next(filter(None, slots), None)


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
                request = await resolve_value(feed, slot.part["data"])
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
    feed: SavedFeed,
    runs: Sequence[Run],
    base: Head | None,
    state: State | None,
    upcoming: Run | None = None,
) -> list[ChatMessage]:
    """What `runs` show beyond `state`, which is the state at `base`.

    With `upcoming`, the run that follows them, this is all that goes ahead of its own question.
    """
    conversation, last = feed.conversation, upcoming or runs[-1]
    runs = [run for run in runs if not run.turned_away]
    shown = dict(conversation.tree.path(through=last))
    notes = abandoned_notes(conversation.tree, last)
    base_run = next((run for run in runs if base and key_of(run) == base.run), None)
    # A retry took over the state of the tries before it, and what they had shown beyond that.
    saved = [run for run in tries_of(conversation, base_run) if run in runs] if base_run else []
    first = runs.index(saved[0]) if saved else 0
    open_calls = _unanswered_calls(state)
    messages = [await _result(feed, saved, call_id) for call_id in open_calls]
    for index, run in enumerate(runs[first:], first):
        drafts = shown.get(run, run.drafts)
        if base and run in saved:
            steps = _steps(run, drafts, base.serial, open_calls)
        else:
            messages += await _user_messages(feed, [notes[run]] if run in notes else [])
            if upcoming and tries_of(conversation, upcoming)[0] is run:
                messages += await question_of(feed, run)
            elif tries_of(conversation, run)[0] is run:
                messages += await _question_again(feed, runs[index:])
            steps = _steps(run, drafts, "", [])
        messages += await load_prompt(feed, steps)
        messages += await _user_messages(feed, [draft for draft in drafts if draft.role == "user"])
    if upcoming in notes:
        messages += await _user_messages(feed, [notes[last]])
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
    question = conversation.tree.question_of(_all_tries(conversation, run)[0])
    return question.drafts if question else []


def _all_tries(conversation: Conversation, run: Run) -> list[Run]:
    tries = [run]
    while earlier := conversation.runs_by_id.get(tries[-1].retries or ""):
        tries.append(earlier)
    return tries[::-1]


async def _user_messages(feed: SavedFeed, drafts: list[Draft]) -> list[ChatMessage]:
    return [
        message | {"id": draft.id}
        for draft in drafts
        for message in await load_prompt(feed, [draft])
    ]


def _steps(run: Run, drafts: list[Draft], after: str, saved_calls: list[str]) -> list[Draft]:
    """A draft for each step, since the parts of parallel tasks are mixed in the reply."""
    steps: dict[str | None, Draft] = {}
    private = {key for key, tries in run.steps.items() if IN_TOOL in (tries[0].start.label or "")}
    for slot in (slot for draft in drafts if draft.role == "assistant" for slot in draft.slots):
        call_id = slot.part.get("toolCallId", "")
        is_new = not (call_id.startswith(CARD_PREFIX) or (run.retries and call_id in saved_calls))
        if slot.source and slot.source.serial > after and is_new:
            steps.setdefault(slot.source.step_id, Draft("", "", "assistant")).slots.append(slot)
    return [draft for key, draft in steps.items() if key not in private]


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


async def _result(feed: SavedFeed, tries: list[Run], call_id: str) -> ChatMessage:
    if slot := call_in(tries, call_id):
        return (await load_prompt(feed, [Draft("", "", "assistant", [slot])]))[-1]
    return {"role": "tool", "tool_call_id": call_id, "content": INTERRUPTED}
