"""The HTTP proxy that swaps a guest's placeholders for real credentials, and back again."""

import asyncio
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol
from urllib.parse import quote, quote_plus, unquote

import h11
import httpx

from stepwire_temporal.sandbox.audit import Denied, Identity, require_live, same_secret
from stepwire_temporal.sandbox.policy import MEGABYTE, METHODS, Credential

PORT = 8999  # on the guest's own loopback
Headers = list[tuple[str, str]]

_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_HOP_HEADERS = """
    connection keep-alive te trailer transfer-encoding upgrade content-length proxy-.*
"""
# These could pick another site, route or account, or get a secret past the scrubber.
_ROUTING_HEADERS = """
    host forwarded x-forwarded-.* x-host x-original-.* x-rewrite-url x-(http-)?method(-override)?
    cookie expect accept-encoding accept-charset range if-range
"""
_NOT_SENT = re.compile("|".join([*(_HOP_HEADERS + _ROUTING_HEADERS).split(), *_KEY_HEADERS]))
_NOT_RETURNED = re.compile("|".join([*_HOP_HEADERS.split(), "content-encoding", "set-cookie"]))
_TARGET = re.compile(r"/(?P<name>\w+)(?P<path>/[^?#]*)?(?P<query>\?[^#]*)?", re.ASCII)
# Servers differ in what they take for a step up, so nothing that one of them might is let by.
_AMBIGUOUS_PATH = re.compile(r"/\.+ *(/|;|\?|#|$)|[\\\x00-\x1f]|%[0-9a-fA-Fu]{2}")


MAX_REQUEST_MEGABYTES = 32
_MAX_CONNECTIONS = 128
_READ_SIZE = 65_536
_CONNECT_SECONDS = 10
_READABLE_ENCODINGS = ("identity", "gzip", "deflate")


@dataclass(frozen=True)
class Grant:
    """One guest's right to use one credential, through a placeholder."""

    name: str
    credential: Credential
    secret: str = field(repr=False)
    placeholder: str = field(repr=False)

    @property
    def base_url(self) -> str:
        return f"http://127.0.0.1:{PORT}/{self.name}"


@dataclass(frozen=True)
class Target:
    """Where a request goes: a path within the destination of a grant."""

    grant: Grant
    path: str
    query: str

    def __str__(self) -> str:
        """For the record. The query is left out, since people put secrets there."""
        return self.grant.credential.destination.partition("://")[2] + self.path

    @property
    def url(self) -> str:
        return self.grant.credential.destination + self.path + self.query


def find_target(grants: Mapping[str, Grant], request_target: str) -> Target:
    match = _TARGET.fullmatch(request_target)
    if not match or match["name"] not in grants:
        raise Denied("the policy has no such destination")
    return Target(grants[match["name"]], match["path"] or "", match["query"] or "")


def check_route(method: str, target: Target) -> None:
    if method not in METHODS:
        raise Denied("the method is not one that the proxy passes on")
    path = unquote(target.path)
    if _AMBIGUOUS_PATH.search(path):
        raise Denied("the path could lead out of the destination")
    routes = target.grant.credential.routes
    if routes is not None and not any(
        method == allowed.upper() and fnmatchcase(path or "/", pattern)
        for allowed, pattern in map(str.split, routes)
    ):
        raise Denied(f"the route is not in credentials.{target.grant.name}.routes")


def outgoing_headers(headers: Headers, grant: Grant, grants: Sequence[Grant]) -> Headers:
    """The guest's headers with the real credential, which goes in one header and nowhere else."""
    own_header = grant.credential.header
    key_headers = (own_header.lower(),) if own_header else _KEY_HEADERS
    offers = [(name, *value.rpartition(" ")) for name, value in headers if name in key_headers]
    for name, scheme, space, key in offers:
        if same_secret(key, grant.placeholder) and re.fullmatch(r"[A-Za-z-]{0,20}", scheme):
            kept = [header for header in headers if _is_sent(header[0], key_headers)]
            return [*kept, (name, scheme + space + grant.secret), ("accept-encoding", "identity")]
    for other in grants:
        if other is not grant and any(other.placeholder in value for _, value in headers):
            raise Denied(f"the placeholder of {other.name} is not for this destination")
    if offers:
        raise Denied(f"the key is not this guest's placeholder for {grant.name}")
    raise Denied(f"the placeholder is missing from {' or '.join(key_headers)}")


def _is_sent(name: str, key_headers: Sequence[str]) -> bool:
    """Whether a header is passed on. Some servers read an underscore as a hyphen."""
    name = name.replace("_", "-")
    is_key = any(name == header.replace("_", "-") for header in key_headers)
    return not (is_key or _NOT_SENT.fullmatch(name))


