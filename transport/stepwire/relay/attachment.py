"""What a connection receives: the channels that it has attached to."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Mapping

from stepwire.relay import hosted
from stepwire.relay.auth import ClientCredential
from stepwire.relay.channel import Channel
from stepwire.relay.hub import Hub
from stepwire.relay.limits import HOLD_S, MAX_CHANNELS, MAX_REWIND
from stepwire.relay.protocol import Format, Json, Op, Rejection, Socket, check_plain
from stepwire.relay.records import (
    START,
    Delivery,
    PublishRecord,
    StoredMessage,
    is_ephemeral,
    parse_position,
    position_at,
    position_text,
    version_of,
)
from stepwire.wire.message import MAX_PUBLISH_BYTES, Action

HAS_BACKLOG = 1 << 1
RESUMED = 1 << 2
ATTACH_RESUME = 1 << 5
MODE_PUBLISH = 1 << 17
MODE_SUBSCRIBE = 1 << 18
ALL_MODES = ~0xFFFF

_MODES = {"publish": MODE_PUBLISH, "subscribe": MODE_SUBSCRIBE}
_OUR_PARAMS = ("stepwireRules", "stepwireKeepsAll")
_REWIND = re.compile(r"([0-9]{1,9})([sm]?)")
_RECENT_MESSAGES = 8


class Subscriber:
    """The receiving side of one connection, with an attachment for each of its channels."""

    def __init__(self, hub: Hub, socket: Socket, id: str, query: Mapping[str, str]) -> None:
        self.hub, self.socket, self.id = hub, socket, id
        self.format = Format.named_in(query.get("format", ""))
        self.echo = query.get("echo", "").lower() != "false"
        self._attachments: dict[str, Attachment] = {}
        self._flushes: set[asyncio.Task[None]] = set()

    def send(self, frame: Json) -> None:
        self.socket.write(self.format.encode(frame))

    def hold_appends(self, name: str, is_held: bool) -> None:
        if attachment := self._attachments.get(name):
            attachment.hold_appends(is_held)

    def flush(self, name: str, number: int) -> None:
        """Acknowledge, once all that the channel has stored by now has been sent."""
        self._flushes.add(task := asyncio.create_task(self._flush(name, number)))
        task.add_done_callback(self._flushes.discard)

    async def _flush(self, name: str, number: int) -> None:
        refusal = Rejection(90001, "The connection is not attached to that channel.")
        try:
            if attachment := self._attachments.get(name):
                await attachment.flush()
                if self._attachments.get(name) is attachment:
                    self.send({"action": Op.ACK, "msgSerial": number})
                    return
        except Exception as error:
            refusal = self.hub.failures.report(error)
        self.send({"action": Op.NACK, "msgSerial": number, "error": refusal.info})

    def attach(self, name: str, frame: Json, credential: ClientCredential) -> None:
        flags, params = frame.get("flags") or 0, frame.get("params") or {}
        if not isinstance(flags, int) or not isinstance(params, dict):
            raise Rejection(40003, "flags is a number, and params an object.")
        check_plain(params)
        params = {key: str(value) for key, value in params.items() if key not in _OUR_PARAMS}
        if not self.hub.hosted:
            params["stepwireRules"] = "1"
            if not self.hub.retention:
                params["stepwireKeepsAll"] = "1"
        wanted = flags & ALL_MODES or ALL_MODES
        if "modes" in params:
            wanted = sum({_MODES.get(mode.lower(), 0) for mode in params["modes"].split(",")})
        if not (modes := wanted & _modes_allowed(credential, name)):
            raise Rejection(40160, f"This token does not open channel {name!r} in that mode.")
        self.detach(name)
        most = hosted.MAX_CHANNELS if self.hub.hosted else MAX_CHANNELS
        if len(self._attachments) >= most:
            raise Rejection(90010, f"A connection attaches to at most {most} channels.")
        self._attachments[name] = Attachment(self, self.hub.channel(name), modes, params)
        self._attachments[name].start(frame.get("channelSerial"), flags)

    def detach(self, *names: str) -> None:
        """Leave these channels, or with none named, all."""
        for name in names or list(self._attachments):
            if attachment := self._attachments.pop(name, None):
                attachment.stop()

    def fail_channel(self, name: str, rejection: Rejection) -> None:
        self.detach(name)
        error = self.hub.metrics.refused(rejection).info
        self.send({"action": Op.ERROR, "channel": name, "error": error})

    def restrict_to(self, credential: ClientCredential) -> None:
        for name, attachment in list(self._attachments.items()):
            allowed = _modes_allowed(credential, name)
            if not allowed or attachment.modes & MODE_SUBSCRIBE & ~allowed:
                self.fail_channel(name, Rejection(40160, "The new token lacks this channel."))


class Attachment:
    """One subscriber's view of one channel: the backlog from the store, and then what is live."""

    def __init__(
        self, subscriber: Subscriber, channel: Channel, modes: int, params: dict[str, str]
    ) -> None:
        self.modes = modes
        self._subscriber = subscriber
        self._channel = channel.__enter__()
        self._broadcaster = channel.broadcaster
        self._params = params
        self._always_whole = params.get("appendMode") == "full"
        self._saw_creates_from = ""
        self._saw_whole: set[str] = set()
        self._task: asyncio.Task[None] | None = None
        self._holds_appends = False
        self._held: dict[str, Delivery] = {}
        """The newest append to each stream, in the order of the log."""
        self._hold_timer: asyncio.TimerHandle | None = None
        self._delay = subscriber.hub.hosted and hosted.RegionDelay(self._arrive)
        self._broadcaster.attachments.add(self)

    def start(self, resume_from: object, flags: int) -> None:
        rewind = None if resume_from or flags & ATTACH_RESUME else self._params.get("rewind")
        self._run(lambda: self._attach(resume_from, rewind))

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        if self._delay:
            self._delay.drop_all()
        self._take_held()
        self._broadcaster.live.pop(self, None)
        self._broadcaster.attachments.remove(self)
        self._channel.__exit__()

    def hold_appends(self, is_held: bool) -> None:
        self._holds_appends = is_held
        if not is_held:
            self._release_held()

    async def flush(self) -> None:
        await self._channel.sync()
        while self._task and not self._task.done():
            await asyncio.wait([self._task])
        self._release_held()

    def receive(self, delivery: Delivery) -> None:
        is_own = delivery.record.connection == self._subscriber.id
        if self._delay and not is_own:
            self._delay.send(delivery)
        elif self._subscriber.echo or not is_own:
            (self._arrive if self._delay else self._send)(delivery)

    def _arrive(self, delivery: Delivery) -> None:
        hub, count = self._subscriber.hub, len(delivery.record.messages)
        if hub.hosted and not hub.hosted.deliveries.take(self._subscriber.id, count):
            reason = f"A connection receives at most {hosted.RATE} messages a second."
            hub.metrics.refused(Rejection(42915, reason))
            self._start_afresh(Rejection(80020, reason))
        else:
            self._send(delivery)

    def fall_behind(self, position: int) -> None:
        if self._delay:
            self._delay.flush()
        self._run(lambda: self._replay(position))

    def _send(self, delivery: Delivery) -> None:
        target = delivery.appends_to
        if self._holds_appends:
            if target and delivery.whole:
                self._hold(target, delivery)
                return
            self._release_held()
        # An append means nothing to a client that lacks the text before it.
        whole = target is not None and (self._always_whole or not self._has(target))
        if target and whole:
            if delivery.whole is None:
                return  # A later version is in the log, and will bring this text along.
            self._saw_whole.add(target)
        form, overtaken = self._subscriber.format, self._delay and self._delay.oldest
        if overtaken and overtaken.record.position < delivery.record.position:
            # A client resumes from a frame's position, and must not skip what it overtook.
            frame = self._broadcaster.frame(
                overtaken.record.previous, delivery.messages(whole), form
            )
        else:
            frame = self._broadcaster.shared_frame(delivery, form, whole)
        self._subscriber.socket.write(frame)

    def _hold(self, target: str, delivery: Delivery) -> None:
        self._held.pop(target, None)
        self._held[target] = delivery
        if not self._hold_timer:
            self._hold_timer = asyncio.get_running_loop().call_later(HOLD_S, self._release_held)

    def _release_held(self) -> None:
        form = self._subscriber.format
        for target, delivery in self._take_held().items():
            self._saw_whole.add(target)
            self._subscriber.socket.write(
                self._broadcaster.shared_frame(delivery, form, whole=True)
            )

    def _take_held(self) -> dict[str, Delivery]:
        if self._hold_timer:
            self._hold_timer.cancel()
        held, self._held, self._hold_timer = self._held, {}, None
        return held

    def _has(self, serial: str) -> bool:
        return serial > self._saw_creates_from or serial in self._saw_whole

    def _run(self, work: Callable[[], Awaitable[None]]) -> None:
        async def guarded() -> None:
            try:
                await work()
            except Rejection as rejection:
                self._subscriber.fail_channel(self._channel.name, rejection)
            except Exception as error:
                # A channel error is final for an SDK, but after a lost socket it resumes.
                self._subscriber.hub.failures.report(error)
                self._subscriber.socket.close(1012)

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
                await self._subscriber.socket.drained()
                frame = self._broadcaster.frame(position, [stored.message], self._subscriber.format)
                self._subscriber.socket.write(frame)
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
        shown = [self._broadcaster.present(each.message, self._subscriber.format) for each in found]
        return {"recent": {"messages": shown, "more": more}}

    async def _replay(self, position: int) -> None:
        """Send the log past `position`, as fast as the client reads it, and then go live."""
        latest: dict[str, StoredMessage | None] = {}
        while position != (head := self._broadcaster.position):
            records = await self._channel.history.log(position, head + 1, limit=100)
            if not records or records[0].previous != position:
                self._start_afresh(_gap())
                return
            for record in records:
                if self._subscriber.echo or record.connection != self._subscriber.id:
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
        await self._subscriber.socket.drained()
        self._send(Delivery(record, whole))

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
        self._take_held()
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
        self._subscriber.send(frame)


def _modes_allowed(credential: ClientCredential, channel: str) -> int:
    return sum(mode for right, mode in _MODES.items() if credential.allows(channel, right))


def _gap() -> Rejection:
    return Rejection(90003, "The messages after that point are gone; read the history again.")
