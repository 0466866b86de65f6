"""The seam between sessions and whatever carries their messages."""

import asyncio
import functools
import logging
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import httpx
from websockets import WebSocketException

from stepwire.channel.tokens import Token, TokenSource
from stepwire.errors import (
    ChannelUnavailable,
    ConfigurationError,
    LimitExceeded,
    Refused,
    StepwireError,
)
from stepwire.wire.message import Action, Message

Json = dict[str, Any]
log = logging.getLogger(__name__)

REQUEST_TIMEOUT = 10.0
IMITATION_PREFIX = "hosted-"
"""Starts a connection's id on a relay that imitates hosted Ably."""
EXTENSIONS = "stepwireFrames"
"""In the `connectionDetails` of a connection on which the relay takes our own kinds of frame."""
LIMIT_CODE = 42990
"""The relay's code for a caller past their `Limits`. The message ends with the seconds to wait."""
GAP_CODE = 90003
"""Ably's code for a channel whose messages cannot be recovered, as after its deletion."""
SILENT_LOGGER = logging.Logger("silent", logging.CRITICAL)
"""For `websockets`, whose debug log has the request line, and so the key or token."""
_NETWORK_ERRORS = (TimeoutError, OSError, EOFError, WebSocketException, httpx.HTTPError)


class Op(IntEnum):
    """The `action` of a frame."""

    HEARTBEAT = 0
    ACK = 1
    NACK = 2
    CONNECTED = 4
    DISCONNECTED = 6
    CLOSE = 7
    CLOSED = 8
    ERROR = 9
    ATTACH = 10
    ATTACHED = 11
    DETACH = 12
    DETACHED = 13
    PRESENCE = 14
    MESSAGE = 15
    AUTH = 17
    OBJECT = 19
    ANNOTATION = 21
    # The rest are ours, for a relay that names `EXTENSIONS` when it accepts a connection.
    APPEND = 100
    APPENDED = 101
    HOLD = 102
    FLUSH = 103


class AttachResult(NamedTuple):
    """Where live delivery begins, and what the server promises."""

    position: str | None
    ended: asyncio.Event
    """Set once delivery has stopped: at a detach, a gap in the channel, or the link's loss."""
    enforces_rules: bool
    keeps_all: bool = False
    """Whether nothing ever expires, so that the channel begins where its session does."""


class Link(Protocol):
    """One connection, from its opening to its loss. It never reconnects or resends.

    Methods raise `Refused` when the server says no, and `ChannelUnavailable` when trying again,
    perhaps on a new link, may work.
    """

    lost: asyncio.Event

    async def attach(self, channel: str, deliver: Callable[[Message], None]) -> AttachResult:
        """Start live delivery, without gaps until it has `ended`.

        It is in serial order if the server enforces our rules, and else in each publisher's order.
        """

    async def detach(self, channel: str) -> None:
        """Stop live delivery."""

    async def publish(
        self, channel: str, messages: Sequence[Message], batch_id: str | None = None
    ) -> list[str]:
        """Publish new messages, or one change, and return serials. A `batch_id` lands only once."""

    def append(self, channel: str, stream: Message, text: str) -> Awaitable[object]:
        """Publish more text for a stream, whose headers are and stay those of `stream`."""

    def hold_appends(self, channel: str, is_held: bool) -> None:
        """Let the server deliver appends late and merged, or have it stop and deliver them now.

        They still come ahead of any other message, and within about a second. A new attachment
        holds none, and neither does a server that cannot.
        """

    async def flush(self, channel: str) -> bool:
        """Wait until an attachment has had all that is stored. False if the server cannot tell."""

    async def publish_as(
        self, token: Token, channel: str, messages: Sequence[Message], batch_id: str
    ) -> list[str]:
        """Publish new messages as another token's holder, in a request that needs no new socket."""

    def history(
        self, channel: str, *, until: str | None = None, page_size: int = 100
    ) -> AsyncGenerator[Message, None]:
        """Stored messages, newest first. Those after `until`, an attachment's position, may be
        left out.
        """

    async def erase(self, channel: str) -> None:
        """Delete a channel's history. Only the relay can."""

    async def close(self) -> None:
        """Give the link up."""


