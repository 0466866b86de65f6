"""The seam between sessions and whatever carries their messages."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import NamedTuple, Protocol

from stepwire.wire.message import Message

IMITATION_PREFIX = "hosted-"
"""Starts a connection's id on a relay that imitates hosted Ably."""


def hosted_channel(session: str) -> str:
    """A session's channel on hosted Ably, where a name with no colon would be its own namespace."""
    return session if ":" in session else f"stepwire:session:{session}"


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
        """Start live delivery, without gaps until the link is lost.

        It is in serial order if the attachment is guarded, and else in each publisher's order.
        """

    async def detach(self, channel: str) -> None:
        """Stop live delivery."""

    async def publish(
        self, channel: str, messages: Sequence[Message], batch_id: str | None = None
    ) -> list[str]:
        """Publish new messages, or one change, and return serials. A `batch_id` lands only once."""

    def history(
        self, channel: str, *, until: str | None = None, page_size: int = 100
    ) -> AsyncGenerator[Message, None]:
        """Stored messages, newest first. Those after `until`, an attachment's position, may be
        left out.
        """

    async def erase(self, channel: str) -> None:
        """Delete a channel's history. Only the relay can."""

    async def close(self) -> None:
        """Give the link up."""
