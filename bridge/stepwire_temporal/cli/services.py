"""The worker and the gateway. Each is a context that is ready on entry, and drains on exit."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from stepwire.errors import StepwireError
from stepwire_temporal import Agent, App
from stepwire_temporal.app import as_app
from stepwire_temporal.connection import connect

_DRAIN_SECONDS = 10


@asynccontextmanager
async def worker_service(app: Agent | App) -> AsyncIterator[None]:
    async with await as_app(app).worker(await connect()):
        yield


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
