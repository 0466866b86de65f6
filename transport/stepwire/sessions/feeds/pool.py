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
from stepwire.channel.link import Link
from stepwire.channel.tokens import Token, agent_token
from stepwire.encryption import Keyring
from stepwire.errors import ChannelUnavailable, ConfigurationError, InvalidInput, LedgerUnavailable
from stepwire.ledger import Ledger
from stepwire.sessions.feeds import custody
from stepwire.sessions.feeds.deletions import repeat_deletions
from stepwire.sessions.feeds.ownership import CHANNEL_PREFIX, Ownership
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.sessions.feeds.saver import Saver
from stepwire.settings import Settings
from stepwire.wire.identity import check_session_name

log = logging.getLogger(__name__)

_MAX_IDLE_FEEDS = 100  # hosted Ably allows 200 channels on a connection
_HOSTED_CONNECTIONS = 10  # and 50 messages a second, which two busy runs fill
_START_SECONDS = 5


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
        self.ownership = Ownership(self.ledger, self.settings.ledger_name, self._link)
        self._saver = Saver()
        self._connections = deque(Connection(self._token) for _ in range(_HOSTED_CONNECTIONS))
        self._is_hosted = self.access.relay_url is None
        self._held: dict[str, _Held] = {}
        self._idle: dict[str, SavedFeed] = {}

    async def _token(self) -> Token:
        return agent_token(self.access)

    async def _link(self) -> Link:
        return await self._connections[0].link()

    @asynccontextmanager
    async def feed(self, session_name: str) -> AsyncIterator[SavedFeed]:
        """Hold a session's feed, in sync."""
        await self.ownership.require()
        if (held := self._held.get(session_name)) is None:
            check_session_name(session_name, allow_reserved=True)
            if f"{session_name}:".startswith(CHANNEL_PREFIX):
                raise InvalidInput(f"The name {session_name!r} is reserved.")
            feed = self._idle.pop(session_name, None) or SavedFeed(
                self._next_connection(), session_name, self.ledger, self._saver
            )
            held = self._held[session_name] = _Held(feed, asyncio.create_task(feed.follow()))
        held.holders += 1
        try:
            await self._evict()
            await held.feed.with_retries(held.feed.sync)
            await self.ownership.require()  # in case the channel was out a moment ago
            self._is_hosted = not held.feed.enforces_rules
            yield held.feed
        finally:
            held.holders -= 1
            if not held.holders:
                held.following.cancel()
                del self._held[session_name]
                self._idle[session_name] = held.feed

    async def export_session(self, session_name: str) -> dict[str, Any]:
        await self.verify_ledger()
        return await self._export(session_name)

    async def _export(self, session_name: str) -> dict[str, Any]:
        async with self.feed(session_name) as feed:
            exported = await custody.export_session(feed)
            children = [await self._export(name) for name in custody.child_sessions(feed)]
            return exported | {"children": children}

    async def delete_session(self, session_name: str) -> None:
        """Delete a session and its sub-agents' or, if any of them has an active run, none."""
        await self.verify_ledger()
        family = [session_name]
        for name in family:
            async with self.feed(name) as feed:
                await custody.check_deletable(feed)
                found = custody.child_sessions(feed)
                if name == session_name:
                    found += await custody.saved_descendants(feed)
            family += (each for each in dict.fromkeys(found) if each not in family)
        for name in reversed(family):  # a parent is the way to its children, so it goes last
            async with self.feed(name) as feed:
                await custody.check_deletable(feed)
                await custody.delete_session(feed)
        await self.ledger.purge()

    async def verify_ledger(self) -> None:
        """Before work that would seem to succeed on any ledger: raise unless ours is in use."""
        await self.ownership.verify()
        is_in_doubt = self.ledger.database.is_default and not self.ownership.is_confirmed
        metadata = self.ledger.metadata
        if is_in_doubt and not (await metadata.id() or await metadata.has_turns()):
            raise ConfigurationError(
                "STEPWIRE_LEDGER is not set, and no ledger here has been used. "
                "Set it to the workers' ledger."
            )
        if not self.ownership.serves:
            await repeat_deletions(await self._link(), self.ledger)

    async def open_ledger(self, *, is_worker: bool = False) -> None:
        """As a server starts: check which ledger this is, migrate it, and check our keys.

        An outage does not stop a start.
        """
        self.ownership.serves = True
        self.ownership.is_worker |= is_worker
        try:
            try:
                await asyncio.wait_for(self._link(), _START_SECONDS)
                await self.ownership.verify()
            except (ChannelUnavailable, TimeoutError):
                log.info("The ledger will be checked when the channel can be reached.")
            await self.ledger.check_keys()
        except LedgerUnavailable as error:
            log.warning("%s", error)
        self.ownership.watch()

    def _next_connection(self) -> Connection:
        """The relay needs only one. Each opens when it is first used."""
        if self._is_hosted:
            self._connections.rotate()
        return self._connections[0]

    async def _evict(self) -> None:
        while len(self._idle) > _MAX_IDLE_FEEDS:
            await self._idle.pop(next(iter(self._idle))).detach()

    async def check(self) -> None:
        """Raise unless the channel's server can be reached, or if it names another ledger."""
        await self._link()
        await self.ownership.require(afresh=True)

    async def close(self) -> None:
        await self.ownership.close()
        for held in self._held.values():
            held.following.cancel()
        self._saver.close()
        await asyncio.gather(*(connection.close() for connection in self._connections))
        await self.ledger.close()


ambient_pool: ContextVar[FeedPool | None] = ContextVar("stepwire_pool", default=None)
"""The pool that an `AgentSession` joins, where a host such as a Temporal worker provides one."""
