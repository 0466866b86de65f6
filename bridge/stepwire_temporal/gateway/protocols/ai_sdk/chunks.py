"""The chunks that take a chat's copy of a reply to what the fold has.

A chat can add parts at its end, change a tool call anywhere, and take back only its latest step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stepwire.fold.parts import tool_name
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Output
from stepwire_temporal.gateway.protocols.ai_sdk.changes import Changes
from stepwire_temporal.gateway.protocols.ai_sdk.messages import (
    Item,
    Json,
    Reply,
    as_shown,
    browser_calls,
)

Key = tuple[str, str]

_STEP = "step-start"
_TEXTS = ("text", "reasoning")
_CALL_FIELDS = ("toolCallId", "providerExecuted", "title", "toolMetadata")
_STRAY: Key = ("", "")
"""The key of a part that the chat has, and the fold does not."""


@dataclass(slots=True)
class _Sent:
    """What the chat has of a part: `shown`, made from the fold's `part`, and how much text."""

    part: Json | None
    shown: Json
    length: int = 0


class ChunkWriter:
    """Keeps one chat's message equal to a reply. `held` is the parts that the chat has of it."""

    def __init__(self, feed: SavedFeed, reply: Reply, held: Sequence[Json] = ()) -> None:
        self._feed, self._reply = feed, reply
        self._sent: dict[Key, _Sent] = {}
        self._step: dict[Key, None] = {}
        """The parts that follow the chat's last step marker, in order."""
        self._marker: Key | None = None
        self._open: dict[Key, Item] = {}
        """The parts whose text may grow."""
        self._is_started = False
        self._metadata: Any = None
        self._entries: object = None
        self._items: dict[Key, Item] = {}
        """The reply's parts, as of the last update."""
        self._changes: Changes | None = None
        self._adopt(held)

    def grow(self) -> Iterator[Json]:
        """`update`, if only text was added. It costs the same however long the reply is."""
        if self._entries is not self._reply.run.transcript.entries:  # the fold was made anew
            yield from self.update()
        for item in self._open.values():
            yield from self._delta(item)

    def update(self) -> Iterator[Json]:
        reply, self._entries = self._reply, self._reply.run.transcript.entries
        if not self._is_started and reply.id:
            self._is_started = True
            yield {"type": "start", "messageId": reply.id}
        if reply.metadata not in (None, self._metadata):
            self._metadata = reply.metadata
            yield {"type": "message-metadata", "messageMetadata": self._metadata}
        due = self._changes.take() if self._changes else None
        if due is None or any(map(self._has_shrunk, due)):
            due, self._changes = [*reply.items()], Changes(reply)
            self._items = {item.key: item for item in due}
            if not self._can_keep_step():
                for key in self._step:
                    self._sent.pop(key, None)
                self._step, self._open = {}, {}
                yield {"type": "reset-step"}
        else:
            self._items.update((item.key, item) for item in due)
        self._open = {key: self._items[key] for key in self._open if key in self._items}
        for_browser = browser_calls(self._feed, reply.run)
        for item in due:
            sent = self._sent.get(item.key)
            if item.part["type"] == _STEP:
                yield from () if sent else self._start_step(item)
            elif (
                not (sent and sent.part is item.part) or item.part.get("state") == "input-available"
            ):
                yield from self._write(item, as_shown(item.part, for_browser))

    def finish(self) -> Iterator[Json]:
        """End the texts that are still open, and the step."""
        for item in [*self._open.values()]:
            yield from self._close(item)
        if self._marker:
            yield {"type": "finish-step"}

    def _adopt(self, held: Sequence[Json]) -> None:
        items = [*self._reply.items()][::-1]
        for part in held:
            while part["type"] != _STEP and items and items[-1].part["type"] == _STEP:
                self._add(items.pop().key, {})  # a marker that was held back
            key, is_whole = _STRAY, False
            if items and all(part.get(k) == items[-1].part.get(k) for k in ("type", "toolCallId")):
                key, own, source = items.pop()
                is_whole = part.get("text") == own.get("text") and not self._is_streaming(source)
            self._add(key, part).length = len(part.get("text") or "")
            if part["type"] == _STEP:
                self._marker, self._step = key, {}
            elif not is_whole:
                self._step[_STRAY] = None

    def _add(self, key: Key, shown: Json) -> _Sent:
        self._step[key] = None
        sent = self._sent[key] = _Sent(None, shown)
        return sent

    def _can_keep_step(self) -> bool:
        """Whether the chat's latest step is a beginning of what the fold has from there on."""
        due = [key for key in self._items if key in self._step or key not in self._sent]
        is_start = due[: len(self._step)] == [*self._step]
        return is_start and not any(self._has_shrunk(self._items[key]) for key in self._step)

    def _has_shrunk(self, item: Item) -> bool:
        is_text = item.key[1] in _TEXTS and item.key in self._step
        return is_text and len(item.part.get("text", "")) < self._sent[item.key].length

    def _start_step(self, item: Item) -> Iterator[Json]:
        """A marker would put what precedes it out of reach, so it is left out while that may go."""
        may_change = any(self._may_change(self._items[key]) for key in self._step)
        is_retry = self._marker and self._marker not in self._items and not self._step
        self._add(item.key, item.part)
        if may_change:
            return
        if not is_retry:  # a reset keeps its marker
            yield from self.finish()
            yield {"type": "start-step"}
        self._marker, self._step = item.key, {}

    def _may_change(self, item: Item) -> bool:
        run, source = self._reply.run, item.source
        if not source or source.run_id not in self._feed.conversation.state.runs:
            return False
        attempt = tries[-1] if (tries := run.steps.get(source.step_id or "")) else None
        if call_id := item.part.get("toolCallId") or (attempt and attempt.start.call_id):
            call = run.call(call_id)
            if call and (call.get("preliminary") or not call["state"].startswith("output-")):
                return True
        may_be_retried = attempt and attempt.status == "failed" and not attempt.start.call_id
        return bool(may_be_retried or (attempt and attempt.status == "active"))

    def _write(self, item: Item, shown: Json) -> Iterator[Json]:
        key, kind = item.key, shown["type"]
        old = self._sent[key].shown if key in self._sent else None
        sent = self._sent.get(key) or self._add(key, shown)
        sent.part, sent.shown = item.part, shown
        if old is None and (kind in _TEXTS or shown.get("state") == "input-streaming"):
            self._open[key] = item
            yield (
                {"type": f"{kind}-start", "id": key[0]}
                if kind in _TEXTS
                else _input(shown, "start")
            )
        if key in self._open:
            yield from self._delta(item)
            if not self._is_streaming(item.source):
                yield from self._close(item)
        if "toolCallId" in shown:
            yield from _call_chunks(old or {}, shown, is_in_step=key in self._step)
        elif kind not in _TEXTS and (
            old is None or ("id" in shown and "data" in shown and old != shown)
        ):
            yield shown

    def _is_streaming(self, source: Output | None) -> bool:
        return bool(source and source.status == "streaming")

    def _delta(self, item: Item) -> Iterator[Json]:
        sent, kind = self._sent[item.key], item.part["type"]
        if item.source and (text := item.source.data[sent.length :]):
            sent.length += len(text)
            if kind in _TEXTS:
                yield {"type": f"{kind}-delta", "id": item.key[0], "delta": text}
            else:
                call_id = item.part["toolCallId"]
                yield {"type": "tool-input-delta", "toolCallId": call_id, "inputTextDelta": text}

    def _close(self, item: Item) -> Iterator[Json]:
        del self._open[item.key]
        if item.part["type"] in _TEXTS:
            yield {"type": f"{item.part['type']}-end", "id": item.key[0]}


