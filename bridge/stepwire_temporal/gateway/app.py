"""The gateway, put together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send
from temporalio.client import Client

from stepwire.errors import ConfigurationError, StepwireError
from stepwire.options import checked
from stepwire.settings import Settings
from stepwire_temporal.access import Authorize
from stepwire_temporal.app import as_app
from stepwire_temporal.gateway.archive import archive_routes
from stepwire_temporal.gateway.auth import Authorizer
from stepwire_temporal.gateway.backend import Backend
from stepwire_temporal.gateway.chat import chat_routes
from stepwire_temporal.gateway.control import control_routes
from stepwire_temporal.gateway.http import ERROR_HANDLERS, answering_bugs, error_response
from stepwire_temporal.gateway.threads.routes import protocol_routes
from stepwire_temporal.telemetry import observing_requests


@checked
class Gateway:
    """An ASGI app. Serve it alone, or mount it in Starlette or FastAPI.

    Args:
        app: What each accepted input starts.
        authorize: Decides who may do what. The default is the app's own.
        allow_anonymous: With no `authorize`, let anyone do anything in any session.
        assistant_id: What the thread routes call the app.
        temporal: The default connects as Temporal's own configuration says.
    """

    def __init__(
        self,
        app: object,
        *,
        authorize: Authorize | None = None,
        allow_anonymous: bool = False,
        assistant_id: str = "agent",
        temporal: Client | None = None,
        settings: Settings | None = None,
    ) -> None:
        app = as_app(app)
        authorize = authorize or app.authorize
        if authorize is None and not allow_anonymous:
            raise ConfigurationError(
                "The gateway needs an authorize function. To let anyone in, "
                "pass --allow-anonymous (allow_anonymous=True in code)."
            )
        self._backend = Backend(app, temporal, settings)
        self._backend.pool.ownership.serves = True
        door = Authorizer(authorize, self._backend.pool.ledger.records)
        self._asgi = Starlette(
            routes=[
                *chat_routes(self._backend, door),
                *control_routes(self._backend, door),
                *archive_routes(self._backend.pool, door),
                *protocol_routes(app, assistant_id, self._backend, door),
                Route("/healthz", self._health),
                Route("/readyz", self._readiness),
            ],
            exception_handlers=ERROR_HANDLERS,
            middleware=[Middleware(answering_bugs)],
            lifespan=self._lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await observing_requests(self._serve)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not scope["path"].endswith(("/healthz", "/readyz")):
            try:
                await self._backend.pool.ownership.require()
            except StepwireError as error:
                refusal = await error_response(Request(scope), error)
                return await refusal(scope, receive, send)
        return await self._asgi(scope, receive, send)

    async def aclose(self) -> None:
        """Close its connections. Only an app that mounts the gateway needs to call this."""
        await self._backend.close()

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        await self._backend.pool.open_ledger()
        yield
        await self.aclose()

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _readiness(self, _: Request) -> Response:
        await self._backend.check()
        return JSONResponse({"status": "ready"})
