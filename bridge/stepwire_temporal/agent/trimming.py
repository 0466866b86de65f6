"""Fitting a prompt to a model's context window. Sizes are estimated, never tokenised."""

import inspect
from collections.abc import Awaitable, Callable
from itertools import accumulate
from typing import Any

from stepwire.errors import ConfigurationError
from stepwire.fold.prompt import ChatMessage
from stepwire.wire.message import json_text

Trim = Callable[[list[ChatMessage], int], list[ChatMessage] | Awaitable[list[ChatMessage]]]
"""Takes a prompt that is too long, and the tokens that it may have. Returns a shorter one."""

_BYTES_PER_TOKEN = 3  # prose has nearer 4, but code and JSON have fewer
_MESSAGE_TOKENS = 5
_IMAGE_TOKENS = 1600
_DOCUMENT_BYTES_PER_TOKEN = 100
_UNKNOWN_WINDOW = 128_000
_SHARE_OF_WINDOW = 0.8  # the rest is for the reply, the tools' schemas and our own error
_LEFT_OUT = "[Earlier messages were left out, to keep the prompt within {limit:,} tokens.]"
_CUT = (
    "\n[Cut here: the whole has {length:,} characters, "
    "and the prompt is limited to {limit:,} tokens.]"
)


def token_limit(context_tokens: int | None) -> int:
    """How long a prompt may be, for a model with this context window."""
    return int((context_tokens or _UNKNOWN_WINDOW) * _SHARE_OF_WINDOW)


async def fit(messages: list[ChatMessage], limit: int, trim: Trim) -> list[ChatMessage]:
    """`messages`, or what `trim` makes of them if they are too long. Either way a valid prompt."""
    if all(total <= limit for total in accumulate(map(_tokens, reversed(messages)))):
        return messages
    answer = trim(messages, limit)
    trimmed = await answer if inspect.isawaitable(answer) else answer
    is_prompt = isinstance(trimmed, list) and all(isinstance(m, dict) for m in trimmed)
    if not (is_prompt and trimmed):
        raise ConfigurationError("An Agent's trim function must return a list of chat messages.")
    return _paired(trimmed, messages)


def trim_prompt(messages: list[ChatMessage], limit: int) -> list[ChatMessage]:
    """Cut outsize texts, then leave out the oldest exchanges, and tell the model of both.

    The instructions, the last user's message and the last exchange always stay.
    """
    system = [message for message in messages if message["role"] == "system"]
    room = max(limit - sum(map(_tokens, system)), limit // 4)
    exchanges = _exchanges([message for message in messages if message["role"] != "system"])
    sizes = [sum(map(_tokens, exchange)) for exchange in exchanges]
    largest = room * 2 // 5
    for index, size in enumerate(sizes):
        if size > largest:
            exchanges[index] = _shortened(exchanges[index], largest, limit)
            sizes[index] = sum(map(_tokens, exchanges[index]))
    roles = [exchange[0]["role"] for exchange in exchanges]
    question = max((index for index, role in enumerate(roles) if role == "user"), default=0)
    start = _first_kept(sizes, question, room)
    kept = [*exchanges[question : min(start, question + 1)], *exchanges[start:]]
    if len(kept) < len(exchanges):
        kept.insert(0, [{"role": "user", "content": _LEFT_OUT.format(limit=limit)}])
    return [*system, *(message for exchange in kept for message in exchange)]


def _first_kept(sizes: list[int], question: int, room: int) -> int:
    excess = sum(sizes) - room
    if excess <= 0:
        return 0
    # Dropping in strides keeps the prompt's start the same for many steps, and so in the
    # provider's cache.
    stride = max(room // 4, 1)
    to_drop = (excess // stride + 1) * stride
    for index, size in enumerate(sizes):
        if to_drop <= 0:
            return index
        to_drop -= size if index != question else 0
    return len(sizes) - 1


def _exchanges(messages: list[ChatMessage]) -> list[list[ChatMessage]]:
    """Each message, with the results of its tool calls."""
    exchanges: list[list[ChatMessage]] = []
    for message in messages:
        if message["role"] != "tool" or not exchanges:
            exchanges.append([])
        exchanges[-1].append(message)
    return exchanges


def _shortened(exchange: list[ChatMessage], tokens: int, limit: int) -> list[ChatMessage]:
    """Give the exchange's long texts equal shares of what its short ones leave."""
    sizes = sorted(_size(text) for message in exchange for text in _texts(message))
    share = room = tokens * _BYTES_PER_TOKEN
    for index, size in enumerate(sizes):
        if size > (share := room // (len(sizes) - index)):
            break
        room -= size

    def cut(text: str) -> str:
        if _size(text) <= share:
            return text
        start = text[:share].encode()[:share].decode(errors="ignore")
        return start + _CUT.format(length=len(text), limit=limit)

    return [_with_texts(message, cut) for message in exchange]


def _with_texts(message: ChatMessage, change: Callable[[str], str]) -> ChatMessage:
    changed, content = dict(message), message.get("content")
    if isinstance(content, str):
        changed["content"] = change(content)
    elif content:
        changed["content"] = [
            item | {"text": change(item["text"])} if "text" in item else item for item in content
        ]
    if calls := message.get("tool_calls"):
        changed["tool_calls"] = [_with_arguments(call, change) for call in calls]
    return changed


def _with_arguments(call: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    function = call["function"]
    if (arguments := change(function["arguments"])) == function["arguments"]:
        return call
    return call | {"function": function | {"arguments": json_text({"cut": arguments})}}


def _paired(trimmed: list[ChatMessage], original: list[ChatMessage]) -> list[ChatMessage]:
    """Give each call that was kept exactly one result, and drop the results of the others."""
    results = {m["tool_call_id"]: m for m in (*original, *trimmed) if m.get("role") == "tool"}
    paired = []
    for message in trimmed:
        if message.get("role") != "tool":
            paired.append(message)
            for call in message.get("tool_calls") or ():
                missing = {"role": "tool", "tool_call_id": call["id"], "content": "Not run."}
                paired.append(results.get(call["id"], missing))
    return paired


def _texts(message: ChatMessage) -> list[str]:
    content = message.get("content") or ()
    texts = [content] if isinstance(content, str) else [i["text"] for i in content if "text" in i]
    return texts + [call["function"]["arguments"] for call in message.get("tool_calls") or ()]


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _tokens(message: ChatMessage) -> int:
    size = sum(map(_size, _texts(message)))
    size += sum(_size(block.get("thinking", "")) for block in message.get("thinking_blocks", ()))
    tokens = _MESSAGE_TOKENS + size // _BYTES_PER_TOKEN
    for item in content if isinstance(content := message.get("content"), list) else ():
        if item["type"] == "image_url":
            tokens += _IMAGE_TOKENS
        elif item["type"] == "file":
            tokens += len(item["file"]["file_data"]) // _DOCUMENT_BYTES_PER_TOKEN
    return tokens
