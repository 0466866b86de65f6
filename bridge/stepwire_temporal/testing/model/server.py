"""The scripted model's socket. It speaks HTTP itself, so that it can misbehave on cue."""

import asyncio
import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence

import httptools

from stepwire_temporal.testing.model.formats import AnthropicFormat, OpenAIFormat
from stepwire_temporal.testing.model.moves import (
    Cut,
    EndEarly,
    Gate,
    Hang,
    HttpError,
    Move,
    Pause,
    Text,
)
from stepwire_temporal.testing.model.requests import ModelRequest

logger = logging.getLogger(__name__)
_connection_numbers = itertools.count(1)


class Connection(asyncio.Protocol):
    """Serves one client's requests, one after another. asyncio turns on TCP_NODELAY."""

    _transport: asyncio.Transport

    def __init__(
        self,
        choose: Callable[[ModelRequest], Sequence[Move]],
        connections: set["Connection"],
        keep_alive: bool,
    ) -> None:
        self._choose = choose
        self._connections = connections
        self._keep_alive = keep_alive
        self._number = next(_connection_numbers)
        self._parser = httptools.HttpRequestParser(self)
        self._task: asyncio.Task[None] | None = None
        self._request: ModelRequest | None = None
        self.on_message_begin()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        if self._request is not None:
            self._request.note_disconnect()
        if self._task is not None:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.drop()

    def drop(self) -> None:
        """Hang up, which does not count as the client's disconnect."""
        self._request = None
        self._transport.close()

    def on_message_begin(self) -> None:
        self._url = b""
        self._headers: dict[str, str] = {}
        self._body = bytearray()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        anthropic = self._url.partition(b"?")[0].endswith(b"/messages")
        model = "scripted"
        try:
            body = json.loads(self._body)
            if not body.get("stream"):
                raise ValueError("it only streams, so the request needs stream=true")
            model = body.get("model", model)
            self._request = ModelRequest(body, self._headers, self._number)
            moves = self._choose(self._request)
        except Exception as error:
            logger.exception("The scripted model could not answer a request")
            moves = [HttpError(400, f"The scripted model could not answer: {error!r}")]
        wire_format = AnthropicFormat(model) if anthropic else OpenAIFormat(model)
        self._task = asyncio.create_task(
            self._serve(_Response(self._transport, wire_format, self._keep_alive), moves)
        )

    async def _serve(self, response: "_Response", moves: Sequence[Move]) -> None:
        try:
            keep_open = await response.play(moves)
        except Exception:
            logger.exception("The scripted model could not play %r", moves)
            keep_open = False
        self._request = None
        if not (keep_open and self._keep_alive) or self._headers.get("connection") == "close":
            self.drop()


class _Response:
    def __init__(
        self,
        transport: asyncio.Transport,
        wire_format: OpenAIFormat | AnthropicFormat,
        keep_alive: bool,
    ) -> None:
        self._transport = transport
        self._format = wire_format
        self._headers = {} if keep_alive else {"connection": "close"}
        self._begun = False

    async def play(self, moves: Sequence[Move]) -> bool:
        """Make the moves, and say whether the connection stays open."""
        for move in moves:
            match move := Text(move) if isinstance(move, str) else move:
                case Gate():
                    await move.hold()
                case Pause():
                    await asyncio.sleep(move.seconds)
                case Hang():
                    await asyncio.Event().wait()
                case Cut():
                    return False
                case EndEarly():
                    return self._end(b"")
                case HttpError():
                    return self._fail(move)
                case _:
                    for event in self._format.encode(move):
                        self._send(event)
                        # Even with no pace, let other replies and a hang-up be noticed.
                        await asyncio.sleep(getattr(move, "pace", 0))
        return self._end(self._format.end())

    def _send(self, data: bytes, trailer: bytes = b"") -> None:
        head = b""
        if not self._begun:
            self._begun = True
            head = self._head(
                200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
            )
            data = self._format.begin() + data
        chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
        self._transport.write(head + chunk + trailer)

    def _end(self, data: bytes) -> bool:
        self._send(data, trailer=b"0\r\n\r\n")
        return True

    def _fail(self, error: HttpError) -> bool:
        if self._begun:
            return self._end(self._format.error_event(error))
        body = json.dumps(self._format.error_body(error)).encode()
        headers = {"content-type": "application/json", "content-length": str(len(body))}
        self._transport.write(self._head(error.status, {**headers, **error.headers}) + body)
        return True

    def _head(self, status: int, headers: Mapping[str, str]) -> bytes:
        lines = "".join(
            f"{name}: {text}\r\n" for name, text in {**self._headers, **headers}.items()
        )
        return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n".encode()
