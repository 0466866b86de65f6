"""What each task shows: its models' tokens as they come, and in the end the messages it wrote."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolCallChunk, ToolMessage
from langgraph.constants import TAG_NOSTREAM

from stepwire_temporal.adapters.langgraph.driver.internals import tasks_in
from stepwire_temporal.adapters.langgraph.driver.messages import (
    MESSAGES,
    Chunk,
    is_reply,
    messages_in,
    reply_chunks,
    result_chunk,
    texts_of,
)
from stepwire_temporal.adapters.langgraph.driver.protocol import IN_TOOL, Output, plain

_CALL = "tool-input"


@dataclass(frozen=True)
class Token:
    """A piece of a model's text or reasoning or, with `call`, of a tool call's arguments."""

    task: str
    node: str
    model_call: str
    kind: str
    text: str
    call: ToolCallChunk | None = None


class Stopped(Exception):
    """Ends a model call in a thread, which nothing else can cancel."""


class TokenListener(BaseCallbackHandler):
    """A callback that passes tokens on at once. LangGraph's own stream may lag behind its saves."""

    run_inline = True
    raise_error = True

    def __init__(self, on_token: Callable[[Token], None]) -> None:
        self.stopped = False
        self._on_token = on_token
        self.labels: dict[str, str] = {}
        """The name of each task's node, after that of the tool that it runs inside, if any."""
        self.tool_inputs: dict[str, list[tuple[str | None, Any]]] = defaultdict(list)
        """The id and the arguments of each call that a task has run."""
        self._tools: dict[str, str] = {}
        self._tasks: dict[UUID, tuple[str, str]] = {}

    def on_chain_start(self, *_: Any, **details: Any) -> None:
        if task := self.task_of(details):
            self.labels.update([task])

    def on_chat_model_start(self, *_: Any, run_id: UUID, **details: Any) -> None:
        self._check()
        if (task := self.task_of(details)) and TAG_NOSTREAM not in (details.get("tags") or ()):
            self._tasks[run_id] = task

    def on_llm_new_token(self, *_: Any, run_id: UUID, **details: Any) -> None:
        self._check()
        message = getattr(details.get("chunk"), "message", None)
        if message is not None and run_id in self._tasks:
            source = *self._tasks[run_id], run_id.hex
            for kind, text in texts_of(message):
                self._on_token(Token(*source, kind, text))
            for call in getattr(message, "tool_call_chunks", ()):
                self._on_token(Token(*source, _CALL, call.get("args") or "", call))

    def on_tool_start(self, serialized: dict[str, Any], *_: Any, **details: Any) -> None:
        self._check()
        if task := self.task_of(details):
            self._tools[task[0]] = serialized.get("name") or "tool"
            self.tool_inputs[task[0]].append((details.get("tool_call_id"), details.get("inputs")))

    def task_of(self, details: dict[str, Any]) -> tuple[str, str] | None:
        """The id and the label of the innermost task, from a callback's arguments."""
        if not (tasks := tasks_in(details)):
            return None
        *outer, (node, task) = tasks
        tools = [self._tools[caller] for _, caller in outer if caller in self._tools]
        return task, IN_TOOL.join([*tools[-1:], node])

    def _check(self) -> None:
        if self.stopped:
            raise Stopped("The run was stopped.")


@dataclass
class _Part:
    """Text, reasoning or a tool call, as far as it has streamed."""

    key: str
    kind: str
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""

    def is_same(self, chunk: Chunk) -> bool:
        """Whether this is all that a chunk of a finished message says."""
        text = "".join(self.pieces)
        if self.kind != _CALL:
            return chunk == {"type": f"{self.kind}-delta", "delta": text}
        try:
            call = {"toolCallId": self.call_id, "toolName": self.name}
            return chunk == {
                "type": f"{_CALL}-available",
                "input": json.loads(text or "{}"),
                **call,
            }
        except ValueError:
            return False


@dataclass
class _Streamed:
    node: str
    parts: list[_Part] = field(default_factory=list)
    growing: dict[tuple[str, str, int | None], _Part] = field(default_factory=dict)
    """By model call, kind and, for a tool call, its index."""


