"""Reading what a conversation holds by reference."""

import logging
from typing import Any

import orjson

from stepwire.errors import LedgerUnavailable
from stepwire.fold.prompt import ChatMessage, chat_messages
from stepwire.fold.transcript import Draft
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.references import File, referenced_id

log = logging.getLogger(__name__)

_MAX_PROMPT_FILE_BYTES = 20 * 1024 * 1024
_OUT = "the ledger is unavailable"
_LEFT_OUT = (
    f"a prompt holds only the newest {_MAX_PROMPT_FILE_BYTES:,} bytes of files, "
    "and only those that the ledger has for this session"
)


async def load_prompt(feed: SavedFeed, drafts: list[Draft]) -> list[ChatMessage]:
    """`drafts` for a model, with the newest files in full, and a note in place of any other."""
    wanted: list[str] = []

    def note(file_id: str) -> str:
        wanted.append(file_id)
        return _OUT

    without_files = chat_messages(drafts, note)
    if not wanted:
        return without_files
    newest_first = dict.fromkeys(reversed(wanted))
    try:
        files = await feed.ledger.files.get_until(feed.name, newest_first, _MAX_PROMPT_FILE_BYTES)
    except LedgerUnavailable as error:
        log.warning("A prompt of session %s lacks its files. %s", feed.name, error)
        return without_files
    return chat_messages(drafts, lambda file_id: files.get(file_id, _LEFT_OUT))


async def resolve_value(feed: SavedFeed, value: Any) -> Any:
    """`value` or, if that is a reference, what it stands for."""
    if (file_id := referenced_id(value)) is None:
        return value

    async def read() -> File:
        if file := await feed.ledger.files.get(feed.name, file_id):
            return file
        raise LedgerUnavailable(
            "The ledger lacks a large value. Every worker and gateway needs the same "
            "STEPWIRE_LEDGER."
        )

    return orjson.loads((await feed.with_retries(read)).content)
