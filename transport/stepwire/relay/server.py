"""Starting and stopping a relay."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from stepwire.encryption import Keyring
from stepwire.errors import ConfigurationError
from stepwire.options import Duration, checked
from stepwire.relay.auth import Authority
from stepwire.relay.hub import Hub
from stepwire.relay.limits import MAX_HEADER_BYTES
from stepwire.relay.monitoring import monitor_app
from stepwire.relay.origins import Origins
from stepwire.relay.rest import rest_app
from stepwire.relay.stores import open_store
from stepwire.relay.stores.sealed import sealed
from stepwire.relay.websocket import Socket, Sockets

_DRAIN_S = 5
_BACKLOG = 4096


@checked
async def serve(
    *,
    key: str,
    port: int,
    host: str = "127.0.0.1",
    store: str = "sqlite:///stepwire-relay.db",
    hosted: bool = False,
    retention: Duration | None = None,
    origins: Sequence[str] | None = None,
    encryption_keys: str | None = None,
    monitor_port: int | None = None,
    namespaces: Sequence[str] = (),
) -> None:
    """Run a relay until cancelled; then answer the publishes in flight, and close.

    Args:
        key: The relay's one key, as `app.key:secret`.
        store: `sqlite:///FILE`, or a `redis://` URL that several relays may share.
        hosted: Imitate hosted Ably, with its limits and without stepwire's rules.
        retention: How long turns are kept that the ledger has. None keeps them for ever.
        origins: The only browser origins to let in. Host names must then be loopback ones.
        encryption_keys: Encrypt what is stored, as `STEPWIRE_ENCRYPTION_KEYS` says.
        monitor_port: Where to serve `/metrics` and the probes, on `host`, with no log-in.
        namespaces: With `hosted`, those that have the `mutableMessages` rule. By default,
            `stepwire`, `chat` and `test`.

    Raises:
        ConfigurationError: A setting is malformed, or a port or the store cannot be had.
    """
    authority, keyring = Authority(key), Keyring(encryption_keys)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        monitor = None if monitor_port is None else stack.enter_context(_listen(host, monitor_port))
        opened = await open_store(store)
        stack.push_async_callback(opened.close)
        hub = Hub(
            authority, await sealed(opened, keyring), imitates_hosted=hosted, namespaces=namespaces
        )
        stack.push_async_callback(hub.close)
        stack.push_async_callback(_cancel, asyncio.create_task(hub.keep_tidy()))
        stack.push_async_callback(_cancel, asyncio.create_task(hub.scrubber.run()))
        if retention:
            stack.push_async_callback(_cancel, asyncio.create_task(hub.keep_expiring(retention)))
        allowed = Origins(origins)
        if monitor:
            await stack.enter_async_context(_serving(allowed.guard(monitor_app(hub)), monitor))
        await _serve_clients(hub, allowed, listener)


async def _serve_clients(hub: Hub, origins: Origins, listener: socket.socket) -> None:
    sockets = Sockets()
    hub.metrics.connections.set_function(lambda: len(sockets))
    app = origins.guard(rest_app(hub))
    async with _serving(app, listener, lambda **_: Socket(hub, origins, sockets)) as (server, task):
        try:
            await asyncio.shield(task)
        finally:
            hub.draining = server.should_exit = True
            await sockets.drain(_DRAIN_S)


@asynccontextmanager
async def _serving(
    app: ASGIApp, listener: socket.socket, websocket_protocol: Any = "none"
) -> AsyncIterator[tuple[uvicorn.Server, asyncio.Task[None]]]:
    server = _Server(
        uvicorn.Config(
            app,
            http="h11",  # httptools would buffer headers of any size
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            ws=websocket_protocol,
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_DRAIN_S,
        )
    )
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield server, task
    finally:
        server.should_exit = True
        await task


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever called `serve`."""
        yield


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise ConfigurationError(f"Cannot listen on {host}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
