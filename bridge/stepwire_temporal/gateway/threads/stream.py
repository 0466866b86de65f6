"""A run as server-sent events. They are worked out from the fold, so any gateway can go on."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from typing import Any

from stepwire.fold.conversation import Update
from stepwire.fold.prompt import chat_messages
from stepwire.fold.run import Attempt
from stepwire.fold.transcript import Draft
from stepwire.wire.events import Output
from stepwire.wire.message import json_text
from stepwire_temporal.gateway.threads.bodies import Json, Mode, unprocessable
from stepwire_temporal.gateway.threads.dialect import as_langchain
from stepwire_temporal.gateway.threads.thread import ThreadRun

KEEPALIVE_SECONDS = 5.0

_INTERRUPT = "__interrupt__"
_CURSOR = re.compile(r"[0-9]{1,9}(;[0-9]{1,9}:[0-9]{1,9})*")

Event = tuple[str, Any]


class Cursor:
    """How much of a run a client has had. As an event's id, it comes back with a reconnect."""

    def __init__(self, event_id: str | None) -> None:
        if event_id and event_id != "-1" and not _CURSOR.fullmatch(event_id):
            raise unprocessable("Last-Event-ID is not the id of one of this server's events.")
        seen, *pairs = (event_id if event_id and event_id != "-1" else "0").split(";")
        self.seen = int(seen)
        """How many of the run's attempts it knows of."""
        self.sent = {int(pair.split(":")[0]): int(pair.split(":")[1]) for pair in pairs}
        """For each of those that is not finished, how much of its text."""

    def __str__(self) -> str:
        return ";".join([str(self.seen), *(f"{index}:{n}" for index, n in self.sent.items())])


class Changes:
    """A feed's listener. It starts before the run, since a custom event is never stored."""

    def __init__(self) -> None:
        self.custom: list[Output] = []
        self._changed = asyncio.Event()

    def __call__(self, update: Update | None) -> None:
        event = update.event if update else None
        if isinstance(event, Output) and event.transient and event.kind == "data-custom":
            self.custom.append(event)
        self._changed.set()

    async def wait(self) -> bool:
        """False if it is time for a keep-alive."""
        with suppress(TimeoutError):
            async with asyncio.timeout(KEEPALIVE_SECONDS):
                await self._changed.wait()
        has_changed = self._changed.is_set()
        self._changed.clear()
        return has_changed


async def stream_run(
    run: ThreadRun, modes: Sequence[Mode], cursor: Cursor, changes: Changes
) -> AsyncIterator[str]:
    yield _encode([("metadata", {"run_id": run.id, "thread_id": run.thread.id})], cursor)
    values = None
    while True:
        is_over, progress = run.is_over, _Progress(run, modes, cursor)
        custom, changes.custom = changes.custom, []
        events = [
            ("custom", output.data)
            for output in custom
            if "custom" in modes and output.invocation_id == run.id
        ]
        events += progress.events()
        is_due = "values" in modes and (is_over or progress.has_finished_a_step)
        if is_due and values != (values := await run.values()):
            events.append(("values", values))
        if is_over and "updates" in modes and (waiting := await run.thread.interrupts(run.run)):
            events.append(("updates", {_INTERRUPT: waiting}))
        if is_over:
            yield _encode([*events, ("error", run.error) if run.error else ("end", None)], cursor)
            return
        if events:
            yield _encode(events, cursor)
        if not await changes.wait():
            yield ": keep-alive\n\n"


