"""What one process shares among all its sessions: settings, connections, feeds and the ledger."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import orjson

from stepwire.channel.connection import Connection, agent_connection
from stepwire.channel.link import Link
from stepwire.encryption import Keyring
from stepwire.errors import (
    ChannelUnavailable,
    ConfigurationError,
    InvalidInput,
    LedgerUnavailable,
    Refused,
)
from stepwire.ledger import Ledger
from stepwire.sessions.feeds.export import Pieces, export_fields
from stepwire.sessions.feeds.idle_feeds import IdleFeeds
from stepwire.sessions.feeds.ledger_check import (
    LedgerCheck,
    announce_deletion,
    repeat_deletions,
)
from stepwire.sessions.feeds.saved_feed import SavedFeed, Saver
from stepwire.sessions.feeds.store_check import StoreCheck
from stepwire.settings import Settings
from stepwire.wire.events import Output
from stepwire.wire.identity import CHILD_PREFIX, LEDGER_PREFIX, check_session_name, root_session
from stepwire.wire.message import ERASURE, Message

log = logging.getLogger(__name__)

_HOSTED_CONNECTIONS = 10  # hosted Ably allows each 50 messages a second, which two busy runs fill
_START_SECONDS = 5


@dataclass
class _InUse:
    """A feed, the task that keeps it in sync, and how many are using it."""

    feed: SavedFeed
    following: asyncio.Task[None]
    users: int = 0


class Runtime:
    """A process's settings, ledger and channel connections, and the feeds that share them."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self.access = self.settings.require_channel()
        self.ledger = Ledger(self.settings.ledger, Keyring.from_settings(self.settings))
        self.ledger_check = LedgerCheck(self.ledger, self.settings.ledger_name, self._link)
        self.store_check = StoreCheck(self.ledger, self._link)
        self.on_close = AsyncExitStack()
        """For whatever else lasts as long as the process's connections do."""
        self._saver = Saver()
        self._connections = deque(agent_connection(self.access) for _ in range(_HOSTED_CONNECTIONS))
        self._is_hosted = self.access.relay_url is None
        self._in_use: dict[str, _InUse] = {}
        self._idle = IdleFeeds()

    async def _link(self) -> Link:
        return await self._connections[0].link()

    @asynccontextmanager
    async def feed(
        self, session_name: str, *, about: Collection[str] | None = None, tokens: bool = True
    ) -> AsyncIterator[SavedFeed]:
        """Hold a session's feed, in sync. By default it has the whole conversation.

        Args:
            about: The ids of the events and runs that the holder will look up. The feed may then
                have only their turns, the open runs and the last few turns.
            tokens: False if the holder does not mind that a stream's text comes late.
        """
        await self.ledger_check.require()
        if (used := self._in_use.get(session_name)) is None:
            check_session_name(session_name, allow_reserved=True)
            if f"{session_name}:".startswith(LEDGER_PREFIX):
                raise InvalidInput(f"The name {session_name!r} is reserved.")
            feed = self._idle.take(session_name) or SavedFeed(
                self._next_connection(), session_name, self.ledger, self._saver
            )
            used = self._in_use[session_name] = _InUse(feed, asyncio.create_task(feed.follow()))
        used.users += 1
        try:
            await self._idle.drop_past_count()
            await used.feed.load(about)
            await self.ledger_check.require()  # in case the channel was out a moment ago
            self._is_hosted = not used.feed.enforces_rules
            with used.feed.reading_tokens() if tokens else nullcontext():
                yield used.feed
        finally:
            used.users -= 1
            if not used.users:
                used.following.cancel()
                del self._in_use[session_name]
                self._idle.put(used.feed)

    @property
    def feeds(self) -> list[SavedFeed]:
        """Those that it has in memory, in use or not."""
        return [*self._idle.feeds, *(used.feed for used in self._in_use.values())]

    async def export_session(self, session_name: str) -> dict[str, Any]:
        """A session and its sub-agents', as one JSON value."""
        return dict(orjson.loads(b"".join([each async for each in self.export_json(session_name)])))

    async def export_json(self, session_name: str) -> Pieces:
        """That value's JSON, in pieces."""
        await self.verify_ledger()
        async with aclosing(self._export(session_name)) as pieces:
            async for piece in pieces:
                yield piece

    async def _export(self, session_name: str) -> Pieces:
        async with self.feed(session_name) as feed:
            async for piece in export_fields(feed):
                yield piece
            children = _child_sessions(feed)
        yield b',"children":['
        for number, name in enumerate(children):
            yield b"," if number else b""
            async with aclosing(self._export(name)) as pieces:
                async for piece in pieces:
                    yield piece
        yield b"]}"

    async def delete_session(
        self,
        session_name: str,
        *,
        stop: Callable[[SavedFeed], Awaitable[None]] | None = None,
        purge: bool = True,
    ) -> None:
        """Delete a session and its sub-agents' or, if any of them has an active run, none.

        Args:
            stop: Ends the runs of each of them first.
            purge: False leaves it to the caller to purge the ledger, once for many deletions.
        """
        await self.verify_ledger()
        family = [session_name]
        for name in family:
            async with self.feed(name) as feed:
                if stop:
                    await stop(feed)
                await _check_deletable(feed)
                found = _child_sessions(feed)
                if name == session_name:
                    found += await _saved_descendants(feed)
            family += (each for each in dict.fromkeys(found) if each not in family)
        for name in reversed(family):  # a parent is the way to its children, so it goes last
            async with self.feed(name) as feed:
                await _check_deletable(feed)
                await _delete_one(feed)
        if purge:
            await self.ledger.purge()

    async def verify_ledger(self) -> None:
        """Before work that would seem to succeed on any ledger: raise unless ours is in use."""
        await self.ledger_check.verify()
        may_be_stray = self.ledger.database.is_default and not self.ledger_check.is_confirmed
        metadata = self.ledger.metadata
        if may_be_stray and not (await metadata.id() or await metadata.has_turns()):
            raise ConfigurationError(
                "STEPWIRE_LEDGER is not set, and no ledger here has been used. "
                "Set it to the workers' ledger."
            )
        if not self.ledger_check.serves:
            await repeat_deletions(await self._link(), self.ledger)

    async def open_ledger(self, *, is_worker: bool = False) -> None:
        """As a server starts: check which ledger this is, migrate it, and check our keys.

        An outage does not stop a start.
        """
        self.ledger_check.serves = True
        self.ledger_check.is_worker |= is_worker
        try:
            try:
                await asyncio.wait_for(self._link(), _START_SECONDS)
                await self.ledger_check.verify()
            except (ChannelUnavailable, TimeoutError):
                log.info("The ledger will be checked when the channel can be reached.")
            await self.ledger.check_keys()
        except LedgerUnavailable as error:
            log.warning("%s", error)
        self.ledger_check.watch()
        if self.access.relay_url:
            await self.store_check.start(wait=self.ledger_check.is_confirmed)

    def _next_connection(self) -> Connection:
        """The relay needs only one. Each opens when it is first used."""
        if self._is_hosted:
            self._connections.rotate()
        return self._connections[0]

    async def check(self) -> None:
        """Raise unless the channel's server can be reached, and its ledger and store are ours."""
        await self._link()
        await self.ledger_check.require(afresh=True)
        await self.store_check.require()

    async def close(self) -> None:
        await self.on_close.aclose()
        await self.store_check.close()
        await self.ledger_check.close()
        for used in self._in_use.values():
            used.following.cancel()
        self._idle.close()
        self._saver.close()
        await asyncio.gather(*(connection.close() for connection in self._connections))
        await self.ledger.close()


