"""What a channel has delivered in any order, kept so that it can be folded in serial order."""

from dataclasses import dataclass, field, replace
from typing import Literal

from stepwire.wire.message import Action, Message

Arrival = Literal["known", "in order", "out of order"]
"""How a delivery stands to the other versions of its own message."""


@dataclass(slots=True)
class _Versions:
    newest: Message
    whole: Message | None = None
    """The newest creation or update. An append from another region may come ahead of it."""
    appends: dict[str, str] = field(default_factory=dict)
    """The text of each later append, by version."""

    def merged(self, whole: Message) -> Message:
        if not self.appends:
            return whole
        texts = [whole.data, *(self.appends[version] for version in sorted(self.appends))]
        return replace(
            whole,
            action=Action.UPDATE,
            version=self.newest.version,
            data="".join(text for text in texts if isinstance(text, str)),
            transport=self.newest.transport,
            codec=self.newest.codec,
        )


class Deliveries:
    """The stored messages of a channel that has no single order of delivery."""

    def __init__(self) -> None:
        self.closed_through = ""
        """Up to this serial, the ledger or a deletion has had the last word."""
        self._by_serial: dict[str, _Versions] = {}

    def __contains__(self, serial: str) -> bool:
        versions = self._by_serial.get(serial)
        return serial <= self.closed_through or bool(versions and versions.whole)

    def add(self, message: Message) -> Arrival:
        if message.serial <= self.closed_through:
            return "known"
        versions = self._by_serial.setdefault(message.serial, _Versions(message))
        version, whole = message.version, versions.whole
        if version in versions.appends or (whole and version <= whole.version):
            return "known"
        if message.action is Action.APPEND:
            versions.appends[version] = message.data
        else:
            versions.whole = message
            versions.appends = {v: text for v, text in versions.appends.items() if v > version}
        if version < versions.newest.version:
            return "out of order"
        versions.newest = message
        return "in order" if versions.whole else "out of order"

    def in_order(self) -> list[Message]:
        """Each message at its newest version, as history would give it."""
        ordered = (self._by_serial[serial] for serial in sorted(self._by_serial))
        return [versions.merged(versions.whole) for versions in ordered if versions.whole]

    def forget_through(self, serial: str) -> None:
        self.closed_through = max(self.closed_through, serial)
        self._by_serial = {key: kept for key, kept in self._by_serial.items() if key > serial}
