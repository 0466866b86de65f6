"""Ably's realtime protocol on one socket."""

import asyncio
import hashlib
import re
import secrets
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from stepwire.channel.link import EXTENSIONS, IMITATION_PREFIX
from stepwire.limits import REFUSAL_PAUSE
from stepwire.relay import hosted, limits
from stepwire.relay.appends import AgentAppend
from stepwire.relay.attachment import Subscriber
from stepwire.relay.auth import ClientCredential
from stepwire.relay.callers import is_stop
from stepwire.relay.hub import Hub
from stepwire.relay.protocol import (
    Json,
    Op,
    Rejection,
    Socket,
    channel_name,
    check_plain,
    is_name,
    read_batch,
)
from stepwire.relay.records import Publish
from stepwire.relay.replies import Answer, Replies
from stepwire.wire.identity import AGENT_ID
from stepwire.wire.message import MAX_PUBLISH_BYTES, Action

_KEY = re.compile(r"[0-9a-f]{32}")
_RENEW_AHEAD_S = 30.0
_RESEND_S = 0.25
_APPEND_TYPES = [int, str, str, str]


class RealtimeConnection:
    """One client's session with the relay: its credential, its attachments and its publishes.

    Its id is a hash of its secret key, so any relay can resume it. Nothing else needs to outlive
    the socket: clients attach again by themselves, and the log tells which frames were stored.
    """

    def __init__(self, hub: Hub, socket: Socket, query: Mapping[str, str]) -> None:
        self._is_listening = True
        self._is_slowed = self._is_agent = self._has_extensions = False
        self._hub = hub
        self._query = query
        self._resumed = bool(_KEY.fullmatch(query.get("resume", "")))
        self._resume_failed = not self._resumed and ("resume" in query or "recover" in query)
        self._key = query["resume"] if self._resumed else secrets.token_hex(16)
        digest = hashlib.sha256(self._key.encode()).hexdigest()[:16]
        self.id = IMITATION_PREFIX + digest if hub.hosted else digest
        self._subscriber = Subscriber(hub, socket, self.id, query)
        self.format, self.send = self._subscriber.format, self._subscriber.send
        self._replies = Replies(self._subscriber, hub.metrics)
        self._credential: ClientCredential
        self._timers: list[asyncio.TimerHandle] = []
        self._heartbeat = asyncio.get_running_loop().call_later(limits.HEARTBEAT_S, self._beat)
        self._rollup: hosted.Rollup | None = None
        # Resent frames must meet the log one by one, to be recognised.
        self._roll_up_from = time.monotonic() + _RESEND_S * self._resumed

    def open(self) -> None:
        query, authenticator = self._query, self._hub.authenticator
        if not query or not self._hub.accepts_sockets:  # with no query, it is ably-js's probe
            self.hang_up(1012 if query else 1000)
            return
        try:
            if token := query.get("access_token") or query.get("accessToken"):
                credential = authenticator.from_token(token)
            else:
                credential = authenticator.from_key(query.get("key", ""))
            if self._hub.hosted:
                self._rollup = hosted.Rollup.asked_for(query, self._hub.submit)
            lost = Rejection(80018, "The connection could not be resumed.")
            self._authorize(credential, lost if self._resume_failed else None)
        except Rejection as rejection:
            self._fail(Op.ERROR, rejection)

    def drain(self) -> None:
        """Take no more frames, answer those taken, and close. The client resends the rest."""
        self._is_listening = False
        self._replies.when_done(self.hang_up)

    def hang_up(self, code: int = 1012) -> None:
        """Close the socket, by default with the code that asks the client to come back."""
        self._is_listening = False
        self._subscriber.socket.close(code)

    def closed(self) -> None:
        for timer in (*self._timers, self._heartbeat):
            timer.cancel()
        self._subscriber.detach()

    def receive(self, raw: bytes) -> None:
        if not self._is_listening:
            return
        try:
            frame = self.format.decode(raw)
            if not isinstance(frame, dict):
                raise Rejection(40000, "A frame is an object.")
            self._handle(frame)
        except Rejection as rejection:
            self._fail(Op.ERROR, rejection)

    def _beat(self) -> None:
        """Ably's SDKs count only its own heartbeats as signs of life, not WebSocket pings."""
        self._heartbeat = asyncio.get_running_loop().call_later(limits.HEARTBEAT_S, self._beat)
        self.send({"action": Op.HEARTBEAT})

    def _handle(self, frame: Json) -> None:
        past_rate = self._meter(frame)
        match frame.get("action"):
            case Op.APPEND if self._has_extensions:
                self._append(frame.get("appends"))
            case Op.HOLD if self._has_extensions:
                name = _echoable(frame.get("channel"))
                self._subscriber.hold_appends(name, bool(frame.get("held")))
            case Op.FLUSH if self._has_extensions:
                self._subscriber.flush(_echoable(frame.get("channel")), _number_of(frame))
            case Op.MESSAGE | Op.PRESENCE | Op.OBJECT | Op.ANNOTATION:
                self._publish(frame, past_rate)
            case Op.ATTACH:
                name = _echoable(frame.get("channel"))
                try:
                    self._subscriber.attach(channel_name(name), frame, self._credential)
                except Rejection as rejection:
                    self._subscriber.fail_channel(name, rejection)
            case Op.DETACH:
                self._subscriber.detach(name := _echoable(frame.get("channel")))
                self.send({"action": Op.DETACHED, "channel": name})
            case Op.HEARTBEAT:
                echoed = {"id": frame["id"]} if is_name(frame.get("id")) else {}
                self.send({"action": Op.HEARTBEAT, **echoed})
            case Op.AUTH:
                self._renew(frame.get("auth"))
            case Op.CLOSE:
                self._replies.when_done(self._confirm_close)
            case _:
                raise Rejection(40000, "The frame's action is not one that a client may send.")

    def _meter(self, frame: Json) -> Rejection | None:
        """Count a caller's frame. Past their rate, the socket is not read for a while."""
        if self._hub.hosted or self._is_agent:
            return None
        channel = frame.get("channel")
        # An anonymous caller's allowance goes by the session, so naming another's must not use it.
        if not (is_name(channel) and self._credential.allows(channel, "subscribe", "publish")):
            channel = self.id
        try:
            self._slow_down(self._hub.callers.request(self._credential, channel))
        except Rejection as rejection:
            self._slow_down(REFUSAL_PAUSE)
            return rejection
        return None

    def _slow_down(self, seconds: float) -> None:
        def resume() -> None:
            self._is_slowed = False
            if not self._replies.is_paused:
                self._subscriber.socket.resume_reading()

        if seconds and not self._is_slowed:
            self._is_slowed = True
            self._subscriber.socket.pause_reading()
            asyncio.get_running_loop().call_later(seconds, resume)

    def _publish(self, frame: Json, past_rate: Rejection | None) -> None:
        number = _number_of(frame)
        answer = self._replies.expect(number)
        try:
            if frame["action"] != Op.MESSAGE:
                raise Rejection(40000, "The relay has no presence, objects or annotations.")
            channel = channel_name(frame.get("channel"))
            messages, size = read_batch(frame.get("messages"))
        except Rejection as rejection:
            answer(rejection)
            return
        # After a failed resume ably-python resends its old numbers, and then starts again at 0.
        frames = () if self._resume_failed else (number,)
        publish = Publish(
            channel, messages, size, self._credential, answer, self.id, frames, self._resumed
        )
        if past_rate and not is_stop(publish):
            answer(past_rate)
        elif self._rollup and time.monotonic() >= self._roll_up_from:
            self._rollup.submit(publish)
        else:
            self._hub.submit(publish)

    def _append(self, appends: Any) -> None:
        """Text for any number of streams. A client never sends one again, unlike a publish."""
        if not (isinstance(appends, list) and all(map(_is_append, appends))):
            raise Rejection(40000, "appends is a list of [number, channel, serial, text].")
        self._replies.expect_appends([append[0] for append in appends])
        is_the_agent, stored = self._credential.client_id == AGENT_ID, []
        for number, channel, serial, text in appends:
            append = AgentAppend(self.id, serial, text)
            if is_the_agent and self._hub.append_at_once(channel, append):
                stored.append(number)
            else:
                answer = partial(self._replies.answer_appends, [number])
                self._submit_append(channel, append, answer)
        if stored:
            self._replies.answer_appends(stored)

    def _submit_append(self, channel: str, append: AgentAppend, answer: Answer) -> None:
        message = {"action": Action.APPEND.value, "serial": append.serial, "data": append.text}
        try:
            channel_name(channel)
            messages, size = read_batch([message])
        except Rejection as rejection:
            answer(rejection)
            return
        self._hub.submit(Publish(channel, messages, size, self._credential, answer, self.id))

    def _renew(self, auth: Any) -> None:
        token = auth.get("accessToken") if isinstance(auth, dict) else None
        credential = self._hub.authenticator.from_token(token)
        if self._credential.client_id not in (None, "*"):
            credential = credential.acting_as(self._credential.client_id)
        self._authorize(credential)
        self._subscriber.restrict_to(credential)

    def _authorize(self, credential: ClientCredential, error: Rejection | None = None) -> None:
        self._credential = credential = credential.acting_as(self._query.get("clientId"))
        self._is_agent = credential.may_update("*")
        self._has_extensions = self._is_agent and not self._hub.hosted
        for timer in self._timers:
            timer.cancel()
        if credential.expires:
            left = credential.expires - time.time()
            later = asyncio.get_running_loop().call_later
            self._timers = [
                later(max(left - _RENEW_AHEAD_S, left / 2), self.send, {"action": Op.AUTH}),
                later(left, self._fail, Op.DISCONNECTED, Rejection(40142, "The token expired.")),
            ]
        details: Json = {
            "connectionKey": self._key,
            "maxMessageSize": MAX_PUBLISH_BYTES,
            "maxFrameSize": limits.MAX_FRAME_BYTES,
            "connectionStateTtl": 120_000,
            "maxIdleInterval": int(limits.HEARTBEAT_S * 1500),
        }
        if self._has_extensions:
            details[EXTENSIONS] = 1
        if credential.client_id:
            details["clientId"] = credential.client_id
        frame = {"action": Op.CONNECTED, "connectionId": self.id, "connectionDetails": details}
        self.send({**frame, "error": error.info} if error else frame)

    def _confirm_close(self) -> None:
        self.send({"action": Op.CLOSED})
        self.hang_up(1000)

    def _fail(self, action: Op, rejection: Rejection) -> None:
        self.send({"action": action, "error": self._hub.metrics.refused(rejection).info})
        self.hang_up(1000)


def _number_of(frame: Json) -> int:
    number = frame.get("msgSerial")
    if type(number) is not int or not 0 <= number < 2**53:
        raise Rejection(40000, "A publish needs a msgSerial.")
    return number


def _is_append(append: Any) -> bool:
    return type(append) is list and [*map(type, append)] == _APPEND_TYPES and 0 <= append[0] < 2**53


def _echoable(name: Any) -> str:
    """A channel name that is at least fit to be sent back, with the error about it."""
    if not isinstance(name, str):
        raise Rejection(40010, "The frame names no channel.")
    check_plain(name)
    return name
