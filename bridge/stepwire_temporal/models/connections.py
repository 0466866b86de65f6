"""The connections that all direct model calls share, and reading a response as events."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from contextvars import Context
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx2
import orjson
from cachetools import LRUCache

from stepwire.channel.link import tls_context
from stepwire_temporal.models.diagnosis import ProviderFailure
from stepwire_temporal.models.endpoints import Endpoint
from stepwire_temporal.models.errors import ModelError
from stepwire_temporal.models.reply import Event
from stepwire_temporal.models.sse import EventReader

_CONNECT_TIMEOUT = 15.0
_END_OF_BODY_WAIT = 0.05
_MOST_SDK_CLIENTS = 256


class Pool:
    """One event loop's connections. Keys go with each request, so all tenants can share them."""

    def __init__(self) -> None:
        # aiohttp reads a token for half of what httpx2's own transport spends. A gateway needs
        # neither, and the import is slow.
        from httpx_aiohttp.httpx2 import Httpx2AiohttpClient

        self.http: httpx2.AsyncClient = Httpx2AiohttpClient(
            verify=tls_context(),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            follow_redirects=True,
            event_hooks={"request": [_drop_userinfo]},
        )
        self._clients: LRUCache[tuple[Any, ...], Any] = LRUCache(_MOST_SDK_CLIENTS)
        self._closing = asyncio.create_task(self._close_with_loop(), context=Context())

    def sdk(self, make: Callable[..., Any], **arguments: str | None) -> Any:
        """A client of a maker's SDK, on these connections. It has nothing of its own to close."""
        key = (make, *arguments.items())
        if key not in self._clients:
            # Retries belong to the caller, who can show them.
            self._clients[key] = make(http_client=self.http, max_retries=0, **arguments)
        return self._clients[key]

    async def _close_with_loop(self) -> None:
        async with aclosing(self.http):
            await asyncio.Future()  # a loop cancels its tasks when it ends


async def _drop_userinfo(request: httpx2.Request) -> None:
    """httpx2 has made a header of a URL's password by now, and aiohttp refuses to have both."""
    if request.url.userinfo:
        request.url = request.url.copy_with(userinfo=b"")


_pools: dict[asyncio.AbstractEventLoop, Pool] = {}


def pool() -> Pool:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        for closed in [each for each in list(_pools) if each.is_closed()]:
            _pools.pop(closed, None)
        _pools[loop] = Pool()
    return _pools[loop]


def missing_key(endpoint: Endpoint) -> ModelError:
    advice = f"Set {endpoint.provider.upper()}_API_KEY, or the option api_key."
    return ModelError("The model provider's API key is missing", retryable=False, detail=advice)


async def post(
    target: Any, path: str, body: Mapping[str, Any], options: Mapping[str, Any], headers: Any = ()
) -> httpx2.Response:
    """Send a request, and return its response unread.

    Args:
        target: An SDK's client, or the `Endpoint` of a service that takes a bearer token.
    """
    content = orjson.dumps({**body, **(options.get("extra_body") or {})})
    seconds = options.get("timeout")
    timeout = httpx2.Timeout(seconds, connect=seconds or _CONNECT_TIMEOUT)
    sent = httpx2.Headers({"Content-Type": "application/json"})
    if isinstance(target, Endpoint) and target.api_key:
        sent["Authorization"] = f"Bearer {target.api_key}"
    sent.update(headers)
    for name in ("headers", "extra_headers"):
        sent.update(options.get(name) or {})
    if not isinstance(target, Endpoint):
        settings = {"headers": {n.decode(): v.decode() for n, v in sent.raw}, "timeout": timeout}
        response: httpx2.Response = await target.post(
            path, cast_to=httpx2.Response, content=content, options=settings, stream=True
        )
        return response
    http, url = pool().http, target.url.removesuffix(path) + path
    request = http.build_request("POST", url, content=content, headers=sent, timeout=timeout)
    response = await http.send(request, stream=True)
    if not response.is_success:
        async with aclosing(response):
            await response.aread()
        raise ProviderFailure(response.text, response.status_code, response.headers)
    return response


async def events_of(response: httpx2.Response) -> AsyncGenerator[Event, None]:
    """The JSON of a response's events. A body that is one JSON object counts as one event."""
    async with aclosing(response):
        pieces, piece = response.aiter_bytes(), b""
        while not piece.strip() and (more := await anext(pieces, None)) is not None:
            piece += more
        # Some servers mislabel their streams, so the content type does not decide.
        if piece.lstrip().startswith(b"<"):
            message = "The model's URL leads to a web page, and not to a model"
            raise ModelError(message, retryable=False, detail="Check the base URL's path.")
        if piece.lstrip().startswith(b"{"):
            yield _parse(b"".join([piece, *[more async for more in pieces]]))
            return
        reader = EventReader()
        while piece:
            for name, payload in reader.read(piece):
                if payload == b"[DONE]":
                    await _read_to_end(pieces)
                    return
                if not payload or (name in (b"ping", b"keepalive") and payload[:1] != b"{"):
                    continue
                data = _parse(payload)
                if name == b"error" and not (isinstance(data, dict) and "error" in data):
                    raise ProviderFailure.reported(data)
                if data:
                    yield data
            piece = await anext(pieces, b"")


def _parse(payload: bytes) -> Any:
    try:
        return orjson.loads(payload)
    except orjson.JSONDecodeError:  # as for half of a surrogate pair, which a token may be
        return json.loads(payload.decode(errors="replace"))


async def _read_to_end(body: AsyncIterator[object]) -> None:
    """Only a connection whose response was read in full is used again."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_END_OF_BODY_WAIT):
            async for _ in body:
                pass
