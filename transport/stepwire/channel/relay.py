"""Links to our own relay: over a WebSocket, or within the process."""

import asyncio
import itertools
import ssl
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from urllib.parse import quote

import httpx
import orjson
from starlette.types import ASGIApp
from starlette.types import Message as AsgiEvent
from websockets.asyncio.client import connect
from websockets.asyncio.server import broadcast
from websockets.exceptions import InvalidStatus

from stepwire.channel.appends import Appends
from stepwire.channel.link import (
    EXTENSIONS,
    IMITATION_PREFIX,
    SILENT_LOGGER,
    AttachResult,
    BaseLink,
    Json,
    Op,
    batch,
    server_error,
    tls_context,
)
from stepwire.channel.tokens import Token, TokenSource
from stepwire.errors import ChannelUnavailable, StepwireError
from stepwire.local_relays import OWN_RELAY, local_relay
from stepwire.wire.message import Message, json_text


def link_to_relay(token: Token, renew: TokenSource) -> "RelayLink":
    if relay := local_relay(token.relay_url):
        return InProcessLink(token, renew, relay)
    if token.relay_url == OWN_RELAY:
        raise ChannelUnavailable(
            "The gateway's relay does not run on this event loop. Use it within the gateway's "
            "lifespan, or set STEPWIRE_RELAY_URL to the gateway's address."
        )
    return WebSocketLink(token, renew)


class RelayLink(BaseLink):
    """A `Link` that speaks the relay's frames and REST routes, whatever carries them."""

    _http: httpx.AsyncClient
    is_imitation = False
    """Whether the relay has turned out to imitate hosted Ably."""

    def __init__(self, token: Token, renew: TokenSource) -> None:
        super().__init__(token, renew)
        self._numbers = itertools.count()
        self._recent: dict[str, Json | None] = {}
        """The newest history of each channel, if that came with its attachment."""
        self._appends: Appends | None = None
        """None unless the relay takes our own kinds of frame."""
        self._held: set[str] = set()

    async def attach(self, channel: str, deliver: Callable[[Message], None]) -> AttachResult:
        self._held.discard(channel)
        reply, ended = await self._attach(channel, deliver, params={"stepwireRecent": "1"})
        self._recent[channel] = reply.get("recent")
        params = reply["params"]
        return AttachResult(
            reply["channelSerial"], ended, "stepwireRules" in params, "stepwireKeepsAll" in params
        )

    async def detach(self, channel: str) -> None:
        self._recent.pop(channel, None)
        self._held.discard(channel)
        await super().detach(channel)

    async def publish(
        self, channel: str, messages: Sequence[Message], batch_id: str | None = None
    ) -> list[str]:
        number, raw = next(self._numbers), batch(messages, batch_id)
        frame = {"action": Op.MESSAGE, "channel": channel, "msgSerial": number, "messages": raw}
        serials: list[str] = (await self._ask(number, frame))["res"][0]["serials"]
        return serials

    def append(self, channel: str, stream: Message, text: str) -> Awaitable[object]:
        if self._appends is None or self.lost.is_set():
            return super().append(channel, stream, text)
        return self._appends.add(channel, stream.serial, text)

    def hold_appends(self, channel: str, is_held: bool) -> None:
        if self._appends and is_held != (channel in self._held) and channel in self._receivers:
            self._held ^= {channel}
            self._write({"action": Op.HOLD, "channel": channel, "held": is_held})

    async def flush(self, channel: str) -> bool:
        if not (self._appends and channel in self._receivers):
            return False
        number = next(self._numbers)
        await self._ask(number, {"action": Op.FLUSH, "channel": channel, "msgSerial": number})
        return True

    async def publish_as(
        self, token: Token, channel: str, messages: Sequence[Message], batch_id: str
    ) -> list[str]:
        body = json_text(batch(messages, batch_id))
        response = await self._request("POST", channel, "/messages", body, token)
        serials: list[str] = response.json()["serials"]
        return serials

    async def history(
        self, channel: str, *, until: str | None = None, page_size: int = 100
    ) -> AsyncGenerator[Message, None]:
        query = f"limit={page_size}" + (f"&fromSerial={until}" if until else "")
        if until and (recent := self._recent.pop(channel, None)):
            for raw in recent["messages"]:
                yield Message.from_ably(raw)
            if not recent["more"]:
                return
            query += f"&cursor={recent['messages'][-1]['serial']}"
        while query:
            page = await self._request("GET", channel, f"/messages?{query}")
            for raw in orjson.loads(page.content):
                yield Message.from_ably(raw)
            query = page.links.get("next", {}).get("url", "").partition("?")[2]

    async def erase(self, channel: str) -> None:
        await asyncio.shield(self._request("DELETE", channel))  # in process, this task does it

    async def _request(
        self, method: str, channel: str, rest: str = "", body: str = "", token: Token | None = None
    ) -> httpx.Response:
        # Escaped dots keep the names "." and ".." from being taken for steps in the path.
        path = f"/channels/{quote(channel, safe='').replace('.', '%2E')}{rest}"
        headers = {"Authorization": f"Bearer {(token or self._token).token}"}
        async with self._deadline():
            response = await self._http.request(method, path, content=body, headers=headers)
        if response.is_success:
            return response
        is_ours = "X-Ably-Errorcode" in response.headers  # and not a proxy's
        error: Json = response.json()["error"] if is_ours else {"message": response.reason_phrase}
        raise server_error(error.get("code"), response.status_code, error["message"])

    def _receive(self, text: str | bytes) -> None:
        frame = orjson.loads(text)
        action = frame["action"]
        if self._appends and action == Op.APPENDED:
            self._appends.take(frame["receipts"])
        elif (key := frame.get("channel", frame.get("msgSerial"))) is not None:
            self._route(key, frame)
        elif action == Op.CONNECTED:
            self.is_imitation = frame["connectionId"].startswith(IMITATION_PREFIX)
            if EXTENSIONS in frame["connectionDetails"] and not self._appends:
                self._appends = Appends(self._write, self._lose)
            self._connected.set()
        elif action == Op.AUTH:
            self._renewing = asyncio.create_task(self._send_new_token())
        elif action in (Op.ERROR, Op.DISCONNECTED):
            self._lose(frame["error"]["code"], frame["error"]["message"])

    def _write(self, frame: Json) -> None:
        """Send with no wait for the socket: each stream has at most one append under way."""
        raise NotImplementedError

    def _lose(self, code: int = 0, reason: str = "") -> None:
        super()._lose(code, reason)
        if self._appends:
            self._appends.fail(self._failure)

    async def _send_new_token(self) -> None:
        with suppress(StepwireError):  # then the link lasts as long as its old token
            self._token = await self._renew()
            async with self._deadline():
                await self._send({"action": Op.AUTH, "auth": {"accessToken": self._token.token}})


