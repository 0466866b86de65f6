"""One connection's view of one channel: first the backlog from the store, then the live feed."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from stepwire.relay.channel import Channel, Delivery, unavailable
from stepwire.relay.hosted import RegionDelay
from stepwire.relay.limits import MAX_REWIND
from stepwire.relay.protocol import (
    ATTACH_RESUME,
    HAS_BACKLOG,
    MODE_SUBSCRIBE,
    RESUMED,
    Json,
    Op,
    Rejection,
)
from stepwire.relay.records import (
    START,
    Accepted,
    PublishRecord,
    StoredMessage,
    is_ephemeral,
    parse_position,
    position_at,
    position_text,
    version_of,
)
from stepwire.wire.message import MAX_PUBLISH_BYTES, Action

if TYPE_CHECKING:
    from stepwire.relay.connection import RealtimeConnection

_REWIND = re.compile(r"([0-9]{1,9})([sm]?)")
_RECENT_MESSAGES = 8


class Attachment:
    def __init__(
        self, connection: "RealtimeConnection", channel: Channel, modes: int, params: dict[str, str]
    ) -> None:
        self.modes = modes
        self._connection = connection
        self._channel = channel.__enter__()
        self._broadcaster = channel.broadcaster
        self._params = params
        self._always_whole = params.get("appendMode") == "full"
        self._saw_creates_from = ""
        self._saw_whole: set[str] = set()
        self._task: asyncio.Task[None] | None = None
        self._delay = None if "stepwireRules" in params else RegionDelay(self._arrive)
        self._broadcaster.attachments.add(self)

    def start(self, resume_from: object, flags: int) -> None:
        rewind = None if resume_from or flags & ATTACH_RESUME else self._params.get("rewind")
        self._run(lambda: self._attach(resume_from, rewind))

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        if self._delay:
            self._delay.drop_all()
        self._broadcaster.live.pop(self, None)
        self._broadcaster.attachments.remove(self)
        self._channel.__exit__()

    def receive(self, delivery: Delivery) -> None:
        is_own = delivery.record.connection == self._connection.id
        if self._delay and not is_own:
            self._delay.send(delivery)
        elif self._connection.echo or not is_own:
            self._arrive(delivery)

    def _arrive(self, delivery: Delivery) -> None:
        connection = self._connection
        if connection.outbound and not connection.outbound.take(len(delivery.record.messages)):
            self._start_afresh(connection.over_outbound_rate())
        else:
            self._send(delivery)

    def fall_behind(self, position: int) -> None:
        if self._delay:
            self._delay.flush()
        self._run(lambda: self._replay(position))

    def _send(self, delivery: Delivery) -> None:
        target = delivery.appends_to
        # An append means nothing to a client that lacks the text before it.
        whole = target is not None and (self._always_whole or not self._has(target))
        if target and whole:
            if delivery.whole is None:
                return  # A later version is in the log, and will bring this text along.
            self._saw_whole.add(target)
        form = self._connection.format
        overtaken = self._delay and self._delay.oldest
        if overtaken and overtaken.record.position < delivery.record.position:
            # A client resumes from a frame's position, and must not skip what it overtook.
            frame = self._broadcaster.frame(
                overtaken.record.previous, delivery.messages(whole), form
            )
        else:
            frame = delivery.frame(form, whole)
        self._connection.write(frame)

    def _has(self, serial: str) -> bool:
        return serial > self._saw_creates_from or serial in self._saw_whole

    def _run(self, work: Callable[[], Awaitable[None]]) -> None:
        async def guarded() -> None:
            try:
                await work()
            except Rejection as rejection:
                self._connection.fail_channel(self._channel.name, rejection)
            except Exception as error:
                # A channel error is final for an SDK, but after a lost socket it resumes.
                unavailable(error)
                self._connection.hang_up()

        self._task = asyncio.create_task(guarded())

    async def _attach(self, resume_from: object, rewind: str | None) -> None:
        await self._channel.sync()
        position = self._broadcaster.position
        if not self.modes & MODE_SUBSCRIBE:
            self._confirm(position, RESUMED if resume_from else 0)
        elif not resume_from:
            backlog = await self._rewind(rewind, position) if rewind else []
            wants_recent = "stepwireRecent" in self._params and "stepwireRules" in self._params
            recent = await self._recent(position) if wants_recent else {}
            self._confirm(position, HAS_BACKLOG if backlog else 0, **recent)
            for stored in reversed(backlog):
                await self._connection.drained()
                frame = self._broadcaster.frame(position, [stored.message], self._connection.format)
                self._connection.write(frame)
            await self._replay(position)
        elif (since := parse_position(resume_from)) is not None and await self._can_resume(since):
            self._confirm(since, RESUMED | (HAS_BACKLOG if since < position else 0))
            await self._replay(since)
        else:
            self._start_afresh(_gap())

    async def _can_resume(self, since: int) -> bool:
        if since >= self._broadcaster.position:
            return since == self._broadcaster.position
        following = await self._channel.history.log(since, limit=1)
        return bool(following) and following[0].previous == since

    async def _rewind(self, rewind: str, position: int) -> list[StoredMessage]:
        wanted = _REWIND.fullmatch(rewind)
        cap = _REWIND.fullmatch(self._params.get("rewindLimit", str(MAX_REWIND)))
        if not wanted or not cap:
            raise Rejection(40003, "rewind is a count, or a time such as 30s or 2m.")
        amount, unit = int(wanted[1]), wanted[2]
        oldest = position_at(time.time() - amount * (60 if unit == "m" else 1)) if unit else START
        limit = min(MAX_REWIND if unit else amount, int(cap[1]), MAX_REWIND)
        found, _ = await self._channel.history.page(
            position_text(oldest), position_text(position + 1), limit, backwards=True
        )
        return found

    async def _recent(self, position: int) -> Json:
        """The last few messages, which spare most of our own readers a request for history."""
        found, more = await self._channel.history.page(
            position_text(START), position_text(position + 1), _RECENT_MESSAGES, backwards=True
        )
        if sum(stored.size for stored in found) > MAX_PUBLISH_BYTES:
            return {}
        shown = [
            self._broadcaster.present(stored.message, self._connection.format) for stored in found
        ]
        return {"recent": {"messages": shown, "more": more}}

    async def _replay(self, position: int) -> None:
        """Send the log past `position`, as fast as the client reads it, and then go live."""
        latest: dict[str, StoredMessage | None] = {}
        while position != self._broadcaster.position:
            records = await self._channel.history.log(
                position, self._broadcaster.position + 1, limit=100
            )
            if not records or records[0].previous != position:
                self._start_afresh(_gap())
                return
            for record in records:
                if self._connection.echo or record.connection != self._connection.id:
                    await self._replay_record(record, latest)
            position = records[-1].position
        self._broadcaster.live[self] = None

    async def _replay_record(
        self, record: PublishRecord, latest: dict[str, StoredMessage | None]
    ) -> None:
        record.messages = [message for message in record.messages if not is_ephemeral(message)]
        if not record.messages:
            return
        whole: Json | None = None
        first = record.messages[0]
        serial, version = first["serial"], version_of(first)
        if first["action"] == Action.APPEND and (self._always_whole or not self._has(serial)):
            if serial not in latest or ((known := latest[serial]) and known.version < version):
                latest[serial] = await self._channel.history.latest(serial)
            if (known := latest[serial]) and known.version == version:
                whole = known.message
        await self._connection.drained()
        self._send(Delivery(self._broadcaster, Accepted(record, whole)))

    def _start_afresh(self, reason: Rejection) -> None:
        """Go on from now. ATTACHED without RESUMED tells the client that it missed something."""
        if self._delay:
            self._delay.drop_all()
        self._confirm(self._broadcaster.position, 0, reason)
        self._broadcaster.live[self] = None

    def _confirm(
        self, position: int, flags: int, error: Rejection | None = None, **extra: Json
    ) -> None:
        self._saw_creates_from = position_text(position + 1)
        self._saw_whole.clear()
        frame: Json = {
            "action": Op.ATTACHED,
            "channel": self._channel.name,
            "channelSerial": position_text(position),
            "flags": self.modes | flags,
            "params": self._params,
            **extra,
        }
        if error:
            frame["error"] = error.info
        self._connection.send(frame)


def _gap() -> Rejection:
    return Rejection(90003, "The messages after that point are gone; read the history again.")
