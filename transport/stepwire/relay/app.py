"""The relay as an ASGI app."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route, Router, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from stepwire.encryption import Keyring
from stepwire.errors import ChannelUnavailable
from stepwire.limits import Limits
from stepwire.local_relays import serving_in_process
from stepwire.options import Duration, checked
from stepwire.relay.auth import Origins
from stepwire.relay.hosted import HostedLimits
from stepwire.relay.hub import Hub
from stepwire.relay.rest import rest_routes
from stepwire.relay.sockets import Sockets
from stepwire.relay.stores.base import StoreUnavailable
from stepwire.settings import relay_address


class Relay:
    """A channel server as an ASGI app. It works while its `lifespan` is open.

    Args:
        key: The relay's one key, as `app.key:secret`.
        store: `sqlite:///FILE`, or a `postgresql://` or `redis://` URL that relays may share.
        url: Its address, as in `STEPWIRE_RELAY_URL`. Sessions on the same event loop that have
            this address then reach the relay without a socket.
        retention: How long turns are kept that the ledger has. None keeps them for ever.
        origins: The only browser origins to let in. Host names must then be loopback ones.
        encryption_keys: Encrypt what is stored, as `STEPWIRE_ENCRYPTION_KEYS` says.
        hosted: Imitate hosted Ably, with its limits and without stepwire's rules.
        namespaces: With `hosted`, those that have the `mutableMessages` rule.
        limits: The default reads the environment.
    """

    @checked
    def __init__(
        self,
        *,
        key: str,
        store: str = "sqlite:///stepwire-relay.db",
        url: str | None = None,
        retention: Duration | None = None,
        origins: Sequence[str] | None = None,
        encryption_keys: str | None = None,
        hosted: bool = False,
        namespaces: Sequence[str] = (),
        limits: Limits | None = None,
    ) -> None:
        self.limits = limits or Limits()
        imitation = HostedLimits(namespaces) if hosted else None
        hub = self._hub = Hub(key, retention, imitation, self.limits)
        self.is_shared = not store.strip().startswith("sqlite:")
        """Whether other relays can have its store too."""
        self._run_hub = partial(hub.running, store, Keyring(encryption_keys))
        self._url = url and relay_address(url)
        self._origins = Origins(origins)
        self._sockets = Sockets(hub, self._origins)
        self.websocket_protocol = self._sockets.asyncio_protocol()
        """For uvicorn's `ws` option: faster than ASGI, but it takes every WebSocket of the port."""
        guard = Middleware(self._guard)
        self.routes: list[BaseRoute] = [
            WebSocketRoute("/", self._sockets, middleware=[guard]),
            *rest_routes(hub, guard),
        ]
        """The public routes: the WebSocket at `/`, `/channels`, `/keys` and `/time`."""
        self.probes: list[BaseRoute] = [
            Route("/healthz", PlainTextResponse("ok"), middleware=[guard]),
            Route("/readyz", self._readiness, middleware=[guard]),
        ]
        self.metrics: BaseRoute = Route("/metrics", self._metrics, middleware=[guard])
        """Prometheus metrics, with no log-in: keep this route off a public port."""
        self._router = Router(self.routes, redirect_slashes=False, lifespan=self.lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Open the store and take clients. At the end, answer the publishes in flight and close.

        Raises:
            ConfigurationError: The store cannot be used.
        """
        async with self._run_hub():
            with serving_in_process(self._url, self):
                try:
                    yield
                finally:
                    await self.drain()

    async def drain(self) -> None:
        """Refuse new sockets, and close each open one when its publishes have been answered."""
        await self._sockets.drain()

    async def check(self) -> None:
        """Raise `ChannelUnavailable` unless it takes clients, and its store answers."""
        if not self._hub.accepts_sockets:
            raise ChannelUnavailable("draining, or not started")
        try:
            await self._hub.store.ping()
        except StoreUnavailable:
            raise ChannelUnavailable("the store cannot be reached") from None

    def collect(self) -> Iterable[Metric]:
        """Its metrics but for the process's, so that another Prometheus registry can hold it."""
        metrics = self._hub.metrics.registry.collect()
        return [each for each in metrics if not each.name.startswith("process_")]

    async def _readiness(self, request: Request) -> Response:
        try:
            await self.check()
        except ChannelUnavailable as error:
            return PlainTextResponse(str(error), 503)
        return PlainTextResponse("ok")

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._hub.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            headers, with_query = Headers(scope=scope), dict(scope)
            scope["query_string"] = b""  # it may hold a key or token, and servers log it
            reason = self._origins.refusal(headers.get("origin", ""), headers.get("host", ""))
            await (PlainTextResponse(reason, 403) if reason else app)(with_query, receive, send)

        return guarded
