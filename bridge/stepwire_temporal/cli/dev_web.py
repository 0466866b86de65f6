"""The web app of `stepwire dev`. It has no log-in, so only the pages it names may use it."""

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from stepwire_temporal.gateway.threads.routes import PREFIXES

_GATEWAY_PATHS = ("/api/", "/healthz", "/readyz", *PREFIXES)
LOCAL_NAMES = ("127.0.0.1", "localhost")


def local_origins(port: int) -> list[str]:
    return [f"http://{name}:{port}".removesuffix(":80") for name in LOCAL_NAMES]


def local_app(gateway: ASGIApp, page: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """The first of `origins` is the app's own."""
    shared_gateway = CORSMiddleware(
        gateway,
        origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_credentials=True,
        expose_headers=["Retry-After", "Date"],
    )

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
            refusal = f"stepwire dev serves only pages from {origins[0]} and from each --origin."
            return PlainTextResponse(refusal, 403)
        return shared_gateway if scope["path"].startswith(_GATEWAY_PATHS) else page

    return app
