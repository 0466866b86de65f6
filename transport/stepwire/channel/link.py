"""The seam between sessions and whatever carries their messages."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import NamedTuple, Protocol

from stepwire.wire.message import Message


class Attachment(NamedTuple):
    """Where live delivery begins, and whether the server enforces our rules."""

    position: str | None
    guarded: bool


class Link(Protocol):
    """One connection, from its opening to its loss. It never reconnects or resends.

    Methods raise `Refused` when the server says no, and `ChannelUnavailable` when trying again,
    perhaps on a new link, may work.
    """

    lost: asyncio.Event

    async def attach(self, channel: str, deliver: Callable[[Message], None]) -> Attachment:
        """Start live delivery, in channel order and without gaps until the link is lost."""

    async def detach(self, channel: str) -> None:
        """Stop live delivery."""

    async def publish(
        self, channel: str, messages: Sequence[Message], batch_id: str | None = None
    ) -> list[str]:
        """Publish new messages, or one change, and return serials. A `batch_id` lands only once."""

    def history(
        self, channel: str, *, until: str | None = None, page_size: int = 100
    ) -> AsyncGenerator[Message, None]:
        """Stored messages, newest first, up to the last attachment's position if that is given."""

    async def erase(self, channel: str) -> None:
        """Delete a channel's history. Only the relay can."""

    async def close(self) -> None:
        """Give the link up."""
