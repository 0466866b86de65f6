"""Watching a conversation: the half of a client that needs no right but to read."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any, Self, TypeVar

import orjson

from stepwire import ledger
from stepwire.channel.connection import Connection, agent_connection
from stepwire.channel.tokens import Token, caller_token
from stepwire.encryption import Keyring
from stepwire.errors import InvalidInput
from stepwire.fold.conversation import Conversation, Update
from stepwire.fold.run import Run
from stepwire.fold.tree import NotTaken
from stepwire.options import checked
from stepwire.sessions.client.gateway import GatewayClient
from stepwire.sessions.feeds.feed import Feed
from stepwire.settings import Settings
from stepwire.wire.identity import Caller, check_session_name
from stepwire.wire.message import Page
from stepwire.wire.ui import UIMessage
from stepwire.wire.values import file_id, referenced_id

T = TypeVar("T")

_SUBSCRIBER = Caller("subscriber", rights=["read"])


class Reader:
    """A session's conversation, kept up to date, from a gateway or else with the key."""

    @partial(checked, label="ClientSession")
    def __init__(
        self,
        session_name: str,
        *,
        gateway: str | None = None,
        headers: Mapping[str, str] | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.name = check_session_name(session_name, allow_reserved=True)
        settings = None if gateway else settings or Settings()
        self._access = settings.require_channel() if settings else None
        self._gateway = GatewayClient(gateway, session_name, headers) if gateway else None
        self._connection = Connection(self._token)
        self._store = self._gateway or DirectLedger(settings, session_name)
        self._feed = Feed(self._connection, session_name, self._store.history)
        self._resources = AsyncExitStack()
        self._subscriptions: set[ExitStack] = set()
        self._is_open = False
        self._was_closed = False

    async def connect(self) -> None:
        """Read the conversation so far. From then on the session reconnects by itself."""
        if self._is_open:
            return
        self._was_closed = False
        async with AsyncExitStack() as resources:
            resources.push_async_callback(self._store.close)
            resources.push_async_callback(self._connection.close)
            await self._feed.sync()
            if self._was_closed:
                return
            resources.callback(asyncio.create_task(self._feed.follow()).cancel)
            self._resources.push_async_exit(resources.pop_all())
        self._is_open = True

    async def close(self) -> None:
        """Stop watching. Runs carry on."""
        self._is_open, self._was_closed = False, True
        self._feed.wake()
        for subscription in tuple(self._subscriptions):
            subscription.close()
        await self._resources.aclose()

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def connected(self) -> bool:
        """False while the session is reconnecting, when what it shows may be behind."""
        return self._feed.live

    @property
    def capabilities(self) -> dict[str, bool]:
        """Whether the app takes `steer` and `stop`, as its gateway has said."""
        return self._gateway.capabilities if self._gateway else {"steer": False, "stop": False}

    @property
    def incomplete(self) -> bool:
        """Whether a part of the conversation is lost, or may be in a ledger that is out."""
        return self._feed.incomplete

    @property
    def messages(self) -> list[UIMessage]:
        """The messages on the visible branch."""
        return self._conversation.messages

    @property
    def runs(self) -> list[Run]:
        """The runs on the visible branch, in the order in which they started."""
        return self._conversation.runs

    @property
    def not_taken(self) -> dict[str, NotTaken]:
        """The ids of the user's messages on the visible branch that no model reads, and why."""
        reasons = self._conversation.tree.not_taken()
        refused: dict[str, NotTaken] = dict.fromkeys(self.refusals, "refused")
        return {question.draft.id: reason for question, reason in reasons.items()} | refused

    @property
    def refusals(self) -> dict[str, str]:
        """What the app's `on_input` said of each message and steer that it turned down, by id."""
        drafts = (draft for shown in self._conversation.tree.path() for draft in shown.drafts)
        return {draft.id: draft.refusal for draft in drafts if draft.refusal}

    def updates(self) -> AsyncIterator[Update]:
        """Each change to the conversation, from this call until the session is closed."""
        subscription = ExitStack()
        queue: asyncio.Queue[Update | None] = asyncio.Queue()
        listening = self._feed.listening(lambda new: queue.put_nowait(new) if new else None)
        subscription.enter_context(listening)
        subscription.callback(queue.put_nowait, None)
        self._subscriptions.add(subscription)
        subscription.callback(self._subscriptions.discard, subscription)
        if self._was_closed:
            subscription.close()

        async def drain() -> AsyncIterator[Update]:
            with subscription:
                while update := await queue.get():
                    yield update

        return drain()

    async def until(self, condition: Callable[[], T]) -> T:
        """Wait until `condition` returns something true, and return that."""
        await self._feed.until(lambda: condition() or not self._is_open)
        if not (result := condition()):
            self._require_open()
        return result

    async def wait(self, run_id: str) -> Run:
        """Wait until a run has ended, or is suspended and in need of an answer."""
        await self.until(lambda: self._conversation.is_at_rest(run_id))
        return self._conversation.runs_by_id[run_id]

    async def download(self, url: str) -> bytes:
        """The content of a file part whose URL begins with `stepwire-file:`."""
        if (kept_id := file_id(url)) is None:
            raise InvalidInput(f"{url[:80]!r} is not the URL of a session's file.")
        return await self._store.download(kept_id)

    async def load(self, value: Any) -> Any:
        """The whole of a tool's input or output, which a part may hold only a preview of."""
        kept_id = referenced_id(value)
        return orjson.loads(await self._store.download(kept_id)) if kept_id else value

    def branches(self, message_id: str) -> list[UIMessage]:
        """The first message of each version of an edited message or a regenerated reply."""
        siblings = self._conversation.tree.siblings[self._conversation.tree.find(message_id)[0]]
        return [node.drafts[0].message for node in siblings if node.drafts]

    def select(self, message_id: str) -> None:
        """Show the branch that holds a message, until the next message arrives."""
        self._conversation.tree.select(self._conversation.tree.find(message_id)[0])

    @property
    def _conversation(self) -> Conversation:
        return self._feed.conversation

    async def _token(self) -> Token:
        if self._access:
            return caller_token(self._access, _SUBSCRIBER, self.name)
        return await self._require_gateway().token()

    def _require_open(self) -> None:
        if not self._is_open:
            raise InvalidInput("The session is not open. Await its connect() first.")

    def _require_gateway(self) -> GatewayClient:
        if self._gateway is None:
            raise InvalidInput("This session only watches. Give it a gateway to do more.")
        return self._gateway


class DirectLedger:
    """A subscriber's way to the ledger. With none set, no database library is imported."""

    def __init__(self, settings: Settings | None, session_name: str) -> None:
        self._settings = settings
        self._ledger: ledger.Ledger | None = None
        self._session_name = session_name
        self._is_verified = False

    async def history(self) -> Page:
        opened = await self._open()
        return await opened.turns.page(self._session_name) if opened else Page()

    async def download(self, file_id: str) -> bytes:
        if (opened := await self._open()) is None:
            raise InvalidInput("Reading a file needs a gateway, or STEPWIRE_LEDGER.")
        if (file := await opened.files.get(self._session_name, file_id)) is None:
            raise InvalidInput("This session has no such file.")
        return file.content

    async def close(self) -> None:
        """A later read opens the ledger again."""
        opened, self._ledger, self._is_verified = self._ledger, None, False
        if opened:
            await opened.close()

    async def _open(self) -> "ledger.Ledger | None":
        if not ((settings := self._settings) and settings.ledger):
            return None
        if (opened := self._ledger) is None:
            opened = self._ledger = ledger.Ledger(settings.ledger, Keyring.from_settings(settings))
        if not self._is_verified:
            await _verify(opened, settings)
            self._is_verified = True
        return opened


async def _verify(opened: "ledger.Ledger", settings: Settings) -> None:
    """On a connection of its own, since a subscriber's token opens only its session."""
    from stepwire.sessions.feeds.ledger_check import LedgerCheck  # imports the database library

    connection = agent_connection(settings.require_channel())
    try:
        await LedgerCheck(opened, settings.ledger_name, connection.link).verify()
    finally:
        await connection.close()
