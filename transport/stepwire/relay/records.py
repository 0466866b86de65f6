"""What the relay keeps: a log of publishes, and the latest version of each message.

A position is a time in milliseconds, times 1,000, plus a counter. A serial is a position and the
message's index in its publish. Both have a fixed width, since clients compare them as text.
"""

import base64
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import orjson

from stepwire.relay.auth import ClientCredential
from stepwire.relay.protocol import Json, Rejection
from stepwire.wire.message import Action, Message

START = 0
"""The position of a channel that holds nothing."""
END = 10**17 - 1

_POSITION = re.compile(r"([0-9]{17})(:[0-9]{3})?")

_OPEN_MESSAGES = 8
_APPENDS_PER_SETTLEMENT = 256
_REMEMBERED_CONNECTIONS = 256


def position_at(seconds: float) -> int:
    return max(START, int(seconds * 1000) * 1000)


def position_text(position: int) -> str:
    """A position as text. It sorts before each serial at that position."""
    return f"{position:017d}"


def parse_position(text: object) -> int | None:
    match = _POSITION.fullmatch(text) if isinstance(text, str) else None
    return int(match[1]) if match else None


class Clock:
    """Hands out positions that only go up, whatever the system's time does."""

    def __init__(self) -> None:
        self._last = START

    def observe(self, position: int) -> None:
        self._last = max(self._last, position)

    def after(self, position: int) -> int:
        self._last = max(self._last + 1, position + 1, position_at(time.time()))
        return self._last


PublishResult = Sequence[str | None] | Rejection


@dataclass(slots=True)
class Publish:
    """A checked batch on its way to a channel."""

    channel: str
    messages: list[Json]
    size: int
    credential: ClientCredential
    answer: Callable[[PublishResult], None]
    connection: str | None = None
    frames: Sequence[int] = ()
    """The `msgSerial` that it came under; several after a rollup."""
    resumed: bool = False
    """Whether its connection had an earlier socket, which may have carried it already."""


@dataclass  # orjson is slower with slots
class PublishRecord:
    """One accepted publish in the log."""

    position: int
    previous: int
    """The position before it, which lets any reader prove that it missed nothing."""
    messages: list[Json]
    connection: str | None
    frames: Sequence[int]
    settles: bool
    """Whether the stored messages were brought up to date with it."""

    def dump(self) -> bytes:
        return orjson.dumps(self)

    @classmethod
    def load(cls, body: bytes) -> "PublishRecord":
        return cls(**orjson.loads(body))


class PageBreak(IntEnum):
    """How good a place the point right before a message is to divide history."""

    NEVER = 0
    AT_REST = 1
    NEW_TURN = 2


@dataclass(slots=True)
class StoredMessage:
    """The latest version of a message."""

    message: Json
    cut: int
    size: int
    """The bytes of its data as JSON, kept so that an append need not measure them again."""

    @property
    def version(self) -> str:
        return version_of(self.message)

    def after(self, change: Json) -> "StoredMessage":
        """This message with an append, update or delete applied, unless it holds that already."""
        if version_of(change) <= self.version:
            return self
        if change["action"] != Action.APPEND:
            return StoredMessage(change, self.cut, data_size(change))
        known, added = self.message.get("data", ""), change["data"]
        if "encoding" in change:
            data = base64.b64encode(base64.b64decode(known) + base64.b64decode(added)).decode()
        else:
            data = known + added
        whole = {**change, "action": Action.UPDATE.value, "data": data}
        return StoredMessage(whole, self.cut, self.size + data_size(change))

    def dump(self) -> bytes:
        return orjson.dumps(self)

    @classmethod
    def load(cls, body: bytes) -> "StoredMessage":
        return cls(**orjson.loads(body))


def version_of(message: Json) -> str:
    version: str = message["version"]["serial"]
    return version


def data_size(message: Json) -> int:
    return len(orjson.dumps(message.get("data", ""))) - len('""')


def is_ephemeral(message: Json) -> bool:
    return not message["action"] and bool(message.get("extras", {}).get("ephemeral"))


class Delivery:
    """A record on its way to subscribers, with its frames, which are encoded once for all."""

    __slots__ = ("appends_to", "frames", "record", "whole")

    def __init__(self, record: PublishRecord, whole: Json | None) -> None:
        first = record.messages[0]
        self.record = record
        self.appends_to: str | None = first["serial"] if first["action"] == Action.APPEND else None
        self.whole = whole
        """For an append, the whole message as of that append, where it is known."""
        self.frames: list[bytes | None] = [None] * 4

    def messages(self, whole: bool) -> list[Json]:
        return [self.whole] if whole and self.whole else self.record.messages


@dataclass(slots=True)
class LogTail:
    """The end of a channel's log. Small, so that a pending commit can work on a copy."""

    head: int
    open: dict[str, StoredMessage] = field(default_factory=dict)
    """Messages that were changed lately or look about to be, by serial."""
    unsettled: tuple[str, ...] = ()
    """The target of each append that the stored messages do not reflect yet."""

    @property
    def is_due_to_settle(self) -> bool:
        """Rewriting a growing message for each token would cost the square of its length."""
        return len(self.unsettled) >= _APPENDS_PER_SETTLEMENT

    def copy(self) -> "LogTail":
        return LogTail(self.head, self.open.copy(), self.unsettled)

    def advance(self, record: PublishRecord, changed: StoredMessage | None) -> Delivery:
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
        return Delivery(record, whole)

    def forget_before(self, oldest: str) -> None:
        self.open = {serial: each for serial, each in self.open.items() if serial >= oldest}
        self.unsettled = tuple(serial for serial in self.unsettled if serial >= oldest)


class LastFrames(dict[str, int]):
    """The number of each connection's last stored frame. A cache of what the log says."""

    def note(self, record: PublishRecord) -> None:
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
