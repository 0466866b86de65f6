"""A conversation as the AI SDK's messages.

A stream builds one message. So a reply is one message here, though the fold divides it at each
steer, and between a run and those that carry on from it.
"""

from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepwire.fold.run import Run
from stepwire.fold.transcript import Draft, Slot
from stepwire.fold.tree import Question, Shown
from stepwire.sessions.feeds.saved_feed import SavedFeed, resolve_value
from stepwire.wire.events import Output
from stepwire.wire.ui import Part
from stepwire_temporal.gateway.events import pending_calls
from stepwire_temporal.gateway.files import FileLinks

Json = dict[str, Any]

_VALUES = ("input", "output", "data")
# The fold leaves out what an agent left out, and the SDK would turn the whole stream down for it.
_REQUIRED = {
    "file": {"mediaType": "application/octet-stream"},
    "source-url": {"sourceId": ""},
    "source-document": {"sourceId": "", "mediaType": "", "title": ""},
}


class Item(NamedTuple):
    """A part of a reply. Its `key` stays the same while it changes."""

    key: tuple[str, str]
    part: Json
    source: Output | None


def item_of(slot: Slot) -> Item:
    serial = slot.source.serial if slot.source else ""
    return Item((serial, slot.part["type"]), slot.part, slot.source)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Reply:
    """A run's reply. `earlier` is what still stands of the runs that it carries on from."""

    run: Run
    earlier: list[Draft]

    @property
    def drafts(self) -> list[Draft]:
        return [*self.earlier, *self.run.drafts]

    @property
    def id(self) -> str | None:
        """The message's id, or None until there is something to show."""
        if not (drafts := self.drafts):
            return None
        return drafts[0].id if drafts[0].role == "assistant" else f"{self.run.first_id}-reply"

    @property
    def metadata(self) -> Any:
        given = (draft.metadata for draft in reversed(self.drafts) if draft.role == "assistant")
        return next((each for each in given if each is not None), None)

    def items(self) -> Iterator[Item]:
        for draft in self.drafts:
            if draft.role == "assistant":
                yield from map(item_of, draft.slots)
            elif not draft.refusal:
                parts = [slot.part for slot in draft.slots if slot.part["type"] in ("text", "file")]
                steer = {"type": "steering-message", "id": draft.id, "parts": parts}
                yield Item((draft.serial, str(len(parts))), steer, None)


def turns(path: list[Shown]) -> list[Question | Reply]:
    """A branch as questions and replies."""
    found: list[Question | Reply] = []
    standing: list[Draft] = []
    for node, drafts in path:
        if isinstance(node, Question):
            found.append(node)
        elif (node.retries or node.regenerates) and found and isinstance(found[-1], Reply):
            found[-1] = Reply(node, [*found[-1].earlier, *standing])
        else:
            found.append(Reply(node, []))
        standing = drafts
    return found


def reply_of(feed: SavedFeed, run: Run) -> Reply:
    path = feed.conversation.tree.path(run)
    through = next(at for at, (node, _) in enumerate(path) if node is run)
    reply = turns(path[: through + 1])[-1]
    assert isinstance(reply, Reply)
    return reply


def browser_calls(feed: SavedFeed, run: Run) -> dict[str, str | None]:
    """The calls whose results a run now waits for, each with the serial of its question."""
    waiting = (c["toolCallId"] for c in pending_calls(feed, run) if c["state"] == "input-available")
    return {each: feed.conversation.state.runs[run.id].calls[each].asked_at for each in waiting}


def as_shown(part: Json, for_browser: Mapping[str, str | None]) -> Json:
    """A part of the fold's as the SDK has it.

    A call counts as `providerExecuted` unless its run waits for the browser's result. So
    `onToolCall` never hears of a server's tool, or of a call that a retry takes back.
    """
    if "toolCallId" not in part:
        return _REQUIRED.get(part["type"], {}) | part
    shown = part | {"providerExecuted": part["toolCallId"] not in for_browser}
    if asked_at := for_browser.get(part["toolCallId"]):  # the chat sends it back with its answer
        shown["toolMetadata"] = {"askedAt": asked_at}
    if "approver" in (approval := dict(part.get("approval", {}))):
        approval["descriptor"] = {"approver": approval.pop("approver")}
        shown["approval"] = approval
    return shown


async def loaded(feed: SavedFeed, links: FileLinks, fields: Json) -> Json:
    """A part or a chunk, with no reference that only our own clients could follow."""
    values = {key: await resolve_value(feed, fields[key]) for key in _VALUES if key in fields}
    if fields["type"] == "steering-message":
        values["parts"] = [*map(links.shown, fields["parts"])]
    file: Part = {"url": fields["url"]} if fields["type"] == "file" else {}
    return {**fields, **values, **links.shown(file)}


async def messages(feed: SavedFeed, links: FileLinks) -> AsyncGenerator[Json, None]:
    """The visible branch, as it is when the first is asked for."""
    tree = feed.conversation.tree
    not_taken = tree.not_taken()
    found = [
        _reply_message(feed, turn)
        if isinstance(turn, Reply)
        else _present(
            **turn.draft.message, notTaken=not_taken.get(turn), refusal=turn.draft.refusal
        )
        for turn in turns(tree.path())
    ]
    for message in found:
        if "id" in message:
            yield message | {"parts": [await loaded(feed, links, p) for p in message["parts"]]}


def _reply_message(feed: SavedFeed, reply: Reply) -> Json:
    parts, for_browser = [], browser_calls(feed, reply.run)
    for _, part, source in reply.items():
        if source and part["type"] in ("text", "reasoning"):
            is_open = source.serial in feed.conversation.state.streams
            part = part | {"state": "streaming" if is_open else "done"}
        parts.append(as_shown(part, for_browser))
    return _present(id=reply.id, role="assistant", parts=parts, metadata=reply.metadata)


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