class _Progress:
    """The events between a cursor and the present. Each attempt at a step is one message."""

    def __init__(self, run: ThreadRun, modes: Sequence[Mode], cursor: Cursor) -> None:
        self.has_finished_a_step = False
        self._run = run
        self._modes = modes
        self._cursor = cursor

    def events(self) -> list[Event]:
        attempts, cursor = self._run.attempts, self._cursor
        cursor.sent |= dict.fromkeys(range(cursor.seen, len(attempts)), 0)
        cursor.seen = max(cursor.seen, len(attempts))
        due = [index for index in cursor.sent if index < len(attempts)]
        return [event for index in due for event in self._advance(index, attempts[index])]

    def _advance(self, index: int, attempt: Attempt) -> Iterator[Event]:
        message_id, sent = f"{self._run.id}-{index}", self._cursor.sent
        node = attempt.start.label or "agent"
        if node == _INTERRUPT:  # a tool may have any name
            node = "tools"
        if attempt.status == "superseded":
            if sent.pop(index):
                removal = {"type": "remove", "id": message_id, "content": ""}
                yield from self._message(node, removal, removal, "complete")
            return
        outputs = self._outputs(attempt)
        text = _settled_text(outputs, is_open=attempt.status == "active" and not self._run.is_over)
        if len(text) > sent[index]:
            chunk = {"type": "AIMessageChunk", "id": message_id, "content": text[sent[index] :]}
            sent[index] = len(text)
            yield from self._message(
                node, chunk, chunk | {"type": "ai", "content": text}, "partial"
            )
        if attempt.status == "complete":
            del sent[index]
            self.has_finished_a_step = True
            yield from self._finish(node, self._messages(message_id, text, outputs))

    def _finish(self, node: str, messages: list[Json]) -> Iterator[Event]:
        for message in messages:
            rest = _calls_chunk(message) if message["type"] == "ai" else message
            yield from self._message(node, rest, message, "complete")
        if messages and "updates" in self._modes:
            yield "updates", {node: {"messages": messages}}

    def _message(self, node: str, chunk: Json | None, whole: Json, stage: str) -> Iterator[Event]:
        if chunk and "messages-tuple" in self._modes:
            yield "messages", [chunk, {"langgraph_node": node, "run_id": self._run.id}]
        if "messages" in self._modes:
            yield f"messages/{stage}", [whole]

    def _outputs(self, attempt: Attempt) -> list[Output]:
        entries = self._run.run.transcript.entries if self._run.run else []
        serial = attempt.start.serial
        return [
            each for each in entries if isinstance(each, Output) and each.start_serial == serial
        ]

    def _messages(self, message_id: str, text: str, outputs: list[Output]) -> list[Json]:
        slots = self._run.run.transcript.calls if self._run.run else {}
        calls: list[Json] = []
        results = {}
        for output in outputs:
            slot = slots.get(output.call_id)
            if slot is None or not self._run.thread.dialect.is_tool_call(slot.part):
                continue
            call, result = map(as_langchain, chat_messages([Draft("", "", "assistant", [slot])]))
            calls += call["tool_calls"] if output.kind.startswith("tool-input") else []
            if output.kind != "tool-input":
                results[output.call_id] = result | {"id": f"{message_id}-{output.call_id}"}
        reply = {"type": "ai", "id": message_id, "content": text, "tool_calls": calls}
        return [*([reply] if text or calls else []), *results.values()]


def _settled_text(outputs: Sequence[Output], *, is_open: bool) -> str:
    """A message can grow only at its end, so each text part waits until those before it end."""
    pieces = []
    for output in outputs:
        if output.kind == "text" and output.status:
            pieces.append(output.data)
            if is_open and output.status == "streaming":
                break
    return "".join(pieces)


def _calls_chunk(message: Json) -> Json | None:
    pieces = [
        call | {"type": "tool_call_chunk", "index": index, "args": json_text(call["args"])}
        for index, call in enumerate(message["tool_calls"])
    ]
    chunk = {"type": "AIMessageChunk", "content": "", "tool_call_chunks": pieces}
    return message | chunk if pieces else None


def _encode(events: Sequence[Event], cursor: Cursor) -> str:
    """Only the last has an id, since the cursor stands after all of them."""
    frames = [f"event: {name}\ndata: {json_text(data)}\n" for name, data in events]
    return "\n".join(frames) + f"id: {cursor}\n\n"
