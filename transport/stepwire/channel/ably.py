"""A `Link` on the `ably` package. Every gap in that package is dealt with here.

The package keeps the socket, acknowledgements, token renewal and REST. We take over the rest:

- Its recovery can stall, hang a publish or append text twice, so a link ends at the first sign of
  trouble, and whoever used it catches up from history on a new one.
- Its channel objects drop a whole frame or page over one undecodable message, and hide the attach
  position, so frames and history are read raw.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import httpx
from ably import AblyException, AblyRealtime
from ably.http import http as ably_http
from ably.types.tokendetails import TokenDetails
from websockets import WebSocketException

from stepwire.channel.link import IMITATION_PREFIX, Attachment, hosted_channel
from stepwire.channel.pacing import Pacer
from stepwire.channel.tls import tls_context
from stepwire.channel.tokens import Token
from stepwire.errors import ChannelUnavailable, ConfigurationError, Refused, StepwireError
from stepwire.wire.message import Message

T = TypeVar("T")

REQUEST_TIMEOUT = 10.0
_ERROR, _ATTACH, _ATTACHED, _DETACH, _DETACHED, _MESSAGE = 9, 10, 11, 12, 13, 15
_MUTABLE_MESSAGES_OFF, _ANOTHER_REGION = 93002, 40024
_NEEDS_MUTABLE_MESSAGES = (
    "This channel's messages cannot be appended to (Ably error 93002). Switch on the "
    "mutableMessages rule for the namespace stepwire and, if a session's name has a colon, for "
    "the part before it."
)

# It logs every refusal as an error, and URLs with tokens in them. We raise what matters.
logging.getLogger("ably").propagate = False


class AblyLink:
    """See `Link`."""

    def __init__(self, token: Token, renew: Callable[[], Awaitable[Token]]) -> None:
        self.lost = asyncio.Event()
        self._is_hosted = token.relay_url is None
        self._place = token.relay_url or "hosted Ably"
        self._failure: StepwireError = ChannelUnavailable(f"No connection to {self._place}.")
        self._receivers: dict[str, Callable[[Message], None]] = {}
        self._replies: dict[str, asyncio.Future[dict[str, Any]]] = {}
        self._attach_options = {"params": {"stepwireRecent": "1"}} if token.relay_url else {}
        self._recent: dict[str, dict[str, Any] | None] = {}
        """The newest history of each channel, if that came with its attachment."""
        self._deadlines: set[asyncio.Timeout] = set()
        self._pacer: Pacer | None = None
        self._closing: asyncio.Task[None] | None = None

        async def renewed(_: Any) -> Any:
            return _token_details(await renew())

        self._client = _realtime(
            auto_connect=False,
            token_details=_token_details(token),
            auth_callback=renewed,
            **_relay_options(token.relay_url),
        )
        self._manager = self._client.connection.connection_manager
        self._manager.on_channel_message = self._on_frame

    async def open(self) -> None:
        connected = asyncio.Event()

        def on_state(change: Any) -> None:
            if change.current == "connected":
                connected.set()
            elif change.current != "connecting":
                self._lose(change.reason)

        self._manager.on("connectionstate", on_state)
        self._manager.on("transport.pending", self._watch_transport)
        self._client.connect()
        try:
            await self._bounded(connected.wait())
        except BaseException:
            self._lose()
            raise
        self._is_hosted |= (self._manager.connection_id or "").startswith(IMITATION_PREFIX)

    def _channel(self, session: str) -> str:
        return hosted_channel(session) if self._is_hosted else session

    def _watch_transport(self, transport: Any) -> None:
        # The package notices a refused or dropped socket only by timeout.
        def watch_socket() -> None:
            transport.ws_connect_task.add_done_callback(lambda _: loop.call_later(0.01, self._lose))

        loop = asyncio.get_running_loop()
        loop.call_soon(watch_socket)
        restart_idle_timer = transport.on_activity

        # It starts a timer task for every frame, though a running timer checks the time anyway.
        def on_activity() -> None:
            transport.last_activity = time.time() * 1000
            if transport.idle_timer is None:
                restart_idle_timer()

        transport.on_activity = on_activity
        handle_any_frame = transport.on_protocol_message

        # It also spells out every frame for a debug log, whether or not that is on.
        async def on_protocol_message(frame: dict[str, Any]) -> None:
            if frame.get("action") == _MESSAGE:
                on_activity()
                self._on_frame(frame)
            else:
                await handle_any_frame(frame)

        transport.on_protocol_message = on_protocol_message

    async def attach(self, channel: str, deliver: Callable[[Message], None]) -> Attachment:
        channel = self._channel(channel)
        self._receivers[channel] = deliver
        reply = await self._ask({"action": _ATTACH, "channel": channel, **self._attach_options})
        if reply["action"] != _ATTACHED:
            self._receivers.pop(channel, None)
            raise _translate(AblyException.from_dict(reply.get("error") or {}))
        guarded = "stepwireRules" in (reply.get("params") or {})
        if not guarded and self._pacer is None:
            self._pacer = Pacer()
        self._recent[channel] = reply.get("recent")
        return Attachment(reply.get("channelSerial"), guarded)

    async def detach(self, channel: str) -> None:
        channel = self._channel(channel)
        self._receivers.pop(channel, None)
        self._recent.pop(channel, None)
        await self._bounded(self._send({"action": _DETACH, "channel": channel}))

    async def publish(
        self, channel: str, messages: Sequence[Message], batch_id: str | None = None
    ) -> list[str]:
        raw = [message.to_ably() for message in messages]
        if batch_id:
            for index, message in enumerate(raw):
                message["id"] = f"{batch_id}:{index}"
        if self._pacer:
            await self._pacer.admit(len(raw))
        frame = {"action": _MESSAGE, "channel": self._channel(channel), "messages": raw}
        serials: list[str] = (await self._bounded(self._send(frame))).serials
        if batch_id and not (serials and all(serials)):
            raise ConfigurationError(_NEEDS_MUTABLE_MESSAGES)
        return serials

    async def history(
        self, channel: str, *, until: str | None = None, page_size: int = 100
    ) -> AsyncGenerator[Message, None]:
        channel, oldest = self._channel(channel), ""
        if until and (recent := self._recent.pop(channel, None)):
            for message in map(Message.from_ably, recent["messages"]):
                yield message
                oldest = message.serial
            if not recent["more"]:
                return
        path = f"/channels/{quote(channel, safe='')}/messages"
        query = {"limit": page_size} | ({"fromSerial": until} if until else {})
        page = await self._bounded(self._client.request("GET", path, version="5", params=query))
        given: set[str] = set()
        while page is not None:
            if not page.success:
                code = int(page.error_code or page.status_code * 100)
                if code == _ANOTHER_REGION and until:  # only the attachment's own knows `until`
                    async with aclosing(self.history(channel, page_size=page_size)) as unbounded:
                        async for message in unbounded:
                            if message.serial not in given:
                                yield message
                    return
                raise _translate(AblyException(page.error_message, page.status_code, code))
            for message in map(Message.from_ably, page.items):
                if not oldest or message.serial < oldest:
                    given.add(message.serial)
                    yield message
            page = await self._bounded(page.next())

    async def erase(self, channel: str) -> None:
        path = f"/channels/{quote(self._channel(channel), safe='')}"
        await self._bounded(self._client.http.delete(path))

    async def close(self) -> None:
        self._lose()
        if self._closing:
            await asyncio.wait([self._closing], timeout=1)

    async def _send(self, frame: dict[str, Any]) -> Any:
        return await self._manager.send_protocol_message(frame)

    async def _ask(self, frame: dict[str, Any]) -> dict[str, Any]:
        reply: asyncio.Future[dict[str, Any]] = asyncio.Future()
        self._replies[frame["channel"]] = reply
        try:
            await self._bounded(self._send(frame))
            return await self._bounded(reply)
        finally:
            self._replies.pop(frame["channel"], None)

    def _on_frame(self, frame: dict[str, Any]) -> None:
        channel, action = frame.get("channel", ""), frame["action"]
        reply, deliver = self._replies.get(channel), self._receivers.get(channel)
        if action == _MESSAGE and deliver:
            for raw in frame.get("messages") or ():
                raw.setdefault("timestamp", frame.get("timestamp"))
                deliver(Message.from_ably(raw))
        elif reply and not reply.done():
            if action in (_ATTACHED, _ERROR) or frame.get("error"):
                reply.set_result(frame)
        elif deliver and action in (_ATTACHED, _DETACHED, _ERROR):
            self._lose()  # the server broke this channel's continuity

    async def _bounded(self, request: Awaitable[T]) -> T:
        """Await `request`, but not past the loss of the link, which a silence counts as."""
        deadline = asyncio.timeout(0 if self.lost.is_set() else REQUEST_TIMEOUT)
        self._deadlines.add(deadline)
        try:
            async with deadline:
                return await request
        except AblyException as error:
            if not self.lost.is_set():
                raise _translate(error) from None
        except (TimeoutError, OSError, WebSocketException, httpx.HTTPError):
            pass
        finally:
            self._deadlines.discard(deadline)
        self._lose()
        raise type(self._failure)(*self._failure.args)

    def _lose(self, reason: Any = None) -> None:
        if self.lost.is_set():
            return
        self.lost.set()
        if isinstance(reason, AblyException) and 40100 <= reason.code < 40140:
            self._failure = ConfigurationError(f"{self._place} refused us: {reason.message}")
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
        self._manager.request_state = lambda *_, **__: None  # stops it from reconnecting
        self._closing = asyncio.create_task(self._dispose())

    async def _dispose(self) -> None:
        transport, self._manager.transport = self._manager.transport, None
        self._manager.pending_message_queue.clear()
        self._manager.queued_messages.clear()
        await self._manager.close_impl()
        await self._client.http.close()
        if transport:
            await transport.dispose()


def _realtime(**options: Any) -> Any:
    # It has no option for a TLS context, and would load the certificate store at every reconnect.
    http = httpx.AsyncClient(verify=tls_context())
    ably_http.httpx = SimpleNamespace(AsyncClient=lambda **_: http)
    try:
        return AblyRealtime(**options)
    finally:
        ably_http.httpx = httpx


def _token_details(token: Token) -> Any:
    # Without the client id beside it, the package rejects its own token.
    return TokenDetails(token=token.token, client_id=token.client_id, expires=token.expires)


def _relay_options(relay_url: str | None) -> dict[str, Any]:
    if relay_url is None:
        return {"fallback_hosts": []}  # trying those would block the event loop
    url = urlsplit(relay_url)
    return {
        # The socket's URL ignores the port option and REST adds its own, which the slash cuts
        # off. The dot keeps a bare host name from being taken for one of Ably's.
        "endpoint": f"{url.netloc}/.",
        "tls": url.scheme == "https",
        "fallback_hosts": [],
        "connectivity_check_url": f"{relay_url}/time",
    }


def _translate(error: Any) -> StepwireError:
    code, status = error.code or 0, error.status_code or 500
    if code == _MUTABLE_MESSAGES_OFF:
        return ConfigurationError(_NEEDS_MUTABLE_MESSAGES)
    if status == 429 or status >= 500 or code // 10000 in (8, 9) or 40140 <= code < 40150:
        return ChannelUnavailable(f"The channel is unavailable: {error.message}")
    return Refused(error.message)
