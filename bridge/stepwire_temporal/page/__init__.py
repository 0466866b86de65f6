"""Serves the chat page of `stepwire dev`. Its source is in `client_js/page`."""

from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_BUILT = Path(__file__).with_name("static")
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "font-src 'self'",
    "img-src 'self' data:",
    # The relay listens on a loopback port of its own, which the page learns with its token.
    "connect-src 'self' http://127.0.0.1:* ws://127.0.0.1:*",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",  # the URL names the session
    "cache-control": "no-cache",
}


def page_app(
    *, model: str, scripted: bool, temporal_ui: str, starters: list[tuple[str, str]]
) -> ASGIApp:
    """The built page, and its settings at `/config.json`. `starters` are (title, prompt)."""
    files = ExceptionMiddleware(StaticFiles(directory=_BUILT, html=True, check_dir=False))
    config = {
        "model": model,
        "scripted": scripted,
        "temporalUi": temporal_ui,
        "starters": [{"title": title, "prompt": prompt} for title, prompt in starters],
    }

    def route(scope: Scope) -> ASGIApp:
        if scope["type"] != "http":
            return WebSocketClose()
        if scope["path"] == "/config.json":
            return JSONResponse(config)
        if not _BUILT.is_dir():
            return PlainTextResponse("The chat page is not built. Run `make page`.", 503)
        return files

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await route(scope)(scope, receive, send_guarded)

    return app
