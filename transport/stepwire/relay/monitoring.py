"""The routes for operators. None has a log-in, so only the probes are also on the public port."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from stepwire.relay.hub import Hub
from stepwire.relay.stores.base import StoreUnavailable


def probe_routes(hub: Hub) -> list[Route]:
    async def ready(_: Request) -> Response:
        if hub.draining:
            return PlainTextResponse("draining", 503)
        try:
            await hub.store.ping()
        except StoreUnavailable:
            return PlainTextResponse("the store cannot be reached", 503)
        return PlainTextResponse("ok")

    return [Route("/healthz", PlainTextResponse("ok")), Route("/readyz", ready)]


def monitor_app(hub: Hub) -> ASGIApp:
    async def metrics(_: Request) -> Response:
        return Response(generate_latest(hub.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return Router([*probe_routes(hub), Route("/metrics", metrics)], redirect_slashes=False)
