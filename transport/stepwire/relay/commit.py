"""Turning publishes into one commit: duplicates, rights, rules and serials."""

import hashlib
import time

from stepwire.fold.rules import Rules
from stepwire.relay import hosted
from stepwire.relay.history import HistoryReader
from stepwire.relay.limits import MAX_STREAM_BYTES
from stepwire.relay.protocol import Json, Rejection
from stepwire.relay.records import (
    Clock,
    Delivery,
    LastFrames,
    LogTail,
    PageBreak,
    Publish,
    PublishRecord,
    PublishResult,
    StoredMessage,
    as_event,
    data_size,
    is_ephemeral,
    parse_position,
    position_at,
    position_text,
    version_of,
)
from stepwire.relay.stores.base import Commit, Store
from stepwire.wire.events import AGENT_EVENTS, Output
from stepwire.wire.identity import AGENT_ID
from stepwire.wire.message import SAVED, Action, Message

_NO_FRAME = -1
_ONLY_TEXT = {"action", "serial", "data"}


class PendingCommit:
    """Publishes that will be stored together. `rules` is None when imitating hosted Ably.

    The rules cannot be rolled back, so they learn of a publish as late as they can: a commit of
    one publish that loses a race with another relay has left them untouched.
    """

    def __init__(
        self,
        channel: str,
        store: Store,
        clock: Clock,
        tail: LogTail,
        last_frames: LastFrames,
        rules: Rules | None,
    ) -> None:
        self._channel = channel
        self._store = store
        self._clock = clock
        self._last_frames = last_frames
        self._rules = rules
        self._unapplied: list[Message] = []
        self._receipts: dict[str, dict[int, list[str]]] = {}
        self.tail = tail.copy()
        self.commit = Commit(after=tail.head)
        self.deliveries: list[Delivery] = []
        self.rules_moved = False

    async def add(self, publish: Publish) -> PublishResult:
        self.apply_rules()
        first = publish.messages[0]
        try:
            if first.get("name") == SAVED and self._rules is not None:
                return self._note_saved(publish)
            serials = None if "id" in first else await self._resent(publish)
            if not serials:
                write = self._change(publish, first) if first["action"] else self._create(publish)
                serials = await write
        except Rejection as rejection:
            return rejection
        # A repeat too: the first one may have been stored by a commit whose sync failed.
        self.commit.sync = self.commit.sync or any(map(_needs_sync, publish.messages))
        return serials

    def apply_rules(self) -> None:
        if self._rules is not None:
            for event in self._unapplied:
                self.rules_moved = True
                self._rules.apply(event)
        self._unapplied = []

    def _note_saved(self, publish: Publish) -> PublishResult:
        """It is for the relay alone, so it is neither logged nor delivered."""
        publish.credential.require(self._channel, "message-update-any")
        serial = publish.messages[0].get("data", "")
        if len(publish.messages) > 1 or parse_position(serial) is None:
            raise Rejection(40003, f"{SAVED} is published on its own, with a serial as its data.")
        # It cannot vouch for what is yet to be published.
        serial = min(serial, position_text(self.tail.head + 1))
        self.commit.saved = max(serial, self.commit.saved or "")
        return [None]

    async def _create(self, publish: Publish) -> list[str]:
        senders = [self._sender(publish, each, each.get("name")) for each in publish.messages]
        ids = [
            _scoped_id(sender, message["id"])
            for sender, message in zip(senders, publish.messages, strict=True)
            if "id" in message
        ]
        known = await self._known(ids) if ids else {}
        position = self._clock.after(self.tail.head)
        timestamp = position // 1000
        serials, created = [], []
        for index, (message, sender) in enumerate(zip(publish.messages, senders, strict=True)):
            if ids and ids[index] in known:
                serials.append(known[ids[index]])
                continue
            serials.append(serial := f"{position_text(position)}:{index:03d}")
            version = {"serial": serial, "timestamp": timestamp}
            message = {"id": serial, **message, **version, "version": version}
            if sender:
                message["clientId"] = sender
            if publish.connection:
                message["connectionId"] = publish.connection
            created.append(message)
        if not created:
            return serials

        cut = self._break_before(created[0])
        self._obey_rules(created)
        for message in created:
            if not is_ephemeral(message):
                stored = StoredMessage(message, cut, data_size(message))
                self.commit.messages[message["serial"]] = stored.dump()
                self.tail.open[message["serial"]] = stored
                cut = PageBreak.NEVER
        self.commit.ids.update(zip(ids, serials, strict=False))
        self._log(publish, position, created, None)
        return serials

    async def _change(self, publish: Publish, request: Json) -> list[str]:
        target = await self._target(request["serial"])
        known = target.message
        sender = self._sender(publish, request, request.get("name", known.get("name")))
        self._require_right_to_change(publish, request, sender, known)

        position = self._clock.after(self.tail.head)
        serial = f"{position_text(position)}:000"
        version = {**request.get("version", {}), "serial": serial, "timestamp": position // 1000}
        if sender:
            version["clientId"] = sender
        change = {**known, "action": request["action"], "version": version}
        for field in ("name", "extras"):
            if field in request:
                change[field] = request[field]
        if request["action"] == Action.APPEND:
            _require_appendable(known, request)
            change["data"] = request.get("data", "")
        elif "data" in request:
            change.pop("encoding", None)
            change["data"] = request["data"]
        if "encoding" in request:
            change["encoding"] = request["encoding"]

        changed = target.after(change)
        if changed.size > MAX_STREAM_BYTES:
            raise Rejection(40009, f"A message grows to at most {MAX_STREAM_BYTES} bytes.")
        is_only_text = request["action"] == Action.APPEND and request.keys() <= _ONLY_TEXT
        if not (is_only_text and self._is_open_stream(request["serial"], sender)):
            self._obey_rules([change])
        self._log(publish, position, [change], changed)
        return [serial]

    def _log(
        self, publish: Publish, position: int, messages: list[Json], changed: StoredMessage | None
    ) -> None:
        tail = self.tail
        settles = messages[0]["action"] != Action.APPEND or tail.is_due_to_settle
        if settles:
            latest = {serial: tail.open[serial] for serial in tail.unsettled}
            if changed:
                latest[changed.message["serial"]] = changed
            self.commit.messages.update((serial, each.dump()) for serial, each in latest.items())
            self.commit.settled = position
        record = PublishRecord(
            position, tail.head, messages, publish.connection, publish.frames, settles
        )
        self.commit.records.append((position, record.dump()))
        self.deliveries.append(tail.advance(record, changed))
        if publish.connection and publish.frames:
            serials = [version_of(message) for message in messages]
            receipts = self._receipts.setdefault(publish.connection, {})
            receipts.update(dict.fromkeys(publish.frames, serials))

    def _obey_rules(self, messages: list[Json]) -> None:
        if self._rules is not None:
            events = [as_event(message) for message in messages]
            if reason := self._rules.refusal(events):
                raise Rejection(40900, reason)
            self._unapplied = events

    def _is_open_stream(self, serial: str, sender: str | None) -> bool:
        """Whether more text under the same headers would count, and change no rule's state."""
        state = self._rules.state if self._rules else None
        return state is not None and serial in state.streams and sender == state.agent_id

    def _break_before(self, message: Json) -> PageBreak:
        if self._rules is None:
            return PageBreak.NEW_TURN
        if not self._rules.at_rest:
            return PageBreak.NEVER
        event = Message.from_ably(message)
        asks = event.name == "ai-input" and "run-id" not in event.transport
        return (
            PageBreak.NEW_TURN
            if asks or not (event.name or "").startswith("ai-")
            else PageBreak.AT_REST
        )

    def _sender(self, publish: Publish, message: Json, name: str | None) -> str | None:
        sender = publish.credential.sender(message.get("clientId"))
        unsigned = sender is None and self._rules is not None and name in AGENT_EVENTS
        return AGENT_ID if unsigned and publish.credential.may_update(self._channel) else sender

    def _require_right_to_change(
        self, publish: Publish, request: Json, sender: str | None, target: Json
    ) -> None:
        right = "message-delete" if request["action"] == Action.DELETE else "message-update"
        own = sender is not None and sender == target.get("clientId")
        if not (own and publish.credential.allows(self._channel, f"{right}-own")):
            publish.credential.require(self._channel, f"{right}-any")

    async def _target(self, serial: str) -> StoredMessage:
        if stored := self.tail.open.get(serial):
            return stored
        if body := self.commit.messages.get(serial):
            return StoredMessage.load(body)
        if stored := await HistoryReader(self._store, self._channel).stored(serial):
            return stored
        raise Rejection(40400, f"The channel has no message with serial {serial!r}.")

    async def _known(self, ids: list[str]) -> dict[str, str]:
        known = await self._store.serials(self._channel, ids) | self.commit.ids
        if self._rules is None:
            oldest = position_text(position_at(time.time() - hosted.IDEMPOTENCY_S))
            return {each: serial for each, serial in known.items() if serial > oldest}
        return known

    async def _resent(self, publish: Publish) -> list[str] | None:
        """The serials that this very frame got before, if the log holds it."""
        if not (publish.connection and publish.frames):
            return None
        number = publish.frames[0]
        receipts = self._receipts.setdefault(publish.connection, {})
        last = self._last_frames.get(publish.connection, None if publish.resumed else _NO_FRAME)
        if number not in receipts and (last is None or number <= last):
            last = await self._read_receipts(publish.connection, number)
            if number not in receipts and number < last and publish.messages[0]["action"]:
                raise Rejection(50000, "This change was turned away once, and later ones were not.")
        return receipts.get(number)

    async def _read_receipts(self, connection: str, first: int) -> int:
        """Note the connection's stored frames from `first` on, and return its last one."""
        last = _NO_FRAME
        async for record in HistoryReader(self._store, self._channel).log_backwards():
            if record.connection == connection and record.frames:
                last = max(last, record.frames[-1])
                serials = [version_of(message) for message in record.messages]
                self._receipts[connection].update(dict.fromkeys(record.frames, serials))
                if record.frames[0] <= first:
                    break
        self._last_frames[connection] = last
        return last


def _needs_sync(message: Json) -> bool:
    """All but tokens, and a step's other output: the step's end syncs those, or it is retried."""
    if message["action"] == Action.APPEND or is_ephemeral(message):
        return False
    event = Message.from_ably(message)
    return not (event.name == Output.NAME and event.transport.get("step-id"))


def _require_appendable(target: Json, append: Json) -> None:
    if target["action"] == Action.DELETE:
        raise Rejection(40000, "The message has been deleted.")
    encodings = {each.get("encoding") for each in (target, append) if "data" in each}
    if not (encodings <= {None} or encodings == {"base64"}):
        raise Rejection(40013, "Only text can be appended to text, and bytes to bytes.")


def _scoped_id(sender: str | None, message_id: str) -> str:
    """One publisher's ids must not shadow another's."""
    return hashlib.blake2b(f"{sender or ''}\n{message_id}".encode(), digest_size=16).hexdigest()