class Display:
    """The tasks' tokens and writes as UI chunks. Unless `has_messages`, streamed text stays."""

    def __init__(self, has_messages: bool) -> None:
        self._has_messages = has_messages
        self._shown: dict[str, str | None] = {}
        """By id. A message that so far only a checkpoint has had maps to the step that wrote it."""
        self._streamed: dict[str, _Streamed] = {}

    def mark_shown(self, value: Any, step: str | None = None) -> None:
        """Never show these messages. A subgraph hands back all that it was given.

        A task of `step` may still show those that are new: a sync graph saves from several
        threads, so a step's checkpoint can overtake its tasks' writes.
        """
        for message in messages_in(value):
            if message.id:
                self._shown.setdefault(message.id, step)

    def token(self, token: Token) -> Iterator[Output]:
        if token.call is None or self._has_messages:  # or the call's result could never show
            streamed = self._streamed.setdefault(token.task, _Streamed(token.node))
            for chunk in _stream(streamed, token):
                yield Output(type="output", task=token.task, node=token.node, chunk=chunk)

    def finish(
        self,
        task: str,
        node: str,
        writes: Sequence[tuple[str, Any]],
        tool_inputs: Sequence[tuple[str | None, Any]],
        step: str,
    ) -> Iterator[Output]:
        """Make a task show what it wrote: add what is missing or, if it differs, start again."""
        streamed = self._streamed.pop(task, _Streamed(node))
        written = [m for channel, each in writes if channel == MESSAGES for m in messages_in(each)]
        fresh = [each for each in written if self._shown.get(each.id or "", step) == step]
        self._shown.update((each.id, None) for each in fresh if each.id)
        wanted = [chunk for message in fresh for chunk in _chunks(message, tool_inputs)]
        shown = [part for part in streamed.parts if part.kind != _CALL or part.name]

        chunks: list[Chunk | None] = []
        if len(shown) <= len(wanted) and all(map(_Part.is_same, shown, wanted)):
            pairs = zip(shown, wanted, strict=False)
            chunks += (chunk | {"key": part.key} for part, chunk in pairs if part.kind == _CALL)
            chunks += wanted[len(shown) :]
        elif self._has_messages or wanted:
            chunks += [None, *wanted]
        for number, chunk in enumerate(chunks):
            if chunk and "delta" in chunk:
                chunk["id"] = f"{task}-{number}"
            elif chunk and chunk["type"].startswith(_CALL):
                chunk.setdefault("key", f"{task}-{number}")
            yield Output(type="output", task=task, node=streamed.node, chunk=chunk)


def _stream(streamed: _Streamed, token: Token) -> Iterator[Chunk]:
    index = token.call.get("index") if token.call else None
    call_id = plain(token.call.get("id") or "") if token.call else ""
    part = streamed.growing.get(place := (token.model_call, token.kind, index))
    # As when LangChain adds the pieces up, one with no index or another id is another call.
    is_other_id = bool(part and part.call_id and call_id and call_id != part.call_id)
    if part is None or is_other_id or (token.call and index is None):
        part = streamed.growing[place] = _Part(str(len(streamed.parts)), token.kind)
        streamed.parts.append(part)
    part.pieces.append(text := token.text)
    if token.call is None:
        yield {"type": f"{token.kind}-delta", "id": token.model_call, "delta": text}
        return
    if not part.name:
        part.call_id, part.name = part.call_id or call_id, plain(token.call.get("name") or "")
        if not part.name:
            return
        call = {"toolCallId": part.call_id, "toolName": part.name}
        yield {"type": f"{_CALL}-start", "key": part.key, **call}
        text = "".join(part.pieces)
    if text:
        yield {"type": f"{_CALL}-delta", "key": part.key, "id": token.model_call, "delta": text}


def _chunks(message: BaseMessage, tool_inputs: Sequence[tuple[str | None, Any]]) -> Iterator[Chunk]:
    if isinstance(message, ToolMessage):
        # Several calls of one task that share an id have their results in the order of the calls.
        inputs = [each for key, each in tool_inputs if (key or "") == message.tool_call_id]
        yield result_chunk(message) | ({"input": plain(inputs[0])} if len(inputs) == 1 else {})
    elif is_reply(message):
        yield from reply_chunks(message)
