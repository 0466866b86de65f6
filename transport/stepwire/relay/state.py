"""What a relay remembers of a channel between writes. All of it can be rebuilt from the store."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stepwire.relay.protocol import Json
from stepwire.relay.records import Record, Stored
from stepwire.wire.message import Message

_OPEN_MESSAGES = 8
_REMEMBERED_CONNECTIONS = 256


class Accepted(NamedTuple):
    """A record, and for an append the whole message as of that append, where it is known."""

    record: Record
    whole: Json | None = None


@dataclass(slots=True)
class Tail:
    """The end of a channel's log. Small, so that a draft can work on a copy."""

    head: int
    open: dict[str, Stored] = field(default_factory=dict)
    """Messages that were changed lately or look about to be, by serial."""
    unsettled: tuple[str, ...] = ()
    """The target of each append that the stored messages do not reflect yet."""

    def copy(self) -> "Tail":
        return Tail(self.head, self.open.copy(), self.unsettled)

    def advance(self, record: Record, changed: Stored | None) -> Accepted:
        """Move past a record. `changed` is its target with the change applied, if it has one."""
        self.head = record.position
        whole = None
        if changed:
            serial = changed.message["serial"]
            self.open.pop(serial, None)
            self.open[serial] = changed
            self.unsettled += (serial,)
            if changed.version == record.messages[0]["version"]["serial"]:
                whole = changed.message
        if record.settles:
            self.unsettled = ()
            for serial in list(self.open)[:-_OPEN_MESSAGES]:
                del self.open[serial]
        return Accepted(record, whole)

    def forget_before(self, oldest: str) -> None:
        self.open = {serial: each for serial, each in self.open.items() if serial >= oldest}
        self.unsettled = tuple(serial for serial in self.unsettled if serial >= oldest)


class LastFrames(dict[str, int]):
    """The number of each connection's last stored frame. A cache of what the log says."""

    def note(self, record: Record) -> None:
        if record.connection and record.frames:
            if len(self) > _REMEMBERED_CONNECTIONS:
                self.clear()
            self[record.connection] = record.frames[-1]


def as_event(message: Json) -> Message:
    """A message as the rules read it: a change speaks for its sender, not for the creator."""
    event = Message.from_ably(message)
    if message["action"]:
        event.client_id = message["version"].get("clientId")
    return event
