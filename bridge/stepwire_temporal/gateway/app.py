"""The gateway's routes."""

import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send
from temporalio.client import Client

from stepwire.channel.tokens import caller_token
from stepwire.errors import ConfigurationError, InvalidInput
from stepwire.sessions.invocation import Invocation, find_input
from stepwire.settings import Settings, relay_origin
from stepwire.wire.events import Answer, Cancel, ClientEvent
from stepwire.wire.identity import Caller, Right, check_session_name
from stepwire_temporal.access import Authorize
from stepwire_temporal.agent.agent import Agent
from stepwire_temporal.app import App, as_app
from stepwire_temporal.gateway.backend import Backend
from stepwire_temporal.gateway.http import ERROR_HANDLERS, read_json

_ANONYMOUS = Caller("anonymous")


class Gateway:
    """An ASGI app. Serve it alone, or mount it in Starlette or FastAPI.

    Args:
        app: What each accepted input starts.
        authorize: Decides who may do what. The default is the app's own.
        allow_anonymous: With no `authorize`, let anyone do anything in any session.
        temporal: The default connects as Temporal's own configuration says.
    """

    def __init__(
        self,
        app: Agent | App,
        *,
        authorize: Authorize | None = None,
        allow_anonymous: bool = False,
        temporal: Client | None = None,
        settings: Settings | None = None,
    ) -> None:
        app = as_app(app)
        self._authorize = authorize or app.authorize
        if self._authorize is None and not allow_anonymous:
            raise ConfigurationError(
                "The gateway needs an authorize function. To let anyone in, "
                "pass --allow-anonymous (allow_anonymous=True in code)."
            )
        self._backend = Backend(app, temporal, settings)
        public_url = self._backend.pool.settings.public_relay_url
        self._public_relay_url = public_url and relay_origin(public_url)
        self._asgi = Starlette(
            routes=[
                Route("/api/chat", self._chat, methods=["POST"]),
                Route("/api/token", self._token),
                Route("/healthz", self._health),
                Route("/readyz", self._readiness),
            ],
            exception_handlers=ERROR_HANDLERS,
            lifespan=self._lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._asgi(scope, receive, send)

    async def aclose(self) -> None:
        """Close its connections. Only an app that mounts the gateway needs to call this."""
        await self._backend.close()

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        await self.aclose()

    async def _caller(self, request: Request, session_name: str) -> Caller:
        check_session_name(session_name)
        if self._authorize is None:
            return _ANONYMOUS
        if inspect.iscoroutinefunction(self._authorize):
            answer = self._authorize(request, session_name)
        else:
            answer = await run_in_threadpool(self._authorize, request, session_name)
        caller = await answer if inspect.isawaitable(answer) else answer
        if not caller:
            raise HTTPException(403, "You have no access to this session.")
        if not isinstance(caller, Caller):
            raise TypeError(f"authorize must return a Caller or None, not {type(caller).__name__}.")
        _require(caller, "read")
        return caller

    async def _token(self, request: Request) -> Response:
        if not (session_name := request.query_params.get("sessionName")):
            raise InvalidInput("The query needs a sessionName.")
        caller = await self._caller(request, session_name)
        token = caller_token(self._backend.pool.access, caller, session_name)
        if token.relay_url and self._public_relay_url:
            token = replace(token, relay_url=self._public_relay_url)
        # A stock client never POSTs its cancel, so this may be all that we hear of it.
        self._backend.watcher.watch(session_name)
        return JSONResponse(token.to_json(), headers={"Cache-Control": "no-store"})

    async def _chat(self, request: Request) -> Response:
        invocation = Invocation.from_json(await read_json(request))
        caller = await self._caller(request, invocation.session_name)
        async with self._backend.pool.feed(invocation.session_name) as feed:
            event = await find_input(feed, invocation.input_event_id)
            _require(caller, _right_for(event))
            planned = await self._backend.act(feed, event)
        if planned is None:
            return JSONResponse({"runId": None, "invocationId": None})
        ids = {"runId": planned.run_id, "invocationId": planned.invocation_id}
        return JSONResponse(ids, 202 if planned.waiting else 200)

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _readiness(self, _: Request) -> Response:
        await self._backend.check()
        return JSONResponse({"status": "ready"})


def _right_for(event: ClientEvent) -> Right:
    if isinstance(event, Answer) and event.decision in ("approved", "denied"):
        return "approve"
    return "cancel" if isinstance(event, Cancel) else "send"


def _require(caller: Caller, right: Right) -> None:
    if right not in caller.rights:
        raise HTTPException(403, f"You do not have the right to {right} in this session.")
