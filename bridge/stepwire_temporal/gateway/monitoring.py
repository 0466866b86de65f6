"""The monitoring port of a worker or a gateway. It has no log-in, so keep it private."""

from collections.abc import Awaitable, Callable

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from stepwire_temporal.gateway.http import MONITOR_ERROR_HANDLERS


def monitoring_app(check: Callable[[], Awaitable[None]]) -> Starlette:
    """`check` raises unless the process is ready for work."""

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def readiness(_: Request) -> Response:
        await check()
        return JSONResponse({"status": "ready"})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    routes = [Route("/healthz", health), Route("/readyz", readiness), Route("/metrics", metrics)]
    return Starlette(routes=routes, exception_handlers=MONITOR_ERROR_HANDLERS)
