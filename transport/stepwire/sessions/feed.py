"""One channel, folded and kept up to date through every loss of its connection."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar
from uuid import uuid4

from stepwire.channel.connection import Connection
from stepwire.channel.link import Link
from stepwire.errors import ChannelUnavailable, Refused, StepwireError
from stepwire.fold.conversation import Conversation, Update
from stepwire.wire.codec import encode
from stepwire.wire.events import Event
from stepwire.wire.message import Message, checked_size

T = TypeVar("T")
log = logging.getLogger(__name__)

PATIENCE = 20.0
"""Seconds for which a write waits out an outage before it fails."""
_FIRST_RETRY, _LAST_RETRY = 0.05, 1.0


@dataclass(kw_only=True, slots=True)
class Reloaded(Event):
    """Not from the channel: history no longer reached what we had, so the fold began again."""


class Feed:
    """Reads come from `conversation`. A publish returns once the fold has judged it."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.name = name
        self.conversation = Conversation()
        self.guarded = True
        """Whether the server enforces the rules, as the relay does and hosted Ably does not."""
        self._connection = connection
        self._link: Link | None = None
        self._syncing = asyncio.Lock()
        self._listeners: list[Callable[[Update | None], None]] = []
        self._refusals: deque[tuple[str, str]] = deque(maxlen=256)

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
                await (await self.patiently(self.sync)).lost.wait()
            except StepwireError as error:
                log.warning("Session %s is out of touch: %s", self.name, error)
                await asyncio.sleep(_LAST_RETRY)

    async def detach(self) -> None:
        link, self._link = self._link, None
        if link and not link.lost.is_set():
            with suppress(StepwireError):
                await link.detach(self.name)

    async def _catch_up(self, link: Link) -> None:
        held: list[Message] | None = []

        def deliver(message: Message) -> None:
            if held is None:
                self._apply(message)
            else:
                held.append(message)

        attachment = await link.attach(self.name, deliver)
        self.guarded = attachment.guarded
        known = self.conversation.settled_serial
        missed: list[Message] = []
        pages = link.history(self.name, until=attachment.position, page_size=100 if known else 1000)
        async with aclosing(pages):
            async for message in pages:
                missed.append(message)
                if message.serial <= known:
                    break
        if known and not (missed and missed[-1].serial <= known):
            log.warning("Session %s was reloaded: its history has a gap.", self.name)
            self.conversation = Conversation()
            self._notify(Update(Reloaded()))
        backlog, held = [*reversed(missed), *(held or ())], None
        for message in backlog:
            self._apply(message)

    def _apply(self, message: Message) -> None:
        verdict, update = self.conversation.apply(message)
        if verdict and verdict.reason:
            self._refusals.append((message.version, verdict.reason))
        self._notify(update)

    def _notify(self, update: Update | None) -> None:
        for listener in tuple(self._listeners):
            listener(update)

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
        """Repeat `attempt` while the channel is unavailable, for up to `PATIENCE` seconds."""
        clock = asyncio.get_running_loop().time
        give_up_at, pause = clock() + PATIENCE, _FIRST_RETRY
        while True:
            try:
                return await attempt()
            except ChannelUnavailable:
                if clock() + pause > give_up_at:
                    raise
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LAST_RETRY)
