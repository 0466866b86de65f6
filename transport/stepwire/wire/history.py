"""Saved history, as the ledger gives it and as it passes through the gateway."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepwire.wire.identity import AGENT_ID
from stepwire.wire.message import Message

ERASURE = "stepwire-erased"
"""The name of the message by which the agent voids all that came before it on a channel."""
SAVED = "stepwire-saved"
"""The name of the message that tells a relay up to which serial the ledger has a channel."""
MAX_PAGE_TURNS = 500


def is_erasure(message: Message) -> bool:
    return message.name == ERASURE and message.client_id == AGENT_ID


class Entry(NamedTuple):
    """A message that can no longer change, and whether it came when no run was open."""

    message: Message
    opens_turn: bool


@dataclass(slots=True)
class Page:
    """Messages that counted, oldest first, from the start of a turn."""

    messages: list[Message] = field(default_factory=list)
    has_older: bool = False
    complete_through: str = ""
    """The serial up to which the ledger stands in for the channel."""

    def to_json(self) -> dict[str, Any]:
        return {
            "messages": [message.to_ably() for message in self.messages],
            "hasOlder": self.has_older,
            "completeThrough": self.complete_through,
        }

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "Page":
        messages = [Message.from_ably(raw) for raw in body["messages"]]
        return cls(messages, body["hasOlder"], body["completeThrough"])
