"""Keeps a connection under hosted Ably's limit of 50 messages a second."""

import asyncio
import time

# Deliveries count against a like limit, and they include what clients publish.
_MESSAGES_PER_SECOND = 36
_BURST = 6


class Pacer:
    """Admits publishes in turn. While one waits, its stream's next tokens merge behind it."""

    def __init__(self) -> None:
        self._paid_until = 0.0

    async def admit(self, message_count: int) -> None:
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now) + message_count / _MESSAGES_PER_SECOND
        if (wait := self._paid_until - now - _BURST / _MESSAGES_PER_SECOND) > 0:
            await asyncio.sleep(wait)
