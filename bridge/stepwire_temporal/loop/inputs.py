"""User messages that the agent's side publishes, once however often that is tried."""

from typing import Any
from uuid import uuid4

from stepwire.errors import InvalidInput, Refused
from stepwire.sessions.feeds.feed import Feed
from stepwire.wire.events import UserPart
from stepwire.wire.message import well_formed

MAX_TEXT_LENGTH = 12_000
"""In characters. At four bytes each, it still fits one publish."""


def checked_text(text: object, what: str, limit: int = MAX_TEXT_LENGTH) -> str:
    if not (isinstance(text, str) and text.strip()):
        raise InvalidInput(f"{what} must be text, and cannot be empty.")
    if len(text) > limit:
        raise InvalidInput(f"{what} is at most {limit:,} characters, not {len(text):,}.")
    return well_formed(text.strip())


def posted(feed: Feed, message_id: str) -> UserPart | None:
    if message_id not in feed.conversation.state.message_ids:
        return None
    for event, verdict in reversed(feed.conversation.received.values()):
        if isinstance(event, UserPart) and (event.message_id, verdict.kind) == (
            message_id,
            "count",
        ):
            return event
    return None


async def post_once(feed: Feed, message_id: str, text: str, **placement: Any) -> UserPart:
    """The message with this id, which is published now unless the session has it."""
    if earlier := posted(feed, message_id):
        return earlier
    # Under the same event id, a repeat would join the message as a second part.
    message = UserPart(
        event_id=str(uuid4()),
        message_id=message_id,
        ui_id=message_id,
        part={"type": "text", "text": text},
        **placement,
    )
    try:
        await feed.publish(message)
    except Refused:
        if earlier := posted(feed, message_id):
            return earlier
        raise
    return message
