"""Keeps real credentials out of what a destination sends back."""

import json
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from stepwire_temporal.sandbox.broker.rules import Loan


class Scrubber:
    """Puts placeholders in place of secrets, wherever the pieces of a stream are cut."""

    def __init__(self, loans: Iterable[Loan]) -> None:
        swaps = {
            spelling.encode(): loan.placeholder.encode()
            for loan in loans
            for spelling in _spellings(loan.secret)
        }
        self._swaps = sorted(swaps.items(), key=lambda swap: -len(swap[0]))
        self._held = b""

    def scrub(self, data: bytes) -> bytes:
        for secret, placeholder in self._swaps:
            data = data.replace(secret, placeholder)
        return data

    def feed(self, piece: bytes) -> bytes:
        """Holds back only an ending that could begin a secret, so whole events pass at once."""
        data = self.scrub(self._held + piece)
        cut = min((_start_of_partial(data, secret) for secret, _ in self._swaps), default=len(data))
        self._held = data[cut:]
        return data[:cut]

    def finish(self) -> bytes:
        return self._held


def _start_of_partial(data: bytes, secret: bytes) -> int:
    start = data.find(secret[0], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[0], start + 1)
    return len(data) if start < 0 else start


def _spellings(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    return {secret, in_json, in_json.replace("/", "\\/"), quote(secret), quote_plus(secret)}
