"""The web app of `stepwire dev`. It has no log-in, so only this machine's own pages may use it."""

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from stepwire_temporal.gateway.threads.routes import PREFIXES

_GATEWAY_PATHS = ("/api/", "/healthz", "/readyz", *PREFIXES)
LOCAL_NAMES = ("127.0.0.1", "localhost")


def local_origins(port: int) -> list[str]:
    return [f"http://{name}:{port}".removesuffix(":80") for name in LOCAL_NAMES]


def local_app(gateway: ASGIApp, page: ASGIApp, port: int) -> ASGIApp:
    origins = local_origins(port)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await route(scope)(scope, receive, send)

    def route(scope: Scope) -> ASGIApp:
        if scope["type"] == "lifespan":
            return gateway
        headers = Headers(scope=scope)
        # A foreign host name is how a site reaches loopback by rebinding its DNS.
        if headers.get("host", "").lower().partition(":")[0] not in LOCAL_NAMES:
            return PlainTextResponse(f"stepwire dev answers only at {origins[0]}.", 403)
        if headers.get("origin", origins[0]) not in origins:
            return PlainTextResponse(f"stepwire dev serves only pages from {origins[0]}.", 403)
        return gateway if scope["path"].startswith(_GATEWAY_PATHS) else page

    return app
