"""One channel, folded and kept up to date through every loss of its connection."""

import asyncio
import logging
import random
import time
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
from stepwire.sessions.feeds import losses
from stepwire.sessions.feeds.buffer import FoldBuffer, Version
from stepwire.sessions.feeds.history import (
    LedgerReader,
    LoadedHistory,
    Tail,
    has_orphans,
    load_history,
    no_ledger,
    read_tail,
)
from stepwire.wire.codec import encode
from stepwire.wire.events import Answer, Event, RunEnd, RunResume, RunStart, StepStart
from stepwire.wire.message import Message, Page, checked_size

T = TypeVar("T")
log = logging.getLogger(__name__)

OUTAGE_SECONDS = 20.0
"""Seconds for which a write waits out an outage before it fails."""
CROSSING_TIME = 0.5
"""Seconds that we allow for a message to reach us from another of hosted Ably's regions."""
MESSAGES_PER_SLICE = 100
"""How many of a history's messages are folded before other tasks get a turn."""
_DELIVERY_LAG = 0.1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


def backoff(first: float, longest: float) -> Iterator[float]:
    """Pauses in seconds that double, with jitter so that processes do not retry in step."""
    while True:
        yield first * random.uniform(0.75, 1.25)
        first = min(first * 2, longest)


@dataclass(kw_only=True, slots=True)
class Reloaded(Event):
    """A local event: the fold began again, after a deletion, a gap or a late message."""


