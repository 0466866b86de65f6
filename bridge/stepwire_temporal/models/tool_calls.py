"""Puts tool calls together from their deltas, however loosely the provider labels them."""

import json
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import orjson
import pydantic_core

from stepwire.wire.chunks import Chunk, FinishReason, ToolInputChunk

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_UNPORTABLE_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_NOT_RUN: dict[FinishReason, str] = {
    "length": "The reply was cut off at the output token limit, so this call was not run.",
    "content-filter": "The reply was cut off by a content filter, so this call was not run.",
}


class ToolSpec(Protocol):
    """What a model call needs to know about a tool."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON schema of the arguments."""

    @property
    def approval(self) -> bool: ...

    @property
    def browser(self) -> bool: ...

    @property
    def at_most_once(self) -> bool: ...

    def validate(self, arguments: Any) -> None:
        """Raise `ValueError`, with a message for the model, if the arguments do not fit."""

    def normalize(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Valid arguments, written as the tool will read them."""


@dataclass
class _Call:
    id: str
    given_id: str | None
    index: int | None
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    provider_fields: dict[str, Any] = field(default_factory=dict)
    announced: bool = False
    name_repeats: bool = False

    @property
    def text(self) -> str:
        # A surrogate pair may have been split between two pieces.
        return "".join(self.pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def is_whole(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        try:
            _parse(self.text)
        except ValueError:
            return False
        return True


class ToolCalls:
    """The tool calls of one reply."""

    def __init__(self, tools: Sequence[ToolSpec], taken_ids: Collection[str]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._taken_ids = taken_ids
        self._calls: list[_Call] = []

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, delta: Mapping[str, Any]) -> Iterator[Chunk]:
        """Take in one entry of a delta's `tool_calls`."""
        function = delta.get("function") or {}
        given_id, index = delta.get("id") or None, delta.get("index")
        name, piece = function.get("name") or "", function.get("arguments") or ""
        if not isinstance(piece, str):
            piece = json.dumps(piece)
        call = self._continued(given_id, index, name, piece)
        if call is None:
            if not (given_id or name or piece):
                return
            call = _Call(self._unique_id(given_id), given_id, index)
            self._calls.append(call)
        if name and name == call.name:
            call.name_repeats = True
        elif not call.announced:
            call.name += name
        for holder in (delta, function):
            call.provider_fields.update(holder.get("provider_specific_fields") or {})
        if piece:
            call.pieces.append(piece)
        if call.announced:
            yield from self._delta(call, piece)
        elif call.name and (call.pieces or self._name_is_whole(call.name)):
            yield from self._announce(call)

    def settle(self, reason: FinishReason) -> Iterator[Chunk]:
        """Give each call its verdict, now that the reply has finished."""
        for call in self._calls:
            if not call.announced:
                yield from self._announce(call)
            if reason in _NOT_RUN:
                yield self._rejected(call, call.text, _NOT_RUN[reason])
            else:
                yield from self._judge(call)

    def _continued(
        self, given_id: str | None, index: int | None, name: str, piece: str
    ) -> _Call | None:
        """The call that a delta adds to, or None if it opens a new one."""
        same_id = [call for call in self._calls if given_id and call.given_id == given_id]
        same_index = [call for call in same_id or self._calls if call.index == index]
        candidates = same_index or same_id or self._calls
        if not candidates:
            return None
        call = candidates[-1]
        new_id = given_id is not None and not same_id
        new_index = index is not None and not same_index
        if not name:
            if new_id and new_index:
                return None
            # More arguments for a call that has them all: the label is wrong.
            return self._calls[-1] if piece.strip() and call.is_whole() else call
        if new_index or (new_id and call.name):
            return None
        if name != call.name:
            return None if call.announced else call
        # The same name again: either every delta carries it, or the tool is called once more.
        return None if call.is_whole() and (piece.strip() or not call.name_repeats) else call

    def _name_is_whole(self, name: str) -> bool:
        return not any(known != name and known.startswith(name) for known in self._tools)

    def _unique_id(self, given_id: str | None) -> str:
        call_id = given_id if isinstance(given_id, str) else ""
        while (
            not _PORTABLE_ID.fullmatch(call_id)
            or call_id in self._taken_ids
            or any(call.id == call_id for call in self._calls)
        ):
            call_id = secrets.token_hex(5)[:9]  # Mistral takes nine letters or digits, only
        return call_id

    def _announce(self, call: _Call) -> Iterator[Chunk]:
        call.announced = True
        yield self._chunk("tool-input-start", call)
        yield from self._delta(call, "".join(call.pieces))

    def _delta(self, call: _Call, text: str) -> Iterator[Chunk]:
        # What a person approves is published whole, once it is known how the tool reads it.
        tool = self._tools.get(call.name)
        if text and not (tool and tool.approval):
            yield {"type": "tool-input-delta", "toolCallId": call.id, "inputTextDelta": text}

    def _judge(self, call: _Call) -> Iterator[Chunk]:
        if not call.text.strip(" \t\r\n"):
            call.pieces.append("{}")
            yield from self._delta(call, "{}")
        arguments: Any = call.text
        tool = self._tools.get(call.name)
        try:
            arguments = _parse(arguments)
            if tool is None:
                known = ", ".join(self._tools) or "none"
                raise ValueError(f"There is no tool named {call.name!r}. The tools are: {known}.")
            if not isinstance(arguments, dict):
                raise ValueError("The arguments must be a JSON object.")
            tool.validate(arguments)
        except ValueError as problem:
            yield self._rejected(call, arguments, str(problem))
            return
        chunk = self._chunk("tool-input-available", call)
        chunk["input"] = tool.normalize(arguments) if tool.approval else arguments
        yield chunk
        if tool.approval:
            approval_id = f"approval-{secrets.token_hex(8)}"
            yield {
                "type": "tool-approval-request",
                "toolCallId": call.id,
                "approvalId": approval_id,
            }

    def _rejected(self, call: _Call, arguments: Any, why: str) -> Chunk:
        chunk = self._chunk("tool-input-error", call)
        chunk["input"] = arguments
        chunk["errorText"] = why
        return chunk

    def _chunk(
        self,
        kind: Literal["tool-input-start", "tool-input-available", "tool-input-error"],
        call: _Call,
    ) -> ToolInputChunk:
        tool = self._tools.get(call.name)
        # A made-up name returns to the provider in the next prompt, and must not spoil it.
        name = tool.name if tool else _UNPORTABLE_IN_NAME.sub("_", call.name)[:64] or "unnamed"
        chunk: ToolInputChunk = {"type": kind, "toolCallId": call.id, "toolName": name}
        if tool and tool.browser:
            chunk["clientExecuted"] = True
        if tool and tool.at_most_once:
            chunk["atMostOnce"] = True
        if call.provider_fields:
            chunk["providerMetadata"] = {"litellm": dict(call.provider_fields)}
        return chunk


def _parse(text: str) -> Any:
    try:
        orjson.loads(text)  # refuses infinities, but would round a huge integer
        arguments = pydantic_core.from_json(text)
        orjson.dumps(arguments)  # refuses that integer, which the channel cannot carry
    except (ValueError, TypeError) as problem:
        raise ValueError(f"The arguments are not valid JSON: {problem}") from None
    return arguments
