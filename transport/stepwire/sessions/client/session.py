"""A client's side of a session: watch the conversation, and take part in it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from typing import Any, Self, TypeVar
from uuid import uuid4

import orjson

from stepwire.channel.connection import Connection
from stepwire.channel.tokens import Token, caller_token
from stepwire.errors import InvalidInput, Refused
from stepwire.fold.conversation import Conversation, Update
from stepwire.fold.run import Run
from stepwire.fold.transcript import Draft
from stepwire.fold.tree import Node, Question
from stepwire.sessions.client.direct import DirectLedger
from stepwire.sessions.client.gateway import GatewayClient
from stepwire.sessions.feeds.feed import PATIENCE, Feed
from stepwire.settings import Settings
from stepwire.wire.events import Answer, Cancel, ClientEvent, Decision, Regenerate, UserPart
from stepwire.wire.identity import Caller, check_session_name
from stepwire.wire.message import json_text, well_formed
from stepwire.wire.references import File, file_for, file_id, referenced_id
from stepwire.wire.ui import Part, UIMessage

T = TypeVar("T")

_SUBSCRIBER = Caller("subscriber", rights=["read"])


class ClientSession:
    """With a `gateway` URL it can do all that the gateway lets its caller do.

    Without one it only watches, using the key and the ledger in `settings` or the environment.
    """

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
        self._is_open = False
        self._last_input_id: str | None = None

    async def connect(self) -> None:
        """Read the conversation so far. From then on the session reconnects by itself."""
        if self._is_open:
            return
        async with AsyncExitStack() as resources:
            resources.push_async_callback(self._store.close)
            resources.push_async_callback(self._connection.close)
            await self._feed.sync()
            resources.callback(asyncio.create_task(self._feed.follow()).cancel)
            self._resources.push_async_exit(resources.pop_all())
        self._is_open = True

    async def close(self) -> None:
        """Stop watching. Runs carry on."""
        self._is_open = False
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
    def incomplete(self) -> bool:
        """Whether a part of the conversation is lost, or may be in a ledger that is out."""
        return self._feed.incomplete

    @property
    def messages(self) -> list[UIMessage]:
        """The messages on the visible branch."""
        return self._conversation.messages

    @property
    def runs(self) -> list[Run]:
        """The runs on the visible branch."""
        return self._conversation.runs

    def updates(self) -> AsyncIterator[Update]:
        """Each event that counts, from this call until the session is closed."""
        subscription = self._resources.enter_context(ExitStack())
        queue = subscription.enter_context(self._feed.queueing())

        async def drain() -> AsyncIterator[Update]:
            with subscription:
                while update := await queue.get():
                    yield update

        return drain()

    async def until(self, condition: Callable[[], T]) -> T:
        """Wait until `condition` returns something true, and return that."""
        await self._feed.until(condition)
        return condition()

    async def wait(self, run_id: str) -> Run:
        """Wait until a run has ended, or is suspended and in need of an answer."""

        def is_at_rest() -> bool:
            run = self._conversation.runs_by_id.get(run_id)
            if run is None or run.status != "suspended":
                return run is not None and run.end is not None
            state = self._conversation.state.runs[run.id]
            answered = state.settled and any(call.decision for call in state.calls.values())
            return not (answered or state.cancelled or self._conversation.state.overtaken(state))

        await self._feed.until(is_at_rest)
        return self._conversation.runs_by_id[run_id]

    async def send(self, content: str | Sequence[Part]) -> str:
        """Send text, or text, file and data parts. Returns the id of the run that will reply."""
        drafts = self._visible_drafts()
        return await self._ask(_user_parts(content, parent=drafts[-1].key if drafts else None))

    async def edit(self, message_id: str, content: str | Sequence[Part]) -> str:
        """Start a branch with a new version of a user's message."""
        node, draft = self._find(message_id)
        if not isinstance(node, Question):
            raise InvalidInput("Only a user's message that started a run can be edited.")
        return await self._ask(_user_parts(content, parent=node.parent, fork_of=draft.key))

    async def regenerate(self, message_id: str | None = None) -> str:
        """Start a branch with a new reply in place of an assistant's message, or the last run."""
        if message_id is None and not self.runs:
            raise InvalidInput("There is no reply to regenerate.")
        node, draft = self._find(message_id) if message_id else (self.runs[-1], None)
        if not isinstance(node, Run) or (draft and draft.role != "assistant"):
            raise InvalidInput("Only an assistant's message can be regenerated.")
        keys = [shown.key for shown in node.drafts] or [f"{node.id}-reply"]
        index = keys.index(draft.key) if draft else 0
        parent = keys[index - 1] if index else node.parent
        event = Regenerate(
            event_id=_new_id(), message_id=_new_id(), parent=parent, regenerates=keys[index]
        )
        return await self._ask([event])

    async def steer(self, content: str | Sequence[Part]) -> str:
        """Add a message to the run in progress, for its next model call to read.

        Returns its id, which stays in the run's `unread_steers` if it came too late.
        """
        if not (open_runs := self._conversation.state.runs):
            raise Refused("No run is in progress.")
        run_id = min(open_runs, key=lambda run_id: open_runs[run_id].queued_at)
        parts = _user_parts(content, run_id=run_id)
        await self._publish(*parts)
        return parts[0].ui_id

    async def stop(self, reason: str, run_id: str | None = None) -> Run:
        """Have an `Agent`'s run stop and sum up. Returns it, with its `findings`, at its end."""
        run_id = await self._require_gateway().stop(reason, run_id)
        await self.until(lambda: (run := self._conversation.runs_by_id.get(run_id)) and run.end)
        return self._conversation.runs_by_id[run_id]

    async def cancel(self, run_id: str | None = None) -> None:
        """Stop a run. By default, stop every open one and the last message sent from here."""
        state = self._conversation.state
        cancels = [Cancel(run_id=open_id) for open_id in ([run_id] if run_id else state.runs)]
        if not run_id and self._last_input_id and self._last_input_id not in state.served:
            cancels.append(Cancel(input_id=self._last_input_id))
        gateway = self._require_gateway()
        for cancel in reversed(cancels):  # newest first, so that no queued run gets its turn
            cancel.event_id = _new_id()
            await self._publish(cancel)
        for cancel in cancels:  # last, since the log alone stops a run that is working
            await gateway.invoke(cancel.event_id)

    async def approve(self, call_id: str) -> str:
        """Let a tool call run. Raises `Refused` if it was already decided."""
        return await self._answer(call_id, "approved", None)

    async def deny(self, call_id: str, reason: str | None = None) -> str:
        """Refuse a tool call. The model is told the reason."""
        return await self._answer(call_id, "denied", reason and well_formed(reason))

    async def answer(self, call_id: str, output: Any = None, *, error: str | None = None) -> str:
        """Give the result, or the failure, of a tool that runs on the client."""
        if not error and (file := file_for(output, json_text(output))):
            await self._require_gateway().upload(file)
            output = file.reference
        return await self._answer(call_id, "error" if error else "result", error or output)

    async def upload(self, content: bytes, media_type: str, filename: str | None = None) -> Part:
        """Store a file in the session. Returns the part with which to `send` it."""
        media_type = media_type.partition(";")[0].strip().lower()
        url = await self._require_gateway().upload(File(content, media_type))
        part: Part = {"type": "file", "url": url, "mediaType": media_type}
        return {**part, "filename": well_formed(filename)} if filename else part

    async def download(self, url: str) -> bytes:
        """The content of a file part whose URL begins with `stepwire-file:`."""
        if (kept_id := file_id(url)) is None:
            raise InvalidInput(f"{url[:80]!r} is not the URL of a session's file.")
        return await self._store.download(kept_id)

    async def load(self, value: Any) -> Any:
        """The whole of a tool's input or output, which a part may hold only a preview of."""
        kept_id = referenced_id(value)
        return orjson.loads(await self._store.download(kept_id)) if kept_id else value

    async def export(self) -> dict[str, Any]:
        """The session's messages, events and files, as one JSON value."""
        return await self._require_gateway().export()

    async def delete(self) -> None:
        """Erase the session for everyone. Raises `Refused` while a run is in progress."""
        conversation = self._conversation
        await self._require_gateway().delete()
        await self._feed.until(lambda: self._conversation is not conversation, PATIENCE)

    def branches(self, message_id: str) -> list[UIMessage]:
        """The first message of each version of an edited message or a regenerated reply."""
        siblings = self._conversation.tree.siblings[self._find(message_id)[0]]
        return [node.drafts[0].message for node in siblings if node.drafts]

    def select(self, message_id: str) -> None:
        """Show the branch that holds a message, until the next message arrives."""
        self._conversation.tree.select(self._find(message_id)[0])

    @property
    def _conversation(self) -> Conversation:
        return self._feed.conversation

    async def _token(self) -> Token:
        if self._access:
            return caller_token(self._access, _SUBSCRIBER, self.name)
        return await self._require_gateway().token()

    def _require_gateway(self) -> GatewayClient:
        if self._gateway is None:
            raise InvalidInput("This session only watches. Give it a gateway to do more.")
        return self._gateway

    def _visible_drafts(self) -> list[Draft]:
        return [draft for shown in self._conversation.tree.path() for draft in shown.drafts]

    def _find(self, message_id: str) -> tuple[Node, Draft]:
        tree = self._conversation.tree
        for node in [*(shown.node for shown in tree.path()), *tree.siblings]:
            for draft in node.drafts:
                if draft.id == message_id:
                    return node, draft
        raise InvalidInput(f"The session has no message {message_id!r}.")

    async def _answer(self, call_id: str, decision: Decision, value: Any) -> str:
        for run in reversed(self._conversation.runs_by_id.values()):
            if slot := run.transcript.calls.get(call_id):
                key = slot.draft.key
                answer = Answer(
                    event_id=_new_id(),
                    message_id=key,
                    parent=key,
                    run_id=run.id,
                    call_id=call_id,
                    decision=decision,
                    value=value,
                )
                return await self._act([answer])
        raise Refused(f"The session has no tool call {call_id!r}.")

    async def _ask(self, events: Sequence[UserPart] | Sequence[Regenerate]) -> str:
        self._last_input_id = events[0].message_id
        return await self._act(events)

    async def _act(self, events: Sequence[ClientEvent]) -> str:
        gateway = self._require_gateway()
        await self._publish(*events)
        return await gateway.invoke(events[-1].event_id)

    async def _publish(self, *events: ClientEvent) -> None:
        # A message from a session that has not read the conversation would start a new branch.
        if not self._is_open:
            raise InvalidInput("Await the session's connect() first.")
        await self._feed.publish(*events)


def _new_id() -> str:
    return str(uuid4())


def _user_parts(content: str | Sequence[Part], **placement: Any) -> list[UserPart]:
    parts: Sequence[Part] = (
        [{"type": "text", "text": well_formed(content)}] if isinstance(content, str) else content
    )
    if not any(part["type"] != "text" or part["text"].strip() for part in parts):
        raise InvalidInput("A message cannot be empty.")
    event_id, key = _new_id(), _new_id()
    return [
        UserPart(event_id=event_id, message_id=key, ui_id=key, part=part, **placement)
        for part in parts
    ]