class BaseLink:
    """What every link does: it attaches, delivers, and ends at the first sign of trouble."""

    def __init__(self, token: Token, renew: TokenSource) -> None:
        self.lost = asyncio.Event()
        self._token, self._renew = token, renew
        self._place = token.relay_url or "hosted Ably"
        self._failure: StepwireError = ChannelUnavailable(f"No connection to {self._place}.")
        self._receivers: dict[str, Callable[[Message], None]] = {}
        self._ended: dict[str, asyncio.Event] = {}
        self._replies: dict[int | str, asyncio.Future[Json]] = {}
        self._deadlines: set[asyncio.Timeout] = set()
        self._connected = asyncio.Event()

    async def open(self) -> None:
        self._running = asyncio.create_task(self._run())
        self._running.add_done_callback(self._note_end)
        try:
            async with self._deadline():
                await self._connected.wait()
        except BaseException:
            self._lose()
            raise

    async def close(self) -> None:
        self._lose()
        await asyncio.wait([self._running], timeout=1)

    async def detach(self, channel: str) -> None:
        self._stop_delivering(channel)
        async with self._deadline():
            await self._send({"action": Op.DETACH, "channel": channel})

    async def publish(
        self, channel: str, messages: Sequence[Message], batch_id: str | None = None
    ) -> list[str]:
        raise NotImplementedError

    def append(self, channel: str, stream: Message, text: str) -> Awaitable[object]:
        return self.publish(channel, [replace(stream, action=Action.APPEND, data=text)])

    def hold_appends(self, channel: str, is_held: bool) -> None:
        """Ably's protocol has no way to."""

    async def flush(self, channel: str) -> bool:
        return False

    async def _run(self) -> None:
        """Connect, and hold the connection until it ends or this is cancelled."""
        raise NotImplementedError

    async def _send(self, frame: Json) -> None:
        raise NotImplementedError

    async def _attach(
        self, channel: str, deliver: Callable[[Message], None], **fields: Any
    ) -> tuple[Json, asyncio.Event]:
        """The server's reply, and `AttachResult.ended`."""
        self._receivers[channel] = deliver
        ended = self._ended.setdefault(channel, asyncio.Event())
        try:
            reply = await self._ask(channel, {"action": Op.ATTACH, "channel": channel, **fields})
        except StepwireError:
            self._stop_delivering(channel)
            raise
        return reply, ended

    def _stop_delivering(self, channel: str) -> None:
        self._receivers.pop(channel, None)
        if ended := self._ended.pop(channel, None):
            ended.set()

    async def _ask(self, key: int | str, frame: Json) -> Json:
        """Send a frame, and wait for the reply that names `key`: a channel, or a frame's number."""
        waiting = self._replies[key] = asyncio.get_running_loop().create_future()
        try:
            async with self._deadline():
                await self._send(frame)
                reply: Json = await waiting
        finally:
            self._replies.pop(key, None)
        if reply["action"] in (Op.ACK, Op.ATTACHED):
            return reply
        error = reply.get("error") or {}
        raise server_error(error.get("code"), error.get("statusCode"), error.get("message"))

    def _route(self, key: Any, frame: Json) -> None:
        """Take in a frame that is about one channel, or one publish."""
        action, deliver = frame["action"], self._receivers.get(key)
        if action == Op.MESSAGE and deliver:
            for raw in frame.get("messages") or ():
                raw.setdefault("timestamp", frame.get("timestamp"))
                self._deliver(key, Message.from_ably(raw))
        elif (waiting := self._replies.get(key)) and not waiting.done():
            if action in (Op.ACK, Op.ATTACHED, Op.ERROR) or frame.get("error"):
                waiting.set_result(frame)
        elif action == Op.ATTACHED and (frame.get("error") or {}).get("code") == GAP_CODE:
            self._stop_delivering(key)  # the other sessions on the link have missed nothing
        elif deliver and action in (Op.ATTACHED, Op.DETACHED, Op.ERROR):
            self._lose()  # the server broke this channel's continuity

    def _deliver(self, channel: str, message: Message) -> None:
        if deliver := self._receivers.get(channel):
            try:
                deliver(message)
            except Exception:  # other sessions share the link
                log.exception("A message on %s could not be taken in.", channel)

    def _note_end(self, running: asyncio.Task[None]) -> None:
        error = None if running.cancelled() else running.exception()
        if error and not isinstance(error, (*_NETWORK_ERRORS, StepwireError)):
            log.error("The link to %s failed.", self._place, exc_info=error)
        self._lose()

    @asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        """Bound a request by the loss of the link, which a silence counts as."""
        if not self.lost.is_set():
            self._deadlines.add(deadline := asyncio.timeout(REQUEST_TIMEOUT))
            try:
                async with deadline:
                    yield
                return
            except _NETWORK_ERRORS:
                pass
            finally:
                self._deadlines.discard(deadline)
            self._lose()
        raise type(self._failure)(*self._failure.args)

    def _lose(self, code: int = 0, reason: str = "") -> None:
        if self.lost.is_set():
            return
        self.lost.set()
        for channel in [*self._receivers]:
            self._stop_delivering(channel)
        self._running.cancel()
        if 40100 <= code < 40140:
            self._failure = ConfigurationError(f"{self._place} refused us: {reason}")
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)


def batch(messages: Sequence[Message], batch_id: str | None) -> list[Json]:
    """Messages in Ably's form, with the ids by which a server knows a repeat."""
    if batch_id is None:
        return [message.to_ably() for message in messages]
    return [{**each.to_ably(), "id": f"{batch_id}:{n}"} for n, each in enumerate(messages)]


def server_error(code: int | None, status: int | None, reason: str | None) -> StepwireError:
    """Our error for one of Ably's."""
    code, status = code or 0, status or 500
    if code == LIMIT_CODE:
        wait = re.search(r"([0-9]+) s\.$", reason or "")
        return LimitExceeded(reason or "", float(wait[1]) if wait else None)
    if status == 429 or status >= 500 or code // 10000 in (8, 9) or 40140 <= code < 40150:
        return ChannelUnavailable(f"The channel is unavailable: {reason}")
    return Refused(reason)


@functools.cache
def tls_context() -> ssl.SSLContext:
    """One TLS context for a process. Loading the certificates blocks for tens of milliseconds."""
    return httpx.create_ssl_context()