class Feed:
    """A session's live `conversation`, and the way to publish to it.

    A publish returns once the fold has judged it.
    """

    _shows_part = True
    """Whether, while the ledger is out, it makes do with what may be only a part of the session."""
    _may_lag = False
    """Whether it lets the relay hold back appends while nobody reads its tokens."""

    def __init__(
        self, connection: Connection, name: str, read_ledger: LedgerReader = no_ledger
    ) -> None:
        self.name = name
        self.enforces_rules = True
        """Whether the server enforces the rules and one order: the relay, but not hosted Ably."""
        self._connection = connection
        self._read_ledger = read_ledger
        self._buffer = self._new_buffer()
        self._lacks_ledger = False
        """Whether the fold has yet to be checked against the ledger."""
        self._channel_keeps_all = False
        self._link: Link | None = None
        self._attachment_ended = asyncio.Event()
        self._is_detached = False
        """Whether it has left the channel for good. Another feed may have it by now."""
        self._syncing = asyncio.Lock()
        self._listeners: list[Callable[[Update | None], None]] = []
        self._token_readers = 0
        self._stored_lengths: dict[str, int] = {}
        """The acknowledged length of each stream written here. The fold may lag behind it."""
        self._answered_at = 0.0
        """When the last answer that counted arrived, by the monotonic clock."""

    @property
    def conversation(self) -> Conversation:
        return self._buffer.conversation

    @property
    def incomplete(self) -> bool:
        """Whether a part of the conversation is lost, or may be in a ledger that is out."""
        has_start = self._channel_keeps_all and self._buffer.first_serial
        if self._buffer.has_gap or (self._lacks_ledger and not has_start):
            return True
        return has_orphans(self.conversation) or losses.has_lost_run(self.conversation)

    @property
    def live(self) -> bool:
        return self._link is not None and not self._attachment_ended.is_set()

    async def sync(self) -> Link:
        """Attach and catch up, unless that is done. Makes one attempt."""
        if self._link and self.live:
            return self._link
        async with self._syncing:
            if not (self._link and self.live):
                self._link = None
                link = await self._connection.link()
                try:
                    await self._catch_up(link)
                except (Exception, asyncio.CancelledError):
                    # Or deliveries would pile up unread, and use up one of the link's channels.
                    if not self._is_detached:
                        await self._leave(link)
                    raise
                self._link = link
            return self._link

    async def follow(self) -> None:
        """Stay in sync until cancelled."""
        while True:
            try:
                await self.with_retries(self.sync)
                await self._consult_ledger()
                await self.sync()
                await self._attachment_ended.wait()
            except StepwireError as error:
                log.warning("Session %s is disconnected: %s", self.name, error)
                await asyncio.sleep(_LONGEST_PAUSE)

    @contextmanager
    def reading_tokens(self) -> Iterator[None]:
        """Outside such blocks, a feed that `_may_lag` gets its text up to a second late."""
        self._token_readers += 1
        if self._link:
            self._link.hold_appends(self.name, False)
        try:
            yield
        finally:
            self._token_readers -= 1

    async def detach(self) -> None:
        link, self._link, self._is_detached = self._link, None, True
        if link:
            await self._leave(link)

    async def _leave(self, link: Link) -> None:
        if not link.lost.is_set():
            with suppress(StepwireError):
                await link.detach(self.name)

    async def reload(self) -> None:
        """Read the ledger and the channel afresh."""
        self._link, self._lacks_ledger = None, True
        await self.sync()

    async def _consult_ledger(self) -> None:
        """Make up for having read the session without the ledger. Raises while that is out."""
        if self._lacks_ledger:
            await self._read_ledger()
            await self.reload()

    async def _catch_up(self, link: Link) -> None:
        held: list[Message] | None = []

        def deliver(message: Message) -> None:
            if held is not None:
                held.append(message)
                return
            if message.action and self._may_lag and not self._token_readers:
                link.hold_appends(self.name, True)
            self._apply(message)

        lengths = self._lengths_of_open_streams()  # before the history that they are compared with
        attachment = await link.attach(self.name, deliver)
        self._attachment_ended = attachment.ended
        self.enforces_rules = attachment.enforces_rules
        self._channel_keeps_all = attachment.keeps_all
        read_back_to = partial(self._read_tail, link, until=attachment.position)
        newest, settled = self._buffer.newest, self.conversation.settled_serial
        known = "" if self._lacks_ledger else min(settled, newest.serial or settled)
        tail = await read_back_to(known) if known else None
        # Hosted Ably loses nothing, but one region's history may lag what another has delivered.
        has_lost = tail and (tail.has_lost(newest) or tail.has_lost_text(lengths))
        if tail and tail.reaches and not (self.enforces_rules and has_lost):
            missed = tail.messages
        else:
            missed = []
            history = await load_history(
                self._read_ledger,
                read_back_to,
                self._buffer.first_serial,
                needs_ledger=not (self._shows_part or attachment.keeps_all),
                ledger_progress=self._ledger_progress,
            )
            await self._fold_history(history, history.tail.has_lost_text(lengths))
            await self._end_runs_cut_short(link, history)
        backlog, held = [*missed, *(held or ())], None
        self._apply_all(backlog)

    async def _fold_history(self, history: LoadedHistory, has_lost_text: bool) -> None:
        """Fold the history from its start if need be, or else the part that is new."""
        before = self.conversation
        has_lost = has_lost_text or history.has_lost(self._buffer.newest)
        if not has_lost and history.continues(self._buffer):
            self._lacks_ledger = history.saved is None
            known = before.settled_serial if self.enforces_rules else ""
            self._apply_all([message for message in history.messages if message.serial >= known])
            return
        # Listeners must never see a session that they know with only a part of its past.
        is_first, buffer = not self._buffer.first_serial, self._new_buffer(history.saved)
        if not self.enforces_rules:
            buffer.expect_disorder()
        if is_first:
            self._buffer, self._lacks_ledger = buffer, True
        for count, message in enumerate(history.messages, 1):
            (self._apply if is_first else buffer.apply)(message)
            if not count % MESSAGES_PER_SLICE:
                await asyncio.sleep(0)  # other sessions are streaming
        if is_first:
            await self._finish_first_fold(history)
        self._buffer, self._lacks_ledger = buffer, history.saved is None
        buffer.close_through(history.saved_through)
        buffer.has_gap = has_lost or history.is_broken(buffer.conversation)
        if self.incomplete and history.saved:
            log.warning("Session %s has a gap: a part is in neither ledger nor channel.", self.name)
        if has_lost:
            self._end_lost(losses.lost_runs(self.name, before, buffer.conversation), [])
        if not is_first:
            self._notify(Update(Reloaded()))

    def _ledger_progress(self) -> int:
        """A number that grows while the ledger answers. Through a gateway, there is no telling."""
        return 0

    async def _finish_first_fold(self, history: LoadedHistory) -> None:
        """For a feed whose first reading may leave turns out."""

    async def _end_runs_cut_short(self, link: Link, history: LoadedHistory) -> None:
        """The relay judges by what it has, so it must hear of the endings that it has lost."""
        if not (
            self.enforces_rules and history.saved and (runs := history.cut_short(self.conversation))
        ):
            return
        # The ledger is also ahead if it was written to between the attachment and its reading.
        serial = history.saved.messages[-1].serial
        if (await self._read_tail(link, serial)).has_lost(Version(serial)):
            starts = [losses.start_of(run, run.id) for run in runs if not run.end]
            self._end_lost(starts, [run.end for run in runs if run.end])

    def _end_lost(self, starts: list[RunStart], missed_ends: list[RunEnd]) -> None:
        """End the runs that the channel has lost a part of. A viewer can only in its own fold."""
        losses.end_in_fold(self.conversation, starts)

    def _new_buffer(self, saved: Page | None = None) -> FoldBuffer:
        return FoldBuffer(keeps_unsaved=False)

    def _apply(self, message: Message) -> None:
        conversation, was_stale = self.conversation, self._buffer.is_stale
        _, update = self._buffer.apply(message)
        if self._buffer.is_stale and not was_stale:
            asyncio.get_running_loop().call_soon(self._refold)  # once for all that came together
        self._notify(update if self.conversation is conversation else Update(Reloaded()))

    def _apply_all(self, messages: list[Message]) -> None:
        for message in messages:
            self._apply(message)
        self._refold()

    def _refold(self) -> None:
        if self._buffer.is_stale:
            for update in [*self._buffer.refold(), Update(Reloaded())]:
                self._notify(update)

    async def _read_tail(self, link: Link, back_to: str, until: str | None = None) -> Tail:
        return await read_tail(link, self.name, until, back_to, is_ordered=self.enforces_rules)

    async def _read_again(self, link: Link, back_to: str) -> None:
        """Take from history whatever is still on its way here from another region."""
        self._apply_all((await self._read_tail(link, back_to)).messages)

    def _notify(self, update: Update | None) -> None:
        if update and isinstance(update.event, Answer):
            self._answered_at = time.monotonic()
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
        """Wait until the fold has the message `serial`, and all that was delivered before it."""
        if not await self.until(lambda: self._buffer.has_folded(serial), OUTAGE_SECONDS):
            raise ChannelUnavailable(f"Session {self.name} has stopped delivering.")

    async def refresh(self) -> None:
        """Wait until the fold has all that the channel has stored by now."""

        async def newest_serial() -> str:
            link = await self.sync()
            if not self.enforces_rules:
                await self._read_again(link, self.conversation.settled_serial)
                return ""
            if await link.flush(self.name):
                await self.sync()  # a reload that began meanwhile has yet to fold what came
                return max((message.serial for message in self._buffer.held), default="")
            async with aclosing(link.history(self.name, page_size=1)) as messages:
                return (await anext(messages, Message())).serial

        await self.reach(await self.with_retries(newest_serial))

    async def await_verdict(self, event_id: str) -> None:
        """Wait until a client's event, if it was published, has a verdict that can be acted on."""

        def is_here() -> bool:
            return event_id in self.conversation.received

        if not await self.until(is_here, _DELIVERY_LAG):
            await self.refresh()
        if self.enforces_rules or not await self.until(is_here, CROSSING_TIME):
            return
        # A tool cannot be taken back, so an earlier denial or Stop gets its time to arrive.
        if isinstance(self.conversation.received[event_id].event, Answer):
            while (pause := self._answered_at + CROSSING_TIME - time.monotonic()) > 0:
                await asyncio.sleep(pause)

    async def send(self, messages: Sequence[Message]) -> list[str]:
        """Publish new messages exactly once, and return their serials."""
        batch_id = uuid4().hex

        async def attempt() -> list[str]:
            return await (await self.sync()).publish(self.name, messages, batch_id)

        return await self.with_retries(attempt)

    def append(self, stream: Message, text: str) -> Awaitable[object]:
        """Publish more text for a stream. Makes one attempt."""
        if self._link and self.live:
            return self._link.append(self.name, stream, text)
        return self._sync_and_append(stream, text)

    def note_appended(self, serial: str, length: int) -> None:
        """An append was acknowledged. If the channel loses it, no delivery may have shown it."""
        if serial not in self._stored_lengths:
            self._stored_lengths = self._lengths_of_open_streams() | {serial: 0}
        self._stored_lengths[serial] += length

    def _lengths_of_open_streams(self) -> dict[str, int]:
        streams = self.conversation.state.streams if self.enforces_rules else {}
        return {serial: n for serial, n in self._stored_lengths.items() if serial in streams}

    async def _sync_and_append(self, stream: Message, text: str) -> None:
        await (await self.sync()).append(self.name, stream, text)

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
        if not self.enforces_rules and isinstance(events[0], RunStart | RunResume | StepStart):
            await self.refresh()  # work begins on the strength of these, and an echo may overtake
        for serial, reason in self._buffer.refusals:
            if serial in serials:
                raise Refused(reason)
        return serials

    async def with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` through an outage, for up to `OUTAGE_SECONDS` seconds."""
        clock = asyncio.get_running_loop().time
        give_up_at, pauses = clock() + OUTAGE_SECONDS, backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        while True:
            try:
                return await attempt()
            except (ChannelUnavailable, LedgerUnavailable, GatewayError) as error:
                # A client needs a token from its gateway to reconnect.
                is_final = isinstance(error, GatewayError) and (error.status or 500) < 500
                if is_final or clock() + (pause := next(pauses)) > give_up_at:
                    raise
            await asyncio.sleep(pause)
