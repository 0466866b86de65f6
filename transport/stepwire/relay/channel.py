"""One channel on one relay: it orders writes, stores them, and only then delivers them."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from stepwire.relay import hosted
from stepwire.relay.appends import AgentAppend, plain_append
from stepwire.relay.commit import PendingCommit
from stepwire.relay.failure_log import FailureLog
from stepwire.relay.history import HistoryReader
from stepwire.relay.protocol import Format, Json, Op
from stepwire.relay.records import (
    START,
    Clock,
    Delivery,
    LastFrames,
    LogTail,
    Publish,
    PublishRecord,
    PublishResult,
    StoredMessage,
    as_event,
    position_text,
)
from stepwire.relay.retention import Expiry, find_expiry
from stepwire.relay.rules import ChannelRules, load_rules
from stepwire.relay.stores.base import Store, StoreUnavailable

logger = logging.getLogger("stepwire.relay")

_GROUP_PUBLISHES = 128
_GROUP_BYTES = 256 * 1024
_CONTENTION_S = 5.0
_RETRY_S = 0.5


class Recipient(Protocol):
    """What a broadcaster delivers to."""

    def receive(self, delivery: Delivery) -> None: ...

    def fall_behind(self, position: int) -> None:
        """The broadcaster has left `position` without delivering what came next."""


class Broadcaster:
    """The fan-out of one channel's stored records to its attachments."""

    def __init__(self, channel: str, has_serials: bool) -> None:
        self.position = START
        self.attachments: set[Recipient] = set()
        self.live: dict[Recipient, None] = {}
        """The attachments that have had everything up to `position`."""
        self._channel = channel
        self._has_serials = has_serials

    def deliver(self, delivery: Delivery) -> None:
        if delivery.record.previous != self.position:
            self.jump(delivery.record.previous)
        self.position = delivery.record.position
        for recipient in tuple(self.live):
            recipient.receive(delivery)

    def jump(self, position: int) -> None:
        left, self.position = self.position, position
        behind, self.live = self.live, {}
        for recipient in behind:
            recipient.fall_behind(left)

    def present(self, message: Json, form: Format) -> Json:
        return form.present(message if self._has_serials else hosted.without_serials(message))

    def shared_frame(self, delivery: Delivery, form: Format, whole: bool) -> bytes:
        variant = (form is Format.JSON) + 2 * whole
        if (frame := delivery.frames[variant]) is None:
            frame = self.frame(delivery.record.position, delivery.messages(whole), form)
            delivery.frames[variant] = frame
        return frame

    def frame(self, position: int, messages: list[Json], form: Format) -> bytes:
        frame = {
            "action": Op.MESSAGE,
            "channel": self._channel,
            "channelSerial": position_text(position),
            "timestamp": position // 1000,
            "messages": [self.present(message, form) for message in messages],
        }
        return form.encode(frame)


