"""Every limit of the relay, and the bucket that meters rates."""

import time

KIB = 1024

MAX_FRAME_BYTES = 512 * KIB
"""One incoming WebSocket message, or one HTTP body."""
MAX_HEADER_BYTES = 64 * KIB
MAX_STREAM_BYTES = 512 * KIB
"""What appends may add up to, as JSON. ably-python drops a socket on a frame over 1 MiB."""
MAX_BATCH_MESSAGES = 256
MAX_DEPTH = 64
MAX_NAME_LENGTH = 256
"""A channel name, a client id or a message id."""
MAX_CHANNELS = 2500
MAX_BUFFERED_BYTES = 4096 * KIB
MAX_UNANSWERED = 1000
"""Publishes of one socket that await their answer, before the relay stops reading it."""
MAX_PAGE = 1000
MAX_REWIND = 100

CALLER_RATE = 50
CALLER_BURST = 200

RESUME_WINDOW_S = 600
HEARTBEAT_S = 10.0
SILENCE_S = 60.0
DRAIN_S = 5
CLEANUP_S = 5.0
IDLE_CHANNEL_S = 60.0
MAX_IDLE_CHANNELS = 1000
UNSAVED_GRACE_S = 30 * 86400
"""How long past the retention a turn waits for the ledger."""


class Bucket:
    """Lets through `rate` units a second, and `burst` at once."""

    __slots__ = ("_burst", "_checked", "_level", "_rate")

    def __init__(self, rate: float, burst: float) -> None:
        self._rate = rate
        self._burst = self._level = burst
        self._checked = time.monotonic()

    def take(self, units: int = 1) -> bool:
        self._refill()
        if self._level < min(units, self._burst):
            return False
        self._level -= units
        return True

    @property
    def full(self) -> bool:
        self._refill()
        return self._level >= self._burst

    def _refill(self) -> None:
        now = time.monotonic()
        self._level = min(self._burst, self._level + (now - self._checked) * self._rate)
        self._checked = now


class Buckets:
    """A bucket for each name."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._buckets: dict[str, Bucket] = {}

    def take(self, name: str, units: int = 1) -> bool:
        if name not in self._buckets:
            self._buckets[name] = Bucket(self._rate, self._burst)
        return self._buckets[name].take(units)

    def forget_full(self) -> None:
        self._buckets = {name: each for name, each in self._buckets.items() if not each.full}
