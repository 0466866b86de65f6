"""A scripted reply's moves, and their bytes in OpenAI's and Anthropic's format."""

import asyncio
import contextlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

PATIENCE = 30.0

_ARGUMENT_PIECE = re.compile(r".{1,8}", re.DOTALL)
_WORD = re.compile(r"\s*\S+|\s+")
_ANTHROPIC_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}


class Latch:
    """Something that happens once, and that any thread's event loop can wait for."""

    def __init__(self) -> None:
        self._happened: Future[None] = Future()
        self._happened.set_running_or_notify_cancel()  # so a waiter that gives up cannot cancel it

    def set(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self._happened.set_result(None)

    async def wait(self, timeout: float | None = None, what: str = "") -> None:
        try:
            async with asyncio.timeout(timeout):
                await asyncio.wrap_future(self._happened)
        except TimeoutError:
            raise TimeoutError(f"Waited {timeout:g} s for {what}") from None


class Gate:
    """Holds the reply here until the test calls `open`. Once open, it stays open."""

    def __init__(self) -> None:
        self._reached = Latch()
        self._opened = Latch()

    def open(self) -> None:
        """Let the reply go on."""
        self._opened.set()

    async def reached(self, timeout: float = PATIENCE) -> None:
        """Wait until a reply has sent everything that comes before this gate."""
        await self._reached.wait(timeout, "a reply to reach the gate")

    async def hold(self) -> None:
        """The server's side: arrive, and wait for the gate to open."""
        self._reached.set()
        await self._opened.wait()


@dataclass(frozen=True)
class Text:
    """Text, word by word, `pace` seconds apart. Give a list to choose the pieces yourself."""

    text: str | Sequence[str]
    pace: float = 0


@dataclass(frozen=True)
class Reasoning:
    """Reasoning, sent like `Text`. A `signature` makes it a signed thinking block."""

    text: str | Sequence[str]
    pace: float = 0
    signature: str | None = None


@dataclass(frozen=True)
class RedactedReasoning:
    """A thinking block that only the provider can read."""

    data: str


@dataclass(frozen=True)
class ToolCall:
    """A tool call. Arguments given as a string are sent as they are, valid or not."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    _: KW_ONLY
    id: str | None = None
    pace: float = 0


@dataclass(frozen=True)
class HalfToolCall(ToolCall):
    """A tool call that stops half way through its arguments."""


@dataclass(frozen=True)
class Usage:
    """Token counts. Without this move a reply has none."""

    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Finish:
    """The finish reason, in OpenAI's words. A reply without this move gets the natural one."""

    reason: str = "stop"


@dataclass(frozen=True)
class Pause:
    """Silence, for a time."""

    seconds: float


@dataclass(frozen=True)
class Hang:
    """Silence, until the client hangs up."""


@dataclass(frozen=True)
class Cut:
    """Drops the connection in the middle of the response."""


@dataclass(frozen=True)
class EndEarly:
    """Ends the response's body cleanly, with no finish reason."""


@dataclass(frozen=True)
class HttpError:
    """An error response. After the reply has begun, it is an error event in the stream."""

    status: int = 500
    message: str = "The scripted model failed on purpose."
    _: KW_ONLY
    headers: Mapping[str, str] = field(default_factory=dict)
    code: str | None = None


@dataclass(frozen=True)
class Raw:
    """One event with exactly this JSON, or exactly these bytes of the body."""

    chunk: Mapping[str, Any] | bytes


Content = Text | Reasoning | RedactedReasoning | ToolCall | Usage | Finish | Raw
Move = str | Content | Gate | Pause | Hang | Cut | EndEarly | HttpError


class OpenAIFormat:
    """The body of one response from `/chat/completions`."""

    def __init__(self, model: str) -> None:
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(8)}",
            "object": "chat.completion.chunk",
            "created": 0,
            "model": model,
        }
        self._calls = 0
        self._finished = False

    def begin(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def encode(self, move: Content) -> Iterator[bytes]:
        match move:
            case Text():
                yield from (self._delta({"content": word}) for word in _words(move.text))
            case Reasoning():
                yield from (self._delta({"reasoning_content": word}) for word in _words(move.text))
                if move.signature:
                    block = {"type": "thinking", "thinking": "", "signature": move.signature}
                    yield self._delta({"thinking_blocks": [block]})
            case RedactedReasoning():
                block = {"type": "redacted_thinking", "data": move.data}
                yield self._delta({"thinking_blocks": [block]})
            case ToolCall():
                index, self._calls = self._calls, self._calls + 1
                function = {"name": move.name, "arguments": ""}
                call = {"index": index, "id": _id(move), "type": "function", "function": function}
                yield self._delta({"tool_calls": [call]})
                for piece in _argument_pieces(move):
                    call = {"index": index, "function": {"arguments": piece}}
                    yield self._delta({"tool_calls": [call]})
            case Usage():
                usage = {
                    "prompt_tokens": move.input_tokens,
                    "completion_tokens": move.output_tokens,
                    "total_tokens": move.input_tokens + move.output_tokens,
                }
                yield _event({**self._head, "choices": [], "usage": usage})
            case Finish():
                self._finished = True
                yield self._delta({}, move.reason)
            case Raw():
                yield move.chunk if isinstance(move.chunk, bytes) else _event(move.chunk)

    def end(self) -> bytes:
        reason = "tool_calls" if self._calls else "stop"
        return (b"" if self._finished else self._delta({}, reason)) + b"data: [DONE]\n\n"

    def error_body(self, error: HttpError) -> dict[str, Any]:
        return {"error": {"message": error.message, "code": error.code or error.status}}

    def error_event(self, error: HttpError) -> bytes:
        return _event(self.error_body(error))

    def _delta(self, delta: Mapping[str, Any], finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return _event({**self._head, "choices": [choice]})


class AnthropicFormat:
    """The body of one response from `/messages`."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._index = -1
        self._in_block = False
        self._reason = "stop"
        self._usage: dict[str, int] = {}

    def begin(self) -> bytes:
        message = {
            "id": f"msg_{secrets.token_hex(8)}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        return _named("message_start", message=message)

    def encode(self, move: Content) -> Iterator[bytes]:
        match move:
            case Text():
                yield self._open(type="text", text="")
                yield from (self._delta("text_delta", text=word) for word in _words(move.text))
            case Reasoning():
                yield self._open(type="thinking", thinking="")
                for word in _words(move.text):
                    yield self._delta("thinking_delta", thinking=word)
                if move.signature:
                    yield self._delta("signature_delta", signature=move.signature)
            case RedactedReasoning():
                yield self._open(type="redacted_thinking", data=move.data)
            case ToolCall():
                self._reason = "tool_calls"
                yield self._open(type="tool_use", id=_id(move), name=move.name, input={})
                for piece in _argument_pieces(move):
                    yield self._delta("input_json_delta", partial_json=piece)
            case Usage():
                self._usage = vars(move)
            case Finish():
                self._reason = move.reason
            case Raw():
                yield move.chunk if isinstance(move.chunk, bytes) else _event(move.chunk)

    def end(self) -> bytes:
        delta = {"stop_reason": _ANTHROPIC_REASONS.get(self._reason, self._reason)}
        closing = _named("message_delta", delta=delta, usage=self._usage)
        return self._close() + closing + _named("message_stop")

    def error_body(self, error: HttpError) -> dict[str, Any]:
        detail = {"type": error.code or "api_error", "message": error.message}
        return {"type": "error", "error": detail}

    def error_event(self, error: HttpError) -> bytes:
        return b"event: error\n" + _event(self.error_body(error))

    def _open(self, **block: Any) -> bytes:
        closing = self._close()
        self._index += 1
        self._in_block = True
        return closing + _named("content_block_start", index=self._index, content_block=block)

    def _close(self) -> bytes:
        return _named("content_block_stop", index=self._index) if self._in_block else b""

    def _delta(self, kind: str, **fields: str) -> bytes:
        return _named("content_block_delta", index=self._index, delta={"type": kind, **fields})


def _event(data: Mapping[str, Any]) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def _named(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + _event({"type": kind, **fields})


def _words(text: str | Sequence[str]) -> Sequence[str]:
    return _WORD.findall(text) if isinstance(text, str) else text


def _id(call: ToolCall) -> str:
    return call.id or f"call_{secrets.token_hex(8)}"


def _argument_pieces(call: ToolCall) -> list[str]:
    text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
    return _ARGUMENT_PIECE.findall(
        text[: len(text) // 2] if isinstance(call, HalfToolCall) else text
    )
