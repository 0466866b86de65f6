"""Turns the events of one OpenAI-style stream into UI chunks. No I/O."""

import json
import secrets
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from stepwire.wire.chunks import Chunk, FinishReason, ModelCallChunk, TextEdgeChunk, ToolInputChunk
from stepwire.wire.message import well_formed
from stepwire_temporal.models.errors import StreamFailure

_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "eos_token"), "stop"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool-calls"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety"), "content-filter"),
    **dict.fromkeys(("error", "abort", "network_error", "insufficient_system_resource"), "error"),
}


@dataclass
class _Thought:
    id: str
    index: int | None
    signature: str = ""


class Reply:
    """One reply in the making: `add` each event, then `finish`."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self.finish_reason: FinishReason | None = None
        self._calls = _ToolCalls(tool_names)
        self._usage: dict[str, int] = {}
        self._started = False
        self._text_id: str | None = None
        self._thought: _Thought | None = None

    def add(self, event: Mapping[str, Any]) -> list[Chunk]:
        """The chunks that one event gives, often none."""
        if error := event.get("error"):
            raise _reported(error)
        if usage := event.get("usage"):
            self._usage.update(_token_counts(usage))  # counts are running totals
        chunks: list[Chunk] = []
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue  # an alternative reply, if the options asked for several
            chunks.extend(self._content(choice.get("delta") or {}))
            if reason := choice.get("finish_reason"):
                self.finish_reason = _FINISH_REASONS.get(reason.lower(), "other")
                if self.finish_reason == "error":
                    raise StreamFailure(f"the provider gave up, with the finish reason {reason!r}")
        return [*self._start(), *chunks] if chunks else chunks

    def finish(self) -> list[Chunk]:
        """The closing chunks. Fails unless the provider said that the reply was over."""
        reason = self.finish_reason
        if reason is None:
            raise StreamFailure("it ended with no finish reason")
        end: ModelCallChunk = {"type": "finish-step"}
        if self._usage:
            end["usage"] = self._usage
        return [
            *self._start(),
            *self._close_part(),
            *self._calls.close(),
            end,
            {"type": "finish", "finishReason": reason},
        ]

    def _start(self) -> Iterator[Chunk]:
        if not self._started:
            self._started = True
            yield {"type": "start-step"}

    def _content(self, delta: Mapping[str, Any]) -> Iterator[Chunk]:
        if blocks := delta.get("thinking_blocks"):
            for block in blocks:
                yield from self._thinking(block)
        elif thinking := delta.get("reasoning_content") or delta.get("reasoning"):
            yield from self._thinking({"thinking": thinking})
        if text := delta.get("content") or delta.get("refusal"):
            if self._text_id is None:
                yield from self._close_part()
                self._text_id = _part_id()
                yield {"type": "text-start", "id": self._text_id}
            yield {"type": "text-delta", "id": self._text_id, "delta": _checked(text)}
        for call in delta.get("tool_calls") or ():
            yield from self._close_part()
            yield from self._calls.add(call)

    def _thinking(self, block: Mapping[str, Any]) -> Iterator[Chunk]:
        if block.get("type") == "redacted_thinking":
            yield from self._close_part()
            part_id = _part_id()
            metadata = {"anthropic": {"redactedData": block["data"]}}
            yield {"type": "reasoning-start", "id": part_id}
            yield {"type": "reasoning-end", "id": part_id, "providerMetadata": metadata}
            return
        text, signature, index = block.get("thinking"), block.get("signature"), block.get("index")
        if not (text or signature):
            return
        thought = self._thought
        # A signature covers exactly the text before it, so more text is another block.
        if thought is None or thought.index != index or (text and thought.signature):
            yield from self._close_part()
            thought = self._thought = _Thought(_part_id(), index)
            yield {"type": "reasoning-start", "id": thought.id}
        if text:
            yield {"type": "reasoning-delta", "id": thought.id, "delta": _checked(text)}
        thought.signature += signature or ""

    def _close_part(self) -> Iterator[Chunk]:
        if self._text_id is not None:
            yield {"type": "text-end", "id": self._text_id}
        if self._thought is not None:
            end: TextEdgeChunk = {"type": "reasoning-end", "id": self._thought.id}
            if self._thought.signature:
                end["providerMetadata"] = {"anthropic": {"signature": self._thought.signature}}
            yield end
        self._text_id = self._thought = None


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

    def is_whole(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        try:
            orjson.loads(well_formed("".join(self.pieces)))
        except ValueError:
            return False
        return True

    def announce(self) -> Iterator[Chunk]:
        self.announced = True
        yield self.chunk("tool-input-start")
        yield from self.delta("".join(self.pieces))

    def delta(self, text: str) -> Iterator[Chunk]:
        if text:
            yield {"type": "tool-input-delta", "toolCallId": self.id, "inputTextDelta": text}

    def chunk(self, kind: Literal["tool-input-start", "tool-input-available"]) -> Chunk:
        chunk: ToolInputChunk = {"type": kind, "toolCallId": self.id, "toolName": self.name}
        if self.provider_fields:
            chunk["providerMetadata"] = {"litellm": dict(self.provider_fields)}
        return chunk


class _ToolCalls:
    """Puts a reply's calls together from their deltas, however loosely the provider labels them."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self._calls: list[_Call] = []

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
            is_new = isinstance(given_id, str) and all(each.id != given_id for each in self._calls)
            # The agent replaces an id that providers would refuse, such as this stand-in.
            call = _Call(str(given_id) if is_new else f"#{len(self._calls)}", given_id, index)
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
            yield from call.delta(piece)
        elif call.name and (call.pieces or self._name_is_whole(call.name)):
            yield from call.announce()

    def close(self) -> Iterator[Chunk]:
        for call in self._calls:
            if not call.announced:
                yield from call.announce()
            yield call.chunk("tool-input-available")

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
        return not any(known != name and known.startswith(name) for known in self._tool_names)


def _part_id() -> str:
    return secrets.token_hex(6)  # unique among the steps that share one message


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise StreamFailure(f"the provider sent a {type(text).__name__} in place of text")
    return text


def _reported(error: object) -> StreamFailure:
    if not isinstance(error, dict):
        return StreamFailure(str(error))
    code = str(error.get("code"))
    return StreamFailure(str(error.get("message") or error), int(code) if code.isdigit() else None)


def _token_counts(usage: Mapping[str, Any]) -> dict[str, int]:
    counts = {
        "inputTokens": usage.get("prompt_tokens"),
        "outputTokens": usage.get("completion_tokens"),
        "totalTokens": usage.get("total_tokens"),
        "cachedInputTokens": (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        "reasoningTokens": (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
    }
    return {name: count for name, count in counts.items() if isinstance(count, int) and count > 0}
