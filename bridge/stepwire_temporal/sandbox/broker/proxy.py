"""The host's end of a guest's HTTP connections."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import aclosing, suppress
from typing import Protocol

import h11
import httpx

from stepwire_temporal.sandbox.broker import rules
from stepwire_temporal.sandbox.broker.rules import Headers, Loan, Target
from stepwire_temporal.sandbox.broker.scrubber import Scrubber
from stepwire_temporal.sandbox.identity import Denied, Identity, require_live
from stepwire_temporal.sandbox.policy import MEGABYTE

MAX_REQUEST_MEGABYTES = 32
_MAX_CONNECTIONS = 128
_READ_SIZE = 65_536
_CONNECT_SECONDS = 10
_READABLE_ENCODINGS = ("identity", "gzip", "deflate")


class Borrower(Protocol):
    """The guest, as the proxy knows it."""

    identity: Identity | None
    loans: Mapping[str, Loan]

    def record(self, action: str, denial: str | None = None) -> None: ...

    def count_output(self, size: int) -> None: ...


class Proxy:
    """Serves one guest. A bare transport keeps no cookies and follows no redirects."""

    def __init__(self, guest: Borrower, transport: httpx.AsyncBaseTransport) -> None:
        self._guest = guest
        self._transport = transport
        self._serving: set[asyncio.Task[None]] = set()

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._serving) >= _MAX_CONNECTIONS:
            self._guest.record("a connection", f"{_MAX_CONNECTIONS} are open already")
            return writer.close()
        connection = _Connection(self._guest, self._transport, reader, writer)
        task = asyncio.create_task(connection.serve())
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)
        return task.add_done_callback(lambda _: writer.transport.abort())

    def hang_up(self) -> None:
        """End every request, which closes its socket to the destination."""
        for task in self._serving:
            task.cancel()


class _Connection:
    def __init__(
        self,
        guest: Borrower,
        transport: httpx.AsyncBaseTransport,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._guest = guest
        self._transport = transport
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.SERVER)
        writer.transport.set_write_buffer_limits(0)  # so nothing is unsent when we hang up

    async def serve(self) -> None:
        with suppress(OSError, h11.LocalProtocolError):
            try:
                while isinstance(request := await self._receive(), h11.Request):
                    await self._handle(request)
                    if set(self._http.states.values()) != {h11.DONE}:
                        return
                    self._http.start_next_cycle()
            except h11.RemoteProtocolError:
                self._guest.record("a request", "it is not whole, plain HTTP")
                await self._fail(400, "The sandbox's proxy takes plain HTTP.")

    async def _handle(self, request: h11.Request) -> None:
        guest, method, asked = self._guest, request.method.decode(), request.target.decode()
        action = f"{method} {asked.partition('?')[0]}"
        headers = [(name.decode(), value.decode("latin-1")) for name, value in request.headers]
        try:
            body = await self._read_body()
            target = rules.find_target(guest.loans, asked)
            action = f"{method} {target}"
            require_live(guest.identity)
            headers = rules.outgoing_headers(headers, target.loan, [*guest.loans.values()])
            rules.check_route(method, target)
            outgoing = _request(method, target, headers, body)
            guest.record(action)
            await self._forward_until_hung_up(outgoing, target)
        except Denied as denial:
            guest.record(action, str(denial))
            await self._fail(403, f"The sandbox denied this request: {denial}.")
        except httpx.HTTPError as error:
            # Only the kind of error: its text can quote a header.
            await self._fail(502, f"The destination did not answer ({type(error).__name__}).")

    async def _read_body(self) -> bytes:
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._receive(), h11.Data):
            body += event.data
            if len(body) > MAX_REQUEST_MEGABYTES * MEGABYTE:
                raise Denied(f"the body is over {MAX_REQUEST_MEGABYTES} MB")
        return bytes(body)

    async def _forward_until_hung_up(self, request: httpx.Request, target: Target) -> None:
        forwarding = asyncio.create_task(self._forward(request, target))
        listening = asyncio.create_task(self._until_hung_up())
        try:
            await asyncio.wait([forwarding, listening], return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                forwarding.result()
        finally:
            forwarding.cancel()
            listening.cancel()
            await asyncio.gather(forwarding, listening, return_exceptions=True)

    async def _until_hung_up(self) -> None:
        while data := await self._read():
            self._http.receive_data(data)

    async def _forward(self, request: httpx.Request, target: Target) -> None:
        scrubber = Scrubber(self._guest.loans.values())
        async with aclosing(await self._transport.handle_async_request(request)) as response:
            encoding = response.headers.get("content-encoding", "identity").lower()
            if encoding not in _READABLE_ENCODINGS:
                raise Denied("the answer is in an encoding that cannot be checked for secrets")
            headers = [
                (scrubber.scrub(name), scrubber.scrub(value))
                for name, value in _encoded(rules.returned_headers(response, target))
            ]
            await self._send(h11.Response(status_code=response.status_code, headers=headers))
            async for piece in response.aiter_bytes():
                await self._send(h11.Data(scrubber.feed(piece)))
            await self._send(h11.Data(scrubber.finish()), h11.EndOfMessage())

    async def _fail(self, status: int, message: str) -> None:
        """In mid-answer there is only hanging up, which the client sees as a broken stream."""
        if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = json.dumps({"error": {"message": message, "type": "sandbox"}}).encode()
            headers = [("content-type", "application/json"), ("content-length", str(len(body)))]
            head = h11.Response(status_code=status, headers=headers)
            await self._send(head, h11.Data(body), h11.EndOfMessage())

    async def _receive(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._read())
        return event

    async def _read(self) -> bytes:
        data = await self._reader.read(_READ_SIZE)
        self._guest.count_output(len(data))
        return data

    async def _send(self, *events: h11.Event) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        for event in events:
            if not isinstance(event, h11.Data) or event.data:
                self._writer.write(self._http.send(event) or b"")
        await self._writer.drain()


def _request(method: str, target: Target, headers: Headers, body: bytes) -> httpx.Request:
    try:
        return httpx.Request(
            method,
            target.url,
            headers=_encoded(headers),
            content=body or None,
            extensions={"timeout": {"connect": _CONNECT_SECONDS}},
        )
    except httpx.InvalidURL:
        raise Denied("the URL is malformed") from None


def _encoded(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode("latin-1")) for name, value in headers]