ambient_runtime: ContextVar[Runtime | None] = ContextVar("stepwire_runtime", default=None)
"""The runtime that an `AgentSession` joins, where a host such as a Temporal worker provides one."""


async def _check_deletable(feed: SavedFeed) -> None:
    await feed.refresh()
    if any(not run.suspension for run in feed.conversation.state.runs.values()):
        raise Refused("A run is in progress. Stop it before deleting the session.")


async def _delete_one(feed: SavedFeed) -> None:
    """Erase a session from the ledger, the relay and every fold. Safe to repeat."""
    # The turns go first: if this breaks off, none that viewers saw go may be left to come back.
    await feed.ledger.erase_turns(feed.name, through=feed.conversation.state.last_serial)
    # Folds drop all that came before this, and the ledger takes none of it in again.
    (serial,) = await feed.send([Message(name=ERASURE, data="")])

    async def announce() -> None:
        await announce_deletion(await feed.sync(), feed.name, serial)

    async def erase_channel() -> None:
        await (await feed.sync()).erase(feed.name)

    await feed.with_retries(announce)
    await feed.reach(serial)
    await feed.ledger.erase(feed.name, through=serial)
    if feed.enforces_rules:  # hosted Ably has no way to erase a channel
        await feed.with_retries(erase_channel)


async def _saved_descendants(feed: SavedFeed) -> list[str]:
    """The sub-agents' sessions in the ledger, among them any whose parent's turn was lost."""
    names = await feed.ledger.turns.sessions_named(CHILD_PREFIX, f":{feed.name}")
    return [name for name in names if root_session(name) == feed.name]


def _child_sessions(feed: SavedFeed) -> list[str]:
    """The sessions of the sub-agents that this session's runs started, on any branch."""
    outputs = (
        entry.data
        for run in feed.conversation.runs_by_id.values()
        for entry in run.transcript.entries
        if isinstance(entry, Output) and entry.kind == "data-child"
    )
    names = (str(data.get("session")) for data in outputs if isinstance(data, dict))
    root = root_session(feed.name)
    family = (name for name in dict.fromkeys(names) if root_session(name) == root)
    return [name for name in family if name not in (root, feed.name)]


@asynccontextmanager
async def runtime_for(settings: Settings | None = None) -> AsyncIterator[Runtime]:
    """A runtime that lasts for the block. With no `settings`, the worker's own, if there is one."""
    if settings is None and (shared := ambient_runtime.get()):
        yield shared
        return
    runtime = Runtime(settings)
    try:
        yield runtime
    finally:
        await runtime.close()
