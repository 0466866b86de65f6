"""Acting on conversations as a caller. Every HTTP protocol is built on this, and needs no more."""

from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field
from temporalio.client import Client

from stepwire.channel.tokens import Token, caller_token
from stepwire.errors import LimitExceeded
from stepwire.fold import inputs
from stepwire.fold.run import Run
from stepwire.fold.state import is_steer
from stepwire.limits import Limits
from stepwire.options import checked_call
from stepwire.sessions.agent.invocation import Plan, find_input
from stepwire.sessions.feeds.saved_feed import resolve_value
from stepwire.settings import Settings
from stepwire.wire.approvals import ApprovalList
from stepwire.wire.events import (
    Cancel,
    Regenerate,
    UserPart,
)
from stepwire.wire.identity import Caller, Right, caller_id
from stepwire.wire.listing import DEFAULT_LIST_LENGTH, MAX_LIST_LENGTH
from stepwire.wire.message import Page
from stepwire.wire.values import File
from stepwire_temporal.app import as_app
from stepwire_temporal.gateway.approvals import read_inbox
from stepwire_temporal.gateway.auth import Forbidden, NotFound, check_owner, require, rights_in
from stepwire_temporal.gateway.backend import Backend
from stepwire_temporal.gateway.caller_session import (
    CallAnswer,
    CallerSession,
    check_not_withdrawn,
    require_sender,
    right_for,
    watch_stopped,
)
from stepwire_temporal.gateway.conversations import Conversations
from stepwire_temporal.gateway.quotas import Quotas
from stepwire_temporal.runs.inbox import owners_for

_READER = Caller("stepwire", ["read"], any_owner=True)