def returned_headers(response: httpx.Response, target: Target) -> Headers:
    """The headers for the guest. A redirect within the destination is led back to the proxy."""
    headers = []
    for raw_name, raw_value in response.headers.raw:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        if name == "location" and (inside := _within_destination(value, target)):
            value = inside
        elif name == "location" and response.is_redirect:
            raise Denied("the destination redirected elsewhere")
        if not _NOT_RETURNED.fullmatch(name):
            headers.append((name, value))
    return headers


def _within_destination(location: str, target: Target) -> str | None:
    try:
        url = str(httpx.URL(target.url).join(location))
    except (httpx.InvalidURL, ValueError):
        return None
    rest = url.removeprefix(target.grant.credential.destination)
    return target.grant.base_url + rest if rest != url and rest[:1] in "/?" else None


class Scrubber:
    """Puts placeholders in place of secrets, wherever the pieces of a stream are cut."""

    def __init__(self, grants: Iterable[Grant]) -> None:
        swaps = {
            spelling.encode(): grant.placeholder.encode()
            for grant in grants
            for spelling in _spellings(grant.secret)
        }
        self._swaps = sorted(swaps.items(), key=lambda swap: -len(swap[0]))
        self._held = b""

    def scrub(self, data: bytes) -> bytes:
        for secret, placeholder in self._swaps:
            data = data.replace(secret, placeholder)
        return data

    def feed(self, piece: bytes) -> bytes:
        """Holds back only an ending that could begin a secret, so whole events pass at once."""
        data = self.scrub(self._held + piece)
        cut = min((_start_of_partial(data, secret) for secret, _ in self._swaps), default=len(data))
        self._held = data[cut:]
        return data[:cut]

    def finish(self) -> bytes:
        return self._held


def _start_of_partial(data: bytes, secret: bytes) -> int:
    start = data.find(secret[0], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[0], start + 1)
    return len(data) if start < 0 else start


def _spellings(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    return {secret, in_json, in_json.replace("/", "\\/"), quote(secret), quote_plus(secret)}


class ProxyClient(Protocol):
    """The guest, as the proxy knows it."""

    identity: Identity | None
    grants: Mapping[str, Grant]

    def record(self, action: str, denial: str | None = None) -> None: ...

    def count_output(self, size: int) -> None: ...


class Proxy:
    """One guest's proxy. A bare transport keeps no cookies and follows no redirects."""

    def __init__(self, guest: ProxyClient, transport: httpx.AsyncBaseTransport) -> None:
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

    def disconnect(self) -> None:
        """End every request, which closes its socket to the destination."""
        for task in self._serving:
            task.cancel()


class _Connection:
    def __init__(
        self,
        guest: ProxyClient,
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
            target = find_target(guest.grants, asked)
            action = f"{method} {target}"
            require_live(guest.identity)
            headers = outgoing_headers(headers, target.grant, [*guest.grants.values()])
            check_route(method, target)
            outgoing = _request(method, target, headers, body)
            guest.record(action)
            await self._forward_while_connected(outgoing, target)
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

    async def _forward_while_connected(self, request: httpx.Request, target: Target) -> None:
        forwarding = asyncio.create_task(self._forward(request, target))
        listening = asyncio.create_task(self._until_disconnected())
        try:
            await asyncio.wait([forwarding, listening], return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                forwarding.result()
        finally:
            forwarding.cancel()
            listening.cancel()
            await asyncio.gather(forwarding, listening, return_exceptions=True)

    async def _until_disconnected(self) -> None:
        while data := await self._read():
            self._http.receive_data(data)

    async def _forward(self, request: httpx.Request, target: Target) -> None:
        scrubber = Scrubber(self._guest.grants.values())
        async with aclosing(await self._transport.handle_async_request(request)) as response:
            encoding = response.headers.get("content-encoding", "identity").lower()
            if encoding not in _READABLE_ENCODINGS:
                raise Denied("the answer is in an encoding that cannot be checked for secrets")
            headers = [
                (scrubber.scrub(name), scrubber.scrub(value))
                for name, value in _encoded(returned_headers(response, target))
            ]
            await self._send(h11.Response(status_code=response.status_code, headers=headers))
            async for piece in response.aiter_bytes():
                await self._send(h11.Data(scrubber.feed(piece)))
            await self._send(h11.Data(scrubber.finish()), h11.EndOfMessage())

    async def _fail(self, status: int, message: str) -> None:
        """Answer with an error. If an answer has begun, the client sees only a broken stream."""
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