class WebSocketLink(RelayLink):
    """A link to a relay in another process."""

    async def _run(self) -> None:
        try:
            await self._listen()
        except InvalidStatus as error:
            self._failure = ChannelUnavailable(
                f"{self._place} answered a WebSocket with HTTP {error.response.status_code}. "
                "If a relay runs there, let the proxy in front of it pass WebSocket upgrades."
            )
        except ssl.SSLCertVerificationError as error:
            self._failure = ChannelUnavailable(
                f"The certificate of {self._place} is not trusted: {error.verify_message}. "
                "For a private authority, set SSL_CERT_FILE."
            )

    async def _listen(self) -> None:
        tls = tls_context() if self._place.startswith("https") else None
        self._http = httpx.AsyncClient(base_url=self._place, verify=tls or False, timeout=None)
        async with (
            self._http,
            connect(
                f"ws{self._place.removeprefix('http')}/?accessToken={quote(self._token.token)}",
                ssl=tls,
                compression=None,
                max_size=None,
                max_queue=None,
                ping_interval=10,
                ping_timeout=15,
                close_timeout=1,
                logger=SILENT_LOGGER,
            ) as self._socket,
        ):
            while True:
                self._receive(await self._socket.recv(decode=False))

    async def _send(self, frame: Json) -> None:
        await self._socket.send(json_text(frame))

    def _write(self, frame: Json) -> None:
        broadcast([self._socket], json_text(frame))  # the library's only way to send at once


class InProcessLink(RelayLink):
    """A link that calls a relay's ASGI app, and so meets the same checks as any other client."""

    def __init__(self, token: Token, renew: TokenSource, relay: ASGIApp) -> None:
        super().__init__(token, renew)
        self._relay = relay
        self._http = httpx.AsyncClient(
            base_url="http://localhost", transport=httpx.ASGITransport(relay)
        )
        self._events: asyncio.Queue[AsgiEvent] = asyncio.Queue()

    async def _run(self) -> None:
        async def take(event: AsgiEvent) -> None:
            if event["type"] == "websocket.send":
                self._receive(event["text"])

        self._events.put_nowait({"type": "websocket.connect"})
        query = f"accessToken={quote(self._token.token)}".encode()
        scope = {"type": "websocket", "path": "/", "headers": [(b"host", b"localhost")]}
        await self._relay(scope | {"query_string": query}, self._events.get, take)

    async def _send(self, frame: Json) -> None:
        self._write(frame)

    def _write(self, frame: Json) -> None:
        self._events.put_nowait({"type": "websocket.receive", "text": json_text(frame)})