class Sessions(Conversations):
    """An app's conversations, for a job or a webhook to act on with no HTTP.

    Use it in `async with`. It asks no `authorize`, but a method that is given a `Caller` checks
    that caller's rights.

    Args:
        app: An `Agent`, an `App`, a compiled graph or another framework's agent.
        check_owners: False lets any caller into another's private session.
        temporal: The default connects as Temporal's own configuration says.
        settings: Where the channel and the ledger are. The default reads the environment.
        limits: What one caller may use. The default reads the environment.
    """

    def __init__(
        self,
        app: object,
        *,
        check_owners: bool = True,
        temporal: Client | None = None,
        settings: Settings | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.app = as_app(app)
        super().__init__(Backend(self.app, temporal, settings))
        self.checks_owners = check_owners
        self.quotas = Quotas(limits or Limits(), self.backend.watcher)

    @property
    def capabilities(self) -> dict[str, bool]:
        """What the app's runs take, beyond the messages, answers and cancels that all do."""
        return {"steer": self.app.controls or self.app.steers, "stop": self.app.controls}

    async def admit(self, name: str, caller: Caller, *rights: Right) -> Caller:
        """The caller as the session takes them, if they may read it and have `rights` there."""
        caller = rights_in(name, caller)
        require(caller, *rights)
        if self.checks_owners:
            await check_owner(self._runtime.ledger.records, name, caller)
        return caller

    def open(self, name: str, caller: Caller) -> AbstractAsyncContextManager[CallerSession]:
        """Hold a session, with all that any gateway has accepted for it so far."""
        return self._open(name, caller, None)

    def open_recent(self, name: str, caller: Caller) -> AbstractAsyncContextManager[CallerSession]:
        """`open`, only to send a plain message, answer, steer or stop. It may lack older turns."""
        return self._open(name, caller, ())

    @asynccontextmanager
    async def _open(
        self, name: str, caller: Caller, about: Collection[str] | None
    ) -> AsyncIterator[CallerSession]:
        await self.admit(name, caller)
        async with self._runtime.feed(name, about=about) as feed:
            await feed.refresh()
            # Someone may have created it meanwhile, and their messages must not pass for ownerless.
            caller = await self.admit(name, caller)
            session = CallerSession(self, feed, caller)
            with feed.listening(session.notice):
                yield session

    async def send(
        self, name: str, text: inputs.Content, *, caller: Caller, message_id: str | None = None
    ) -> str:
        """Send a message as `caller`, and return the id of the run that will reply.

        Sending it again under the same `message_id` gives the same run.
        """
        async with self.open_recent(name, caller) as session:
            return (await session.send(text, message_id=message_id)).run_id

    async def wait(self, name: str, run_id: str) -> Run:
        """Wait until a run has ended, or is suspended and in need of an answer."""
        async with self.open(name, _READER) as session:
            return await session.wait_for_run(run_id)

    async def load(self, name: str, value: Any) -> Any:
        """`value` or, if that is a reference to a large one in the session, the whole of it."""
        async with self.open_recent(name, _READER) as session:
            return await resolve_value(session.feed, value)

    @checked_call
    async def pending_approvals(
        self,
        caller: Caller,
        *,
        limit: Annotated[int, Field(ge=1, le=MAX_LIST_LENGTH)] = DEFAULT_LIST_LENGTH,
        after: str | None = None,
        prefix: str = "",
    ) -> ApprovalList:
        """One page of the calls that wait for a caller's decision, oldest first.

        A call that was made under a `tenant` claim is listed only for a caller with the same one.

        Args:
            after: The `next` of the page before.
            prefix: Only those of the sessions whose names start so.
        """

        async def admit(name: str) -> Caller | None:
            with suppress(Forbidden):
                return await self.admit(name, caller)
            return None

        await self.catch_up_index()  # which makes sure that this is the workers' ledger
        owners = owners_for(caller, of_any_tenant=False)
        return await read_inbox(
            self._runtime, owners, admit, limit=limit, after=after, prefix=prefix
        )

    async def approve(self, name: str, call_id: str, *, caller: Caller) -> str:
        """Let a tool call run, as `caller`. Returns the id of its run."""
        async with self.open_recent(name, caller) as session:
            return (await session.answer({call_id: CallAnswer("approved")})).run_id

    async def deny(
        self, name: str, call_id: str, reason: str | None = None, *, caller: Caller
    ) -> str:
        """Refuse a tool call, as `caller`. The model is told the reason."""
        async with self.open_recent(name, caller) as session:
            return (await session.answer({call_id: CallAnswer("denied", reason)})).run_id

    async def token(self, name: str, caller: Caller) -> Token:
        """A token with which the caller's own client joins the session's channel."""
        token = caller_token(self._runtime.access, await self.admit(name, caller), name)
        # A stock client never POSTs its cancel, so this may be all that we hear of it.
        self.backend.watcher.watch(name)
        return replace(token, relay_url=self.backend.public_relay_url)

    async def invoke(self, name: str, caller: Caller, event_id: str) -> Plan | None:
        """Act on an event that a client published itself. None for a cancel with no run yet."""
        caller = await self.admit(name, caller)
        async with self._runtime.feed(name, about=[event_id]) as feed:
            event = await find_input(feed, event_id)
            require(caller, right_for(event, caller))
            check_not_withdrawn(feed, event)
            if isinstance(event, Cancel):
                await watch_stopped(self.backend, feed, [event.run_id or event.input_id or ""])
            if not isinstance(event, Regenerate | UserPart) or is_steer(event):
                return await self.backend.act(feed, caller, event)
            require_sender(self, feed, caller, event)
            try:
                async with self.quotas.message(feed, caller, event.message_id):
                    return await self.backend.act(feed, caller, event)
            except LimitExceeded:
                if caller_id(event.sender) == caller.id:  # a stock client would not withdraw it
                    await feed.publish(inputs.withdrawal(event.message_id, "refused"))
                await feed.index_if_new()  # so that erasing its sender finds it
                await self.quotas.slow_refusal(caller, name)
                raise

    async def is_cancel(self, name: str, event_id: str) -> bool:
        """Whether an event that a client published stops a run."""
        async with self._runtime.feed(name, about=[event_id]) as feed:
            await feed.await_verdict(event_id)
            received = feed.conversation.received.get(event_id)
            return received is not None and isinstance(received.event, Cancel)

    async def history(self, name: str, caller: Caller, *, before: str, turns: int) -> Page:
        """The ledger's newest `turns` ahead of the serial `before`, or else of its end."""
        await self.admit(name, caller)
        return await self._runtime.ledger.turns.page(name, before=before, turns=turns)

    async def upload(self, name: str, caller: Caller, file: File) -> None:
        await self.admit(name, caller, "send")
        await self._index.claim(name, caller.id)  # erasure must find it, though no message follows
        await self._runtime.ledger.files.put(name, file, limits=self.quotas.limits)

    async def download(self, name: str, caller: Caller, file_id: str) -> File:
        await self.admit(name, caller)
        if not (
            file_id.isalnum() and (file := await self._runtime.ledger.files.get(name, file_id))
        ):
            raise NotFound("This session has no such file.")
        return file

    async def export(self, name: str, caller: Caller) -> dict[str, Any]:
        """The session's messages, events, files and children, as one JSON value."""
        await self.admit(name, caller)
        return await self._runtime.export_session(name)

    async def export_json(self, name: str, caller: Caller) -> AsyncGenerator[bytes, None]:
        """That value's JSON in pieces, for a session too large to hold in memory."""
        await self.admit(name, caller)
        turn = self.quotas.export(caller, name)
        async with turn, aclosing(self._runtime.export_json(name)) as pieces:
            async for piece in pieces:
                yield piece

    async def delete(self, name: str, caller: Caller) -> None:
        """Erase a session. Raises `Refused` while a run is active."""
        await self.admit(name, caller, "delete")
        await self._runtime.delete_session(name, stop=self._let_hooks_finish)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
