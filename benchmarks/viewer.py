"""One light viewer for every stack, so that no client library's speed enters a comparison."""

import asyncio
import re
from typing import Any, Self, cast
from urllib.parse import urlsplit

import orjson
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from benchmarks.conversations import question
from benchmarks.tokens import MARK, Arrivals, now
from stepwire import Invocation
from stepwire.relay.protocol import Op
from stepwire.wire.codec import encode

_FACT = re.compile(r"(\w+)=(\d+) ")


class Socket(asyncio.Protocol):
    """A WebSocket that can drop to merely counting tokens, to keep up with a large audience."""

    def __init__(self, url: str) -> None:
        self._websocket = ClientProtocol(parse_uri(url))
        self._transport: asyncio.Transport
        self._ready: asyncio.Future[None] = asyncio.Future()
        self._uncounted = 0
        self._counted: asyncio.Future[int] = asyncio.Future()
        self.first_counted_at = 0

    async def open(self) -> Self:
        uri, loop = self._websocket.uri, asyncio.get_running_loop()
        await loop.create_connection(lambda: self, uri.host, uri.port)
        self._websocket.send_request(self._websocket.connect())
        self._flush()
        await self._ready
        return self

    def close(self) -> None:
        self._transport.abort()

    def count(self, tokens: int) -> asyncio.Future[int]:
        """Stop reading frames. The result is when the last of that many tokens came."""
        self._uncounted = tokens
        return self._counted

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._uncounted:
            self._count(data)
        elif not self._counted.done():
            self._websocket.receive_data(data)
            for event in self._websocket.events_received():
                if not isinstance(event, Frame):
                    self._opened()
                elif event.opcode is Opcode.TEXT:
                    self._receive(event.data)
            self._flush()

    def _count(self, data: bytes) -> None:
        if tokens := data.count(_COUNTED):
            self.first_counted_at = self.first_counted_at or now()
            self._uncounted -= tokens
            if not self._uncounted:
                self._counted.set_result(now())

    def _opened(self) -> None:
        self._ready.set_result(None)

    def _receive(self, data: bytes) -> None:
        pass

    def _flush(self) -> None:
        for data in self._websocket.data_to_send():
            self._transport.write(data)


_COUNTED = MARK.encode()


class Viewer(Socket):
    """Speaks Ably's protocol: it attaches, asks, and times the reply."""

    def __init__(self, relay_url: str, token: str, session_name: str, parent: str | None) -> None:
        super().__init__(f"ws://{urlsplit(relay_url).netloc}/?format=json&access_token={token}")
        self.session_name = session_name
        self.parent = parent
        """The last message, which the next question follows."""
        self.arrivals = Arrivals()
        self.facts: dict[str, int] = {}
        """What the model said of the request."""
        self.ended: asyncio.Future[str] = asyncio.Future()
        self._published = 0
        self._stored: asyncio.Future[None] = asyncio.Future()

    async def ask(self, text: str) -> Invocation:
        """Publish a question, and wait until it is stored."""
        self.arrivals, self.facts = Arrivals(), {}
        self.ended, self._stored = asyncio.Future(), asyncio.Future()
        asked = question(text, self.parent)
        messages = [encode(asked).to_ably()]
        self._send({"action": Op.MESSAGE, "msgSerial": self._published, "messages": messages})
        self._published += 1
        await self._stored
        return Invocation(self.session_name, asked.event_id)

    async def finish(self) -> None:
        if (reason := await self.ended) != "complete":
            raise AssertionError(f"A run in {self.session_name} ended as {reason}.")

    def _opened(self) -> None:
        self._send({"action": Op.ATTACH})

    def _send(self, frame: dict[str, Any]) -> None:
        self._websocket.send_text(orjson.dumps(frame | {"channel": self.session_name}))
        self._flush()

    def _receive(self, data: bytes) -> None:
        frame = orjson.loads(data)
        if frame["action"] == Op.MESSAGE:
            for message in frame["messages"]:
                self._take(message)
        elif frame["action"] == Op.ATTACHED:
            self._ready.set_result(None)
        elif frame["action"] == Op.ACK:
            self._stored.set_result(None)
        elif "error" in frame:
            waiting = self._stored if self._ready.done() else self._ready
            waiting.set_exception(AssertionError(frame["error"]["message"]))

    def _take(self, message: dict[str, Any]) -> None:
        headers = message["extras"]["ai"]["transport"]
        if message["name"] == "ai-output":
            text, self.parent = message.get("data", ""), headers["codec-message-id"]
            is_first = not self.arrivals.first_at
            self.arrivals.take(text)
            if is_first:
                self.facts |= {name: int(value) for name, value in _FACT.findall(text)}
        elif message["name"] == "ai-run-end" and not self.ended.done():
            self.ended.set_result(headers["run-reason"])
