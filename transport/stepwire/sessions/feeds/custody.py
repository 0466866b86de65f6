"""Handing a session over, and destroying it."""

import base64
from typing import Any

from stepwire.errors import Refused
from stepwire.sessions.feeds.deletions import announce_deletion
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Output
from stepwire.wire.history import ERASURE
from stepwire.wire.message import Message

EXPORT_FORMAT = 1
_CHILD_PREFIX = "stepwire:child:"


async def export_session(feed: SavedFeed) -> dict[str, Any]:
    """The visible messages, the events of every branch, and each file, as one JSON value."""
    await feed.refresh()
    await feed.write_settled()
    ledger, files = feed.ledger, {}
    messages = feed.conversation.messages
    saved = await ledger.turns.page(feed.name)
    for file_id in await ledger.files.ids(feed.name):
        if file := await ledger.files.get(feed.name, file_id):
            content = base64.b64encode(file.content).decode()
            files[file.url] = {"mediaType": file.media_type, "base64": content}
    return {
        "format": EXPORT_FORMAT,
        "session": feed.name,
        "incomplete": feed.incomplete,
        "messages": messages,
        "events": [message.to_ably() for message in saved.messages],
        "files": files,
    }


async def check_deletable(feed: SavedFeed) -> None:
    await feed.refresh()
    if any(not run.suspension for run in feed.conversation.state.runs.values()):
        raise Refused("A run is in progress. Stop it before deleting the session.")


async def delete_session(feed: SavedFeed) -> None:
    """Erase a session from the ledger, the relay and every fold. Safe to repeat."""
    # The turns go first: if this breaks off, none that viewers saw go may be left to come back.
    await feed.ledger.erase_turns(feed.name, through=feed.conversation.state.last_serial)
    # Folds drop all that came before this, and the ledger takes none of it in again.
    (serial,) = await feed.send([Message(name=ERASURE, data="")])

    async def announce() -> None:
        await announce_deletion(await feed.sync(), feed.name, serial)

    async def erase_channel() -> None:
        await (await feed.sync()).erase(feed.name)

    await feed.with_retries(announce)
    await feed.reach(serial)
    await feed.ledger.erase(feed.name, through=serial)
    if feed.enforces_rules:  # hosted Ably has no way to erase a channel
        await feed.with_retries(erase_channel)


async def saved_descendants(feed: SavedFeed) -> list[str]:
    """The sub-agents' sessions in the ledger, among them any whose parent's turn was lost."""
    names = await feed.ledger.turns.sessions_named(_CHILD_PREFIX, f":{feed.name}")
    return [name for name in names if _root_of(name) == feed.name]


def child_sessions(feed: SavedFeed) -> list[str]:
    """The sessions of the sub-agents that this session's runs started, on any branch."""
    outputs = (
        entry.data
        for run in feed.conversation.runs_by_id.values()
        for entry in run.transcript.entries
        if isinstance(entry, Output) and entry.kind == "data-child"
    )
    names = (str(data.get("session")) for data in outputs if isinstance(data, dict))
    root = _root_of(feed.name)
    own = (name for name in names if name.startswith(_CHILD_PREFIX) and _root_of(name) == root)
    return [name for name in dict.fromkeys(own) if name != feed.name]


def _root_of(name: str) -> str:
    is_child = name.startswith(_CHILD_PREFIX)
    return name.removeprefix(_CHILD_PREFIX).partition(":")[2] if is_child else name
