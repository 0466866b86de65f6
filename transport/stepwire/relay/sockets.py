"""The socket under a connection. uvicorn hands it over on an upgrade, so tokens skip ASGI."""

import asyncio
import logging
import time
from typing import cast
from urllib.parse import parse_qsl

from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from stepwire.relay import limits
from stepwire.relay.connection import Connection
from stepwire.relay.hub import Hub
from stepwire.relay.origins import Origins
from stepwire.relay.protocol import Op

_LINGER_S = 2.0
_SEND_AT_BYTES = 64 * 1024
_DATA = (Opcode.TEXT, Opcode.BINARY, Opcode.CONT)
# At debug level, websockets logs the request line, which holds the key or token.
_SILENT = logging.Logger("stepwire.relay.websocket", logging.CRITICAL)


class Sockets(set["Socket"]):
    """The open sockets of one relay."""

    def __init__(self) -> None:
        self._with_output: list[Socket] = []

    def send_soon(self, socket: "Socket") -> None:
        if not self._with_output:
            asyncio.get_running_loop().call_soon(self._send)
        self._with_output.append(socket)

    async def drain(self, timeout: float) -> None:
        for socket in list(self):
            socket.drain()
        deadline = time.monotonic() + timeout
        while self and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for socket in list(self):
            socket.abort()

    def _send(self) -> None:
        sockets, self._with_output = self._with_output, []
        for socket in sockets:
            socket.send_now()


class Socket(asyncio.Protocol):
    def __init__(self, hub: Hub, origins: Origins, sockets: Sockets) -> None:
        self._hub = hub
        self._origins = origins
        self._sockets = sockets
        self._protocol = ServerProtocol(max_size=limits.MAX_FRAME_BYTES, logger=_SILENT)
        self._transport: asyncio.Transport
        self._timer: asyncio.TimerHandle
        self._connection: Connection | None = None
        self._fragments = bytearray()
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._heard = time.monotonic()
        self._writable = asyncio.Event()
        self._writable.set()
        self._open = True
        self._listening = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._sockets.add(self)
        self._timer = asyncio.get_running_loop().call_later(limits.HEARTBEAT_S, self._beat)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open = self._listening = False
        self._timer.cancel()
        self._sockets.discard(self)
        if self._connection:
            self._connection.closed()
            self._connection = None

    def data_received(self, data: bytes) -> None:
        self._heard = time.monotonic()
        self._protocol.receive_data(data)
        for event in self._protocol.events_received():
            if isinstance(event, Request):
                self._handshake(event)
            elif event.__class__ is Frame and event.opcode in _DATA and self._listening:
                self._receive(event)
        self._write_protocol_output()
        if self._protocol.close_expected() or self._protocol.handshake_exc:
            self.close()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def pause_reading(self) -> None:
        if self._open:
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        if self._open:
            self._transport.resume_reading()

    def write(self, data: bytes) -> None:
        """What is written in one turn of the event loop goes out in one system call."""
        if not self._open:
            return
        if not self._unsent:
            self._sockets.send_soon(self)
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        if self._unsent_bytes > _SEND_AT_BYTES:
            self.send_now()

    def send_now(self) -> None:
        unsent, self._unsent, self._unsent_bytes = self._unsent, [], 0
        if unsent and not self._transport.is_closing():
            self._transport.write(b"".join(unsent))
            if self._transport.get_write_buffer_size() > limits.MAX_BUFFERED_BYTES:
                self._hub.metrics.slow_readers.inc()
                self.abort()

    async def drained(self) -> None:
        while not self._writable.is_set():
            await self._writable.wait()

    def drain(self) -> None:
        """Take no more frames, answer those taken, and close. The client resends the rest."""
        self._listening = False
        if self._connection:
            self._connection.replies.when_done(self.close)
        else:
            self.close()

    def close(self, code: int = CloseCode.SERVICE_RESTART) -> None:
        if not self._open:
            return
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(code)
        self._write_protocol_output()
        self.send_now()
        self._open = self._listening = False
        # Closing with input unread would reset the socket, and could lose the last frames sent.
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_LINGER_S, self.abort)
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self._transport.write_eof()

    def abort(self) -> None:
        self._open = self._listening = False
        self._transport.abort()

    def _handshake(self, request: Request) -> None:
        origin, host = (",".join(request.headers.get_all(name)) for name in ("Origin", "Host"))
        if reason := self._origins.refusal(origin, host):
            response = self._protocol.reject(403, reason)
        elif self._hub.draining:
            response = self._protocol.reject(503, "The relay is shutting down.")
        else:
            response = self._protocol.accept(request)
        self._protocol.send_response(response)
        self._write_protocol_output()
        query = dict(parse_qsl(request.path.partition("?")[2]))
        if response.status_code == 101 and query:
            self._connection = Connection(self._hub, self, query)
            self._connection.open()
        else:
            self.close(CloseCode.NORMAL_CLOSURE)  # With no query, it is ably-js's probe.

    def _receive(self, frame: Frame) -> None:
        if not self._connection:
            return
        if frame.fin and not self._fragments:
            self._connection.receive(bytes(frame.data))
            return
        self._fragments += frame.data
        if frame.fin:
            whole, self._fragments = bytes(self._fragments), bytearray()
            self._connection.receive(whole)

    def _write_protocol_output(self) -> None:
        for data in self._protocol.data_to_send():
            if data:
                self.write(data)

    def _beat(self) -> None:
        """SDKs count only Ably's heartbeats, and answer only WebSocket pings: send both."""
        if not self._connection or time.monotonic() - self._heard > limits.SILENCE_S:
            self.abort()
            return
        self._timer = asyncio.get_running_loop().call_later(limits.HEARTBEAT_S, self._beat)
        self._connection.send({"action": Op.HEARTBEAT})
        self._protocol.send_ping(b"")
        self._write_protocol_output()
