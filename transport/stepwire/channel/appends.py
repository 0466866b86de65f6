"""Appends in the relay's short form: text alone, and one frame for all streams."""

import asyncio
import itertools
from collections.abc import Callable

from stepwire.channel import link
from stepwire.channel.link import Json, Op, server_error
from stepwire.errors import StepwireError

_FRAME_LENGTH = 32_000
"""In characters. With one more append, and six bytes for each, a frame is within its limit."""
_OVERHEAD_LENGTH = 50


class Appends:
    """One link's appends, from their sending to their receipts."""

    def __init__(self, write: Callable[[Json], None], on_silence: Callable[[], None]) -> None:
        self._write, self._on_silence = write, on_silence
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._unsent: list[tuple[int, str, str, str]] = []
        self._unsent_length = 0
        self._unanswered: dict[int, tuple[float, asyncio.Future[None]]] = {}
        """When each was added, and its outcome."""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, channel: str, serial: str, text: str) -> asyncio.Future[None]:
        """The appends of one turn of the event loop share a frame."""
        number, stored, now = next(self._numbers), self._loop.create_future(), self._loop.time()
        self._unanswered[number] = now, stored
        if not self._unsent:
            self._loop.call_soon(self._send)
        self._unsent.append((number, channel, serial, text))
        self._unsent_length += len(channel) + len(text) + _OVERHEAD_LENGTH
        if self._unsent_length > _FRAME_LENGTH:
            self._send()
        if not self._timer:
            self._check_silence()
        return stored

    def take(self, receipts: list[Json]) -> None:
        for receipt in receipts:
            _, stored = self._unanswered.pop(receipt["n"], (0, None))
            if stored is None or stored.cancelled():
                continue
            if error := receipt.get("error"):
                stored.set_exception(
                    server_error(error["code"], error["statusCode"], error["message"])
                )
            else:
                stored.set_result(None)

    def fail(self, failure: StepwireError) -> None:
        """The link is lost."""
        unanswered, self._unanswered, self._unsent = self._unanswered, {}, []
        if self._timer:
            self._timer.cancel()
        for _, stored in unanswered.values():
            if not stored.cancelled():
                stored.set_exception(type(failure)(*failure.args))

    def _send(self) -> None:
        unsent, self._unsent, self._unsent_length = self._unsent, [], 0
        if unsent:
            self._write({"action": Op.APPEND, "appends": unsent})

    def _check_silence(self) -> None:
        """One timer, for the oldest append, costs far less than one for each."""
        self._timer = None
        if oldest := next(iter(self._unanswered.values()), None):
            if (left := oldest[0] + link.REQUEST_TIMEOUT - self._loop.time()) > 0:
                self._timer = self._loop.call_later(left, self._check_silence)
            else:
                self._on_silence()
