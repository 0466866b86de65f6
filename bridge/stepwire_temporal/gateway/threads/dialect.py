"""How a conversation reads as a thread's input and values. A graph has a dialect of its own."""

from collections.abc import Sequence
from typing import Any

from stepwire.fold.parts import tool_name
from stepwire.fold.prompt import ChatMessage, drafts_before
from stepwire.fold.run import Run
from stepwire.sessions.feeds.files import load_prompt, resolve_value
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.message import parse_json
from stepwire.wire.ui import Part
from stepwire_temporal.gateway.threads.bodies import Json, NewRun, unprocessable

_TYPES = {"user": "human", "assistant": "ai"}
_ROLES = {kind: role for role, kind in _TYPES.items()}


class StateView:
    """For an app whose whole state is its conversation."""

    async def parts(self, feed: SavedFeed, body: NewRun) -> list[Part]:
        """The user's message that starts a run."""
        given = body.whole_input
        if isinstance(given, dict) and given.keys() != {"messages"}:
            raise unprocessable('This agent\'s input is {"messages": [...]}, with no other key.')
        _refuse_settings(body)
        parts = [user_parts(message) for message in listed(given)]
        if not (parts and all(parts)):
            raise unprocessable("This agent takes only user messages, with text or images.")
        return [part for message in parts for part in message]

    async def check_resume(self, feed: SavedFeed, run: Run, body: NewRun) -> None:
        """Refuse an answer whose config or context `run` would not obey."""
        _refuse_settings(body)

    async def state(self, feed: SavedFeed, runs: Sequence[Run]) -> tuple[Any, list[str]]:
        """The values after `runs`, and the names of what is to run next."""
        messages = []
        for draft in drafts_before(feed.conversation.tree, runs[-1]):
            for number, message in enumerate(await load_prompt(feed, [draft])):
                messages.append(message | {"id": f"{draft.id}-{number}" if number else draft.id})
        is_waiting = runs[-1].status == "suspended"
        return {"messages": as_values(feed, messages)}, ["tools"] if is_waiting else []

    async def output(self, feed: SavedFeed, values: Any) -> Any:
        """The part of a state's values that is a run's result."""
        return values

    async def interrupt(self, feed: SavedFeed, call: Part) -> Json:
        """A call that waits for a client, as an interrupt."""
        needs = "approval" if call["state"] == "approval-requested" else "result"
        value = {"tool": tool_name(call), "args": await resolve_value(feed, call.get("input"))}
        return {"id": call["toolCallId"], "value": value | {"needs": needs}}

    def is_tool_call(self, call: Part) -> bool:
        """Whether a model made this call."""
        return True


def _refuse_settings(body: NewRun) -> None:
    if body.config.configurable or body.config.recursion_limit or body.context:
        raise unprocessable("This agent takes no config or context.")


def listed(given: Any) -> list[Any]:
    """The messages of an input."""
    messages = given.get("messages", []) if isinstance(given, dict) else given
    return messages if isinstance(messages, list) else [messages]


def user_parts(message: Any) -> list[Part]:
    """A message in any of LangChain's forms. Empty unless it is a user's, and all understood."""
    match message:
        case str(content):
            return [{"type": "text", "text": content}] if content.strip() else []
        case (
            ["user" | "human", content]
            | {"role": "user" | "human", "content": content}
            | {"type": "user" | "human", "content": content}
        ):
            parts = [
                _block(block) for block in (content if isinstance(content, list) else [content])
            ]
            return [part for block in parts for part in block] if all(parts) else []
    return []


def _block(block: Any) -> list[Part]:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return user_parts(text)
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            declared = url.removeprefix("data:").partition(";")[0]
            media_type = declared if url.startswith("data:image/") else "image/*"
            return [{"type": "file", "url": url, "mediaType": media_type}]
    return []


def as_values(feed: SavedFeed, messages: Sequence[Any]) -> list[Any]:
    """In LangChain's form, without the stand-in results of calls that are still open."""
    still_open = {
        call_id
        for run in feed.conversation.state.runs.values()
        for call_id, call in run.calls.items()
        if call.result_by is None and call.decision in (None, "approved")
    }
    return [
        as_langchain(message) if isinstance(message, dict) and "role" in message else message
        for message in messages
        if not (isinstance(message, dict) and message.get("tool_call_id") in still_open)
    ]


def as_langchain(message: ChatMessage) -> Json:
    kept: Json = {key: message[key] for key in ("id", "tool_call_id") if key in message}
    kind = _TYPES.get(message["role"], message["role"])
    converted = {"type": kind, "content": message.get("content") or "", **kept}
    if kind == "ai":
        converted["tool_calls"] = [_call(call) for call in message.get("tool_calls") or ()]
    return converted


def with_role(message: Any) -> Any:
    """Agent Protocol's form of a LangChain message."""
    if not (isinstance(message, dict) and "type" in message):
        return message
    return message | {"role": _ROLES.get(message["type"], message["type"])}


def _call(call: Any) -> Any:
    match call:
        case {"id": call_id, "function": {"name": name, "arguments": str(arguments)}}:
            return {"type": "tool_call", "id": call_id, "name": name, "args": parse_json(arguments)}
    return call