def _input(call: Json, stage: str) -> Json:
    return {
        **{key: call[key] for key in _CALL_FIELDS if key in call},
        "type": f"tool-input-{stage}",
        "toolName": tool_name(call),  # type: ignore[arg-type]
        "dynamic": call["type"] == "dynamic-tool",
    }


def _call_chunks(old: Json, call: Json, *, is_in_step: bool) -> Iterator[Json]:
    """Outside the latest step, an input would make a second part for the call."""
    state, approval, had = call["state"], call.get("approval"), old.get("approval") or {}
    if state == "input-streaming" or all(old.get(key) == value for key, value in call.items()):
        return
    if is_in_step and (state == "input-available" or old.get("state") in (None, "input-streaming")):
        yield _input(call, "available") | {"input": call.get("input")}
    named = {"toolCallId": call["toolCallId"]}
    if approval:
        asked = {"approvalId": approval["id"]}
        if state == "approval-requested" or had.get("id") != approval["id"]:
            role = (
                {"approvalDescriptor": approval["descriptor"]} if "descriptor" in approval else {}
            )
            yield {"type": "tool-approval-request", **named, **asked, **role}
        if "approved" in approval:
            decision = {key: approval[key] for key in ("approved", "reason") if key in approval}
            yield {"type": "tool-approval-response", **asked, **decision}
    if state.startswith("output-"):
        fields = ("providerExecuted", "output", "preliminary", "errorText")
        yield {"type": f"tool-{state}", **named, **{k: call[k] for k in fields if k in call}}
