"""The agent's connection and folds, shared among all that one process is doing."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from stepwire.channel.connection import Connection
from stepwire.channel.tokens import Token, agent_token
from stepwire.encryption import Keyring
from stepwire.errors import LedgerUnavailable
from stepwire.ledger import Ledger
from stepwire.sessions.feeds import custody
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.sessions.feeds.saver import Saver
from stepwire.settings import Settings
from stepwire.wire.identity import check_session_name

log = logging.getLogger(__name__)

_MAX_IDLE_FEEDS = 100  # hosted Ably allows 200 channels on a connection
_HOSTED_CONNECTIONS = 10  # and 50 messages a second, which two busy runs fill


@dataclass
class _Held:
    feed: SavedFeed
    following: asyncio.Task[None]
    holders: int = 0


class FeedPool:
    """An idle feed stays attached for a while, so that a session's next step reads no history."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self.access = self.settings.require_channel()
        self.ledger = Ledger(self.settings.ledger, Keyring.from_settings(self.settings))
        self._saver = Saver()
        self._connections = deque(Connection(self._token) for _ in range(_HOSTED_CONNECTIONS))
        self._is_hosted = self.access.relay_url is None
        self._held: dict[str, _Held] = {}
        self._idle: dict[str, SavedFeed] = {}

    async def _token(self) -> Token:
        return agent_token(self.access)

    @asynccontextmanager
    async def feed(self, session_name: str) -> AsyncIterator[SavedFeed]:
        """Hold a session's feed, in sync."""
        if (held := self._held.get(session_name)) is None:
            check_session_name(session_name, allow_reserved=True)
            feed = self._idle.pop(session_name, None) or SavedFeed(
                self._next_connection(), session_name, self.ledger, self._saver
            )
            held = self._held[session_name] = _Held(feed, asyncio.create_task(feed.follow()))
        held.holders += 1
        try:
            await self._evict()
            await held.feed.patiently(held.feed.sync)
            self._is_hosted = not held.feed.guarded
            yield held.feed
        finally:
            held.holders -= 1
            if not held.holders:
                held.following.cancel()
                del self._held[session_name]
                self._idle[session_name] = held.feed

    async def export_session(self, session_name: str) -> dict[str, Any]:
        async with self.feed(session_name) as feed:
            exported = await custody.export_session(feed)
            children = [await self.export_session(name) for name in custody.child_sessions(feed)]
            return exported | {"children": children}

    async def delete_session(self, session_name: str) -> None:
        async with self.feed(session_name) as feed:
            await custody.check_deletable(feed)
            for name in custody.child_sessions(feed):
                await self.delete_session(name)
            await custody.delete_session(feed)

    async def open_ledger(self) -> None:
        """Migrate, and check our keys, before the first turn. An outage does not stop a start."""
        try:
            await self.ledger.check_keys()
        except LedgerUnavailable as error:
            log.warning("%s", error)

    def _next_connection(self) -> Connection:
        """The relay needs only one. Each opens when it is first used."""
        if self._is_hosted:
            self._connections.rotate()
        return self._connections[0]

    async def _evict(self) -> None:
        while len(self._idle) > _MAX_IDLE_FEEDS:
            await self._idle.pop(next(iter(self._idle))).detach()

    async def check(self) -> None:
        """Raise unless the channel's server can be reached."""
        await self._connections[0].link()

    async def close(self) -> None:
        for held in self._held.values():
            held.following.cancel()
        self._saver.close()
        await asyncio.gather(*(connection.close() for connection in self._connections))
        await self.ledger.close()


ambient_pool: ContextVar[FeedPool | None] = ContextVar("stepwire_pool", default=None)
"""The pool that an `AgentSession` joins, where a host such as a Temporal worker provides one."""
