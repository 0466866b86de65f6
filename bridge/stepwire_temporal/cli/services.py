"""What the commands run. Each is a context that is ready on entry, and drains on exit."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from datetime import timedelta
from typing import Any

from opentelemetry import trace
from starlette.types import ASGIApp

from stepwire.errors import ConfigurationError, StepwireError
from stepwire.serving import serving
from stepwire.sessions.feeds.runtime import runtime_for
from stepwire_temporal import App, Gateway
from stepwire_temporal.app import deployment
from stepwire_temporal.gateway.probes import monitoring_app
from stepwire_temporal.runs.apps import QueueTaken
from stepwire_temporal.runs.client import check_temporal, connect
from stepwire_temporal.runs.plugin import polling, runtime_of
from stepwire_temporal.telemetry import is_tracing

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_SHARED_DELAY_SECONDS = 5
_SHARED_GRACE_SECONDS, _SOLE_GRACE_SECONDS = 10, 2
_QUEUE_CHECK_SECONDS = 3


def export_traces(service: str) -> None:
    """Export as OpenTelemetry's own variables say, unless the app has its own provider."""
    if is_tracing() or not any(map(os.environ.get, _ENDPOINTS)):
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise ConfigurationError("To export traces: pip install 'stepwire[otel]'") from None
    os.environ.setdefault("OTEL_SERVICE_NAME", service)
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


def worker_options(
    app: App, build_id: str, versioned: bool, drain: timedelta | None
) -> dict[str, Any]:
    """The command line's options, as Temporal's `Worker` takes them."""
    config = deployment(app.task_queue, build_id, versioned=versioned)
    return {"deployment_config": config, **({"graceful_shutdown_timeout": drain} if drain else {})}


@asynccontextmanager
async def worker_service(
    app: App, monitoring: socket.socket | None = None, **options: Any
) -> AsyncIterator[None]:
    await _check_ledger(is_worker=True)
    client = await connect()
    worker = await app.worker(client, **options)
    is_ready = False

    async def check() -> None:
        if not is_ready or (runtime := runtime_of(client)) is None:
            raise StepwireError("The worker is starting or draining.")
        await runtime.check()
        await check_temporal(client)

    async with _monitored(check, monitoring), polling(worker):
        is_ready = True
        try:
            yield
        finally:
            is_ready = False


@asynccontextmanager
async def gateway_service(
    gateway: Gateway, listener: socket.socket, monitoring: socket.socket | None
) -> AsyncIterator[None]:
    await _check_ledger(is_worker=False)
    await _check_queue(gateway)
    async with _monitored(gateway.check, monitoring), web_service(gateway, listener):
        try:
            yield
        finally:
            await gateway.drain()


@asynccontextmanager
async def replica_service(
    gateway: Gateway,
    listen: Callable[[], socket.socket],
    monitoring: socket.socket | None = None,
    *,
    site: ASGIApp | None = None,
    delay: timedelta | None = None,
) -> AsyncIterator[None]:
    """A gateway with its own relay and worker.

    Args:
        listen: Called once it can serve. Until then a balancer is refused, and tries another.
        site: What to serve, if that is more than the gateway.
        delay: How long it serves on after `/readyz` has begun to fail.
    """
    assert gateway.relay, "It was made with relay=True."
    # On SQLite no other replica can take over, and the next waits for this one's file.
    is_shared = gateway.relay.is_shared
    seconds = _SHARED_DELAY_SECONDS * is_shared if delay is None else delay.total_seconds()
    async with (
        gateway.lifespan(),
        _monitored(gateway.check, monitoring),
        serving(
            site or gateway,
            listen(),
            grace_seconds=_SHARED_GRACE_SECONDS if is_shared else _SOLE_GRACE_SECONDS,
            websockets=gateway.relay.websocket_protocol,
        ),
    ):
        try:
            yield
        finally:
            await asyncio.gather(gateway.drain(), asyncio.sleep(seconds))


def web_service(app: ASGIApp, listener: socket.socket) -> AbstractAsyncContextManager[None]:
    return serving(app, listener, lifespan=True)


def _monitored(
    check: Callable[[], Awaitable[None]], listener: socket.socket | None
) -> AbstractAsyncContextManager[None]:
    return web_service(monitoring_app(check), listener) if listener else nullcontext()


async def _check_ledger(*, is_worker: bool) -> None:
    """Another ledger, a wrong key or a newer format should stop a process before it takes work."""
    async with runtime_for() as runtime:
        await runtime.open_ledger(is_worker=is_worker)


async def _check_queue(gateway: Gateway) -> None:
    """A second app on a queue does not start. Other trouble with Temporal is for `/readyz`."""
    try:
        await asyncio.wait_for(gateway.check_queue(), _QUEUE_CHECK_SECONDS)
    except QueueTaken:
        raise
    except (StepwireError, TimeoutError):
        pass
