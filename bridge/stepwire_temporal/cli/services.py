"""The worker and the gateway. Each is a context that is ready on entry, and drains on exit."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from datetime import timedelta
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from stepwire.encryption import Keyring
from stepwire.errors import ChannelUnavailable, LedgerUnavailable, StepwireError
from stepwire.ledger import Ledger
from stepwire.sessions.feeds.pool import FeedPool
from stepwire.settings import Settings
from stepwire_temporal import Agent, App, Gateway
from stepwire_temporal.app import as_app
from stepwire_temporal.connection import connect
from stepwire_temporal.gateway.monitoring import monitoring_app
from stepwire_temporal.runs.plugin import pool_of

_DRAIN_SECONDS = 10
_KEY_CHECK_SECONDS = 3


@asynccontextmanager
async def worker_service(
    app: Agent | App, monitoring: socket.socket | None = None, **options: Any
) -> AsyncIterator[None]:
    await _check_ledger()
    await _check_channel_key()
    client = await connect()
    worker = await as_app(app).worker(client, **options)
    draining = False

    async def check() -> None:
        if draining or (pool := pool_of(client)) is None:
            raise StepwireError("The worker is starting or draining.")
        await pool.check()
        await client.service_client.check_health(timeout=timedelta(seconds=5))

    async with _monitored(check, monitoring), worker:
        try:
            yield
        finally:
            draining = True


@asynccontextmanager
async def gateway_service(
    gateway: Gateway, listener: socket.socket, monitoring: socket.socket | None
) -> AsyncIterator[None]:
    await _check_ledger()
    draining = False

    async def check() -> None:
        if draining:
            raise StepwireError("The gateway is draining.")
        await gateway._backend.check()

    async with _monitored(check, monitoring), web_service(gateway, listener):
        try:
            yield
        finally:
            draining = True


def _monitored(
    check: Callable[[], Awaitable[None]], listener: socket.socket | None
) -> AbstractAsyncContextManager[None]:
    return web_service(monitoring_app(check), listener) if listener else nullcontext()


async def _check_ledger() -> None:
    """A wrong key or a newer format should stop a process before it has taken any work."""
    settings = Settings()
    ledger = Ledger(settings.ledger, Keyring.from_settings(settings))
    try:
        await ledger.check_keys()
    except LedgerUnavailable as error:
        logging.getLogger(__name__).warning("%s", error)
    finally:
        await ledger.close()


async def _check_channel_key() -> None:
    """A worker whose key is refused would fail every run that it took. An outage may pass."""
    pool = FeedPool()
    try:
        with suppress(ChannelUnavailable, TimeoutError):
            await asyncio.wait_for(pool.check(), _KEY_CHECK_SECONDS)
    finally:
        await pool.close()


class _WebServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command owns them

    async def serve_on(self, listener: socket.socket) -> None:
        try:
            await self.serve([listener])
        except SystemExit:
            raise StepwireError("The gateway did not start.") from None


@asynccontextmanager
async def web_service(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    server = _WebServer(
        uvicorn.Config(
            app,
            http="h11",  # httptools would buffer headers of any size
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
    )
    serving = asyncio.create_task(server.serve_on(listener))
    try:
        while not (server.started or serving.done()):
            await asyncio.sleep(0.005)
        if server.started:
            yield
    finally:
        server.should_exit = True
        await serving