class Channel:
    """A channel in memory. Use it inside `with`, which keeps it from being dropped as idle."""

    def __init__(
        self,
        name: str,
        store: Store,
        clock: Clock,
        failures: FailureLog,
        *,
        enforces_rules: bool,
        has_serials: bool,
        on_idle: Callable[[str], None],
    ) -> None:
        self.name = name
        self.history = HistoryReader(store, name)
        self.broadcaster = Broadcaster(name, has_serials)
        self.users = 0
        self._store = store
        self._clock = clock
        self._failures = failures
        self._enforces_rules = enforces_rules
        self._on_idle = on_idle
        self._lock = asyncio.Lock()
        self._queue: deque[Publish] = deque()
        self.worker: asyncio.Task[None] | None = None
        self._tail: LogTail | None = None
        self._rules: ChannelRules | None = None
        self._last_frames = LastFrames()
        self._announced: int | None = START
        self._contended_until = 0.0

    def __enter__(self) -> "Channel":
        self.users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.users -= 1
        if not self.users:
            self._on_idle(self.name)

    @property
    def size(self) -> int:
        """Roughly, its bytes in memory."""
        open_messages = self._tail.open.values() if self._tail else ()
        return sum(each.size for each in open_messages) + (self._rules.size if self._rules else 0)

    def submit(self, publish: Publish) -> None:
        self._queue.append(publish)
        self._wake()

    def append_at_once(self, append: AgentAppend) -> bool:
        """Store and deliver it, with no wait. If that cannot be done, it has to be submitted."""
        tail, rules = self._tail, self._rules
        if not (tail and rules) or rules.needs_whole_log or self.worker or self._lock.locked():
            return False
        if not (planned := plain_append(append, tail, rules.state, self._clock)):
            return False
        record, grown = planned
        if not self._store.append_at_once(self.name, tail.head, record.position, record.dump()):
            return False
        self.broadcaster.deliver(tail.advance(record, grown))
        return True

    def announce(self, head: int | None) -> None:
        """Hear of a write, perhaps by another relay. None means that anything may have changed."""
        if self._announced is not None:
            self._announced = head and max(head, self._announced)
        if self._behind:
            self._wake()

    async def sync(self) -> None:
        """Bring the broadcaster up to everything that any relay has acknowledged."""
        async with self._lock:
            await self._catch_up()

    async def erase(self) -> None:
        async with self._lock:
            self._tail = None
            await self._store.erase(self.name)
            await self._catch_up()

    async def expire(self, cutoff: int, unsaved_cutoff: int) -> Expiry:
        """Remove the turns that are older than the cutoff, but for those that the ledger lacks."""
        async with self._lock:
            tail = await self._catch_up()
            saved = await self._store.saved(self.name) if self._enforces_rules else None
            expiry = await find_expiry(self.history, tail, cutoff, saved, unsaved_cutoff)
            if expiry.is_total and tail.head < cutoff:
                tail = await self._ready_to_write()
                if tail.head < cutoff and (self._rules is None or self._rules.at_rest):
                    self._tail = None
                    await self._store.erase(self.name, tail.head)
                    await self._catch_up()
                    self._report_loss(expiry.first_unsaved)
                    return expiry
            if boundary := expiry.boundary:
                await self._store.expire(self.name, int(boundary.partition(":")[0]))
                tail.forget_before(boundary)
                if expiry.first_unsaved < boundary:
                    self._report_loss(expiry.first_unsaved)
            return expiry

    def _report_loss(self, serial: str) -> None:
        if serial:
            logger.warning("Removed turns of %r, from %s, that no ledger saved.", self.name, serial)

    @property
    def _behind(self) -> bool:
        """Whether someone attached here is waiting for what this relay has not read yet."""
        stale = self._announced is None or self._announced > self.broadcaster.position
        return stale and bool(self.broadcaster.attachments)

    def _wake(self) -> None:
        if not self.worker:
            self.__enter__()
            self.worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        try:
            while self._queue or self._behind:
                if self._queue:
                    async with self._lock:
                        await self._write_group()
                else:
                    await self._follow()
        finally:
            self.worker = None
            self.__exit__()

    async def _follow(self) -> None:
        head, self._announced = self._announced, START
        try:
            async with self._lock:
                await self._catch_up(head)
        except Exception as error:
            self._failures.report(error)
            self._announced = None
            await asyncio.sleep(_RETRY_S)

    async def _write_group(self) -> None:
        group = [self._queue.popleft()]
        if time.monotonic() > self._contended_until:
            size = group[0].size
            while self._queue and len(group) < _GROUP_PUBLISHES and size < _GROUP_BYTES:
                group.append(self._queue.popleft())
                size += group[-1].size
        try:
            outcomes = await self._try_to_write(group)
            if outcomes is None:
                # Another relay writes here too. Single publishes are cheap to try again.
                self._queue.extendleft(reversed(group[1:]))
                del group[1:]
                self._contended_until = time.monotonic() + _CONTENTION_S
            while outcomes is None:
                if time.monotonic() > self._contended_until:
                    raise StoreUnavailable("other relays kept writing to the channel first")
                await self._catch_up()
                outcomes = await self._try_to_write(group)
        except Exception as error:
            self._tail = self._announced = None
            outcomes = [self._failures.report(error)] * len(group)
        for publish, outcome in zip(group, outcomes, strict=True):
            publish.answer(outcome)

    async def _try_to_write(self, group: list[Publish]) -> list[PublishResult] | None:
        """None if another relay wrote first: then even the refusals rest on old state."""
        tail = await self._ready_to_write()
        pending = PendingCommit(
            self.name, self._store, self._clock, tail, self._last_frames, self._rules
        )
        outcomes = [await pending.add(publish) for publish in group]
        if self._rules is not None:
            if self._rules.needs_whole_log:
                return await self._try_to_write(group)
            self._rules.add_snapshot(pending.commit)
        if not await self._store.commit(self.name, pending.commit):
            if pending.rules_moved:
                self._rules = None
            return None
        if pending.commit.records:
            self._failures.note_write()
        self._tail = pending.tail
        pending.apply_rules()
        for delivery in pending.deliveries:
            self._last_frames.note(delivery.record)
            self.broadcaster.deliver(delivery)
        return outcomes

    async def _ready_to_write(self) -> LogTail:
        tail = self._tail
        if tail is None or (self._enforces_rules and self._rules is None):
            tail = await self._load(with_rules=self._enforces_rules)
        if self._rules is not None and self._rules.needs_whole_log:
            tail = await self._load(with_rules=True, whole=True)
        return tail

    async def _catch_up(self, head: int | None = None) -> LogTail:
        if self._tail is not None:
            if head is None:
                head = (await self._store.tip(self.name)).head
            elif head <= self._tail.head:
                return self._tail
            if head >= self._tail.head and await self._read_log(self._tail, head):
                return self._tail
        return await self._load(with_rules=False)

    async def _load(self, *, with_rules: bool, whole: bool = False) -> LogTail:
        """Only a writer needs the rules, so attaching costs the same on a channel of any length."""
        self._tail = self._rules = None
        self._last_frames.clear()
        tip = await self._store.tip(self.name)
        self._clock.observe(tip.floor)
        if with_rules:
            self._rules = await load_rules(self._store, self.name, tip.settled + 1, whole=whole)
        if not tip.settled <= self.broadcaster.position <= tip.head:
            self.broadcaster.jump(tip.settled)
        tail = LogTail(tip.settled)
        if not await self._read_log(tail, tip.head):
            raise StoreUnavailable("the channel's log changed while it was read")
        self._tail = tail
        return tail

    async def _read_log(self, tail: LogTail, head: int) -> bool:
        """Take in the records up to `head`. False if some of them are gone."""
        while tail.head < head:
            records = await self.history.log(tail.head)
            if not records or records[0].previous != tail.head:
                return False
            for record in records:
                delivery = tail.advance(record, await self._changed_by(record, tail))
                self._last_frames.note(record)
                if self._rules is not None:
                    for message in record.messages:
                        self._rules.apply(as_event(message))
                if record.position > self.broadcaster.position:
                    self.broadcaster.deliver(delivery)
        return True

    async def _changed_by(self, record: PublishRecord, tail: LogTail) -> StoredMessage | None:
        change = record.messages[0]
        if not change["action"]:
            return None
        if stored := tail.open.get(change["serial"]):
            return stored.after(change)
        body = await self._store.message(self.name, change["serial"])
        return StoredMessage.load(body).after(change) if body else None
