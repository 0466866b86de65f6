"""Server-sent events, from bytes. httpx2's reader takes a sixth of a busy worker's time."""

import codecs
from typing import NamedTuple


class ServerEvent(NamedTuple):
    """An event's name, which may be empty, and its data."""

    name: bytes
    data: bytes


class EventReader:
    """Takes a stream in pieces that may end anywhere."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._follows_return = False
        self._name = b""
        self._data: list[bytes] = []

    def read(self, piece: bytes) -> list[ServerEvent]:
        """The events that this piece completes."""
        if self._follows_return:
            piece = piece.removeprefix(b"\n")
        self._follows_return = piece.endswith(b"\r")
        lines, events = piece.splitlines(), []
        rest = b"" if not lines or piece.endswith((b"\n", b"\r")) else lines.pop()
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line + lines[0])
            self._partial_line.clear()
        self._partial_line += rest
        for line in lines:
            field, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.strip()
            elif not line:
                events.append(ServerEvent(self._name, b"\n".join(self._data).strip()))
                self._name, self._data = b"", []
        return events
