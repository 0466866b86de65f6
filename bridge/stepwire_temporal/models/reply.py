"""Turns the events of one OpenAI-style stream into UI chunks. No I/O."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepwire.wire.chunks import Chunk, FinishReason, ModelCallChunk, TextEdgeChunk
from stepwire_temporal.models.errors import StreamFailure
from stepwire_temporal.models.tool_calls import ToolCalls, ToolSpec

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

    def __init__(self, tools: Sequence[ToolSpec], taken_ids: Collection[str]) -> None:
        self.finish_reason: FinishReason | None = None
        self._calls = ToolCalls(tools, taken_ids)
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
        if reason in ("stop", "tool-calls"):
            reason = "tool-calls" if self._calls else "stop"
        end: ModelCallChunk = {"type": "finish-step"}
        if self._usage:
            end["usage"] = self._usage
        return [
            *self._start(),
            *self._close_part(),
            *self._calls.settle(reason),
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
