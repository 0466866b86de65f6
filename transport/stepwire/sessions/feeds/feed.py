"""One channel, folded and kept up to date through every loss of its connection."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from uuid import uuid4

from stepwire.channel.connection import Connection
from stepwire.channel.link import Link
from stepwire.errors import (
    ChannelUnavailable,
    GatewayError,
    LedgerUnavailable,
    Refused,
    StepwireError,
)
from stepwire.fold.conversation import Conversation, Update
from stepwire.sessions.feeds.mirror import Mirror
from stepwire.sessions.feeds.recall import Archive, Past, has_orphans, no_archive, read_tail, recall
from stepwire.wire.codec import encode
from stepwire.wire.events import Event
from stepwire.wire.message import Message, checked_size

T = TypeVar("T")
log = logging.getLogger(__name__)

PATIENCE = 20.0
"""Seconds for which a write waits out an outage before it fails."""
_FIRST_RETRY, _LAST_RETRY = 0.05, 1.0
_MESSAGES_PER_SLICE = 100


@dataclass(kw_only=True, slots=True)
class Reloaded(Event):
    """Not from the channel: the session was deleted or has a gap, so the fold began again."""


class Feed:
    """Reads come from `conversation`. A publish returns once the fold has judged it."""

    def __init__(self, connection: Connection, name: str, archive: Archive = no_archive) -> None:
        self.name = name
        self.guarded = True
        """Whether the server enforces the rules, as the relay does and hosted Ably does not."""
        self._connection = connection
        self._archive = archive
        self._mirror = self._new_mirror()
        self._is_doubted = False
        """Whether the fold has yet to be checked against the ledger."""
        self._link: Link | None = None
        self._syncing = asyncio.Lock()
        self._listeners: list[Callable[[Update | None], None]] = []
        self._refusals: deque[tuple[str, str]] = deque(maxlen=256)

    @property
    def conversation(self) -> Conversation:
        return self._mirror.conversation

    @property
    def incomplete(self) -> bool:
        """Whether a part of the conversation is lost, or may be in a ledger that is out."""
        may_have_expired = self._is_doubted and not self._mirror.first_serial
        return may_have_expired or self._mirror.has_gap or has_orphans(self.conversation)

    @property
    def live(self) -> bool:
        return self._link is not None and not self._link.lost.is_set()

    async def sync(self) -> Link:
        """Attach and catch up, unless that is done. Makes one attempt."""
        if self._link and self.live:
            return self._link
        async with self._syncing:
            if not (self._link and self.live):
                link = await self._connection.link()
                await self._catch_up(link)
                self._link = link
            return self._link

    async def follow(self) -> None:
        """Stay in sync until cancelled."""
        while True:
            try:
                await self.patiently(self.sync)
                await self._consult_ledger()
                await (await self.sync()).lost.wait()
            except StepwireError as error:
                log.warning("Session %s is out of touch: %s", self.name, error)
                await asyncio.sleep(_LAST_RETRY)

    async def detach(self) -> None:
        link, self._link = self._link, None
        if link and not link.lost.is_set():
            with suppress(StepwireError):
                await link.detach(self.name)

    async def reload(self) -> None:
        """Read the ledger and the channel afresh."""
        self._link, self._is_doubted = None, True
        await self.sync()

    async def _consult_ledger(self) -> None:
        """Make up for having read the session without the ledger. Raises while that is out."""
        if self._is_doubted:
            await self._archive()
            await self.reload()

    async def _catch_up(self, link: Link) -> None:
        held: list[Message] | None = []

        def deliver(message: Message) -> None:
            if held is None:
                self._apply(message)
            else:
                held.append(message)

        attachment = await link.attach(self.name, deliver)
        self.guarded = attachment.guarded
        read_back_to = partial(read_tail, link, self.name, attachment.position)
        known = "" if self._is_doubted else self.conversation.settled_serial
        if known and (tail := await read_back_to(known)).reaches:
            missed = tail.messages
        else:
            past = await recall(self._archive, read_back_to, self._mirror.first_serial)
            missed = await self._take_past(past)
        backlog, held = [*missed, *(held or ())], None
        for message in backlog:
            self._apply(message)

    async def _take_past(self, past: Past) -> list[Message]:
        """Fold the past from its start if need be, or else return the part that is new."""
        if past.continues(self._mirror):
            self._is_doubted, known = past.saved is None, self.conversation.settled_serial
            return [message for message in past.messages if message.serial >= known]
        # Listeners must never see a session that they know with only a part of its past.
        is_first, mirror = not self._mirror.first_serial, self._new_mirror(past.saved_through)
        has_lost = past.has_lost(self._mirror.last_serial)
        if is_first:
            self._mirror, self._is_doubted = mirror, True
        for count, message in enumerate(past.messages, 1):
            (self._apply if is_first else mirror.apply)(message)
            if not count % _MESSAGES_PER_SLICE:
                await asyncio.sleep(0)  # other sessions are streaming
        self._mirror, self._is_doubted = mirror, past.saved is None
        state = mirror.conversation.state
        state.last_serial = max(state.last_serial, past.saved_through)
        mirror.has_gap = has_lost or past.is_broken(mirror.conversation)
        if self.incomplete and past.saved:
            log.warning("Session %s has a gap: a part is in neither ledger nor channel.", self.name)
        if not is_first:
            self._notify(Update(Reloaded()))
        return []

    def _new_mirror(self, saved_through: str = "") -> Mirror:
        return Mirror(keeps_unsaved=False)

    def _apply(self, message: Message) -> None:
        conversation = self.conversation
        verdict, update = self._mirror.apply(message)
        if verdict and verdict.reason:
            self._refusals.append((message.version, verdict.reason))
        self._notify(update if self.conversation is conversation else Update(Reloaded()))

    def _notify(self, update: Update | None) -> None:
        for listener in tuple(self._listeners):
            listener(update)

    def wake(self) -> None:
        """Have each `until` look again, at a condition that no delivery has changed."""
        self._notify(None)

    @contextmanager
    def listening(self, listener: Callable[[Update | None], None]) -> Iterator[None]:
        """Call `listener` after each delivery, with None for one that did not count."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @contextmanager
    def queueing(self) -> Iterator[asyncio.Queue[Update | None]]:
        """A queue of the updates that count, with None after the last."""
        queue: asyncio.Queue[Update | None] = asyncio.Queue()
        try:
            with self.listening(lambda update: queue.put_nowait(update) if update else None):
                yield queue
        finally:
            queue.put_nowait(None)

    async def until(self, condition: Callable[[], object], within: float | None = None) -> bool:
        """Wait for `condition` to hold. False if `within` seconds pass first."""
        changed = asyncio.Event()
        with self.listening(lambda _: changed.set()), suppress(TimeoutError):
            async with asyncio.timeout(within):
                while not condition():
                    await changed.wait()
                    changed.clear()
        return bool(condition())

    async def reach(self, serial: str) -> None:
        """Wait until the fold has everything up to `serial`."""
        if not await self.until(lambda: self.conversation.state.last_serial >= serial, PATIENCE):
            raise ChannelUnavailable(f"Session {self.name} has stopped delivering.")

    async def refresh(self) -> None:
        """Wait until the fold has all that the channel has stored by now."""

        async def newest_serial() -> str:
            async with aclosing((await self.sync()).history(self.name, page_size=1)) as messages:
                return (await anext(messages, Message())).serial

        await self.reach(await self.patiently(newest_serial))

    async def send(self, messages: Sequence[Message]) -> list[str]:
        """Publish new messages exactly once, and return their serials."""
        batch_id = uuid4().hex

        async def attempt() -> list[str]:
            return await (await self.sync()).publish(self.name, messages, batch_id)

        return await self.patiently(attempt)

    async def publish(self, *events: Event) -> list[str]:
        """Publish one batch and see it folded. If it is refused, the fold shows why by then."""
        messages = [encode(event) for event in events]
        checked_size(*messages)
        try:
            serials = await self.send(messages)
        except Refused:
            await self.refresh()
            raise
        await self.reach(serials[-1])
        for serial, reason in self._refusals:
            if serial in serials:
                raise Refused(reason)
        return serials

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` through an outage, for up to `PATIENCE` seconds."""
        clock = asyncio.get_running_loop().time
        give_up_at, pause = clock() + PATIENCE, _FIRST_RETRY
        while True:
            try:
                return await attempt()
            except (ChannelUnavailable, LedgerUnavailable, GatewayError) as error:
                # A client needs a token from its gateway to reconnect.
                is_final = isinstance(error, GatewayError) and (error.status or 500) < 500
                if is_final or clock() + pause > give_up_at:
                    raise
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LAST_RETRY)
