"""Fan-out of stored records. Each frame is serialised once per format, for any audience."""

from typing import Protocol

from stepwire.relay import hosted
from stepwire.relay.protocol import Format, Json, Op
from stepwire.relay.records import START, spell
from stepwire.relay.state import Accepted
from stepwire.wire.message import Action


class Delivery:
    """One record on its way to subscribers."""

    __slots__ = ("_feed", "_frames", "appends_to", "record", "whole")

    def __init__(self, feed: "Feed", accepted: Accepted) -> None:
        self.record, self.whole = accepted
        first = self.record.messages[0]
        self.appends_to: str | None = first["serial"] if first["action"] == Action.APPEND else None
        self._feed = feed
        self._frames: list[bytes | None] = [None] * 4

    def messages(self, whole: bool) -> list[Json]:
        return [self.whole] if whole and self.whole else self.record.messages

    def frame(self, form: Format, whole: bool = False) -> bytes:
        variant = (form is Format.JSON) + 2 * whole
        frame = self._frames[variant]
        if frame is None:
            messages = self.messages(whole)
            frame = self._frames[variant] = self._feed.frame(self.record.position, messages, form)
        return frame


class Subscriber(Protocol):
    def receive(self, delivery: Delivery) -> None: ...

    def fall_behind(self, position: int) -> None:
        """The feed has left `position` without delivering what came next."""


class Feed:
    def __init__(self, channel: str, has_serials: bool) -> None:
        self.position = START
        self.attachments: set[Subscriber] = set()
        self.live: dict[Subscriber, None] = {}
        """The attachments that have had everything up to `position`."""
        self._channel = channel
        self._has_serials = has_serials

    def deliver(self, accepted: Accepted) -> None:
        if accepted.record.previous != self.position:
            self.jump(accepted.record.previous)
        self.position = accepted.record.position
        if self.live:
            delivery = Delivery(self, accepted)
            for subscriber in tuple(self.live):
                subscriber.receive(delivery)

    def jump(self, position: int) -> None:
        left, self.position = self.position, position
        behind, self.live = self.live, {}
        for subscriber in behind:
            subscriber.fall_behind(left)

    def present(self, message: Json, form: Format) -> Json:
        return form.present(message if self._has_serials else hosted.without_serials(message))

    def frame(self, position: int, messages: list[Json], form: Format) -> bytes:
        frame = {
            "action": Op.MESSAGE,
            "channel": self._channel,
            "channelSerial": spell(position),
            "timestamp": position // 1000,
            "messages": [self.present(message, form) for message in messages],
        }
        return form.encode(frame)
