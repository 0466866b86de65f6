"""Requests in and errors out. Every error is `{"error": "<a sentence>"}`."""

from typing import Any

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from temporalio.service import RPCError

from stepwire.errors import (
    ChannelUnavailable,
    ConfigurationError,
    InvalidInput,
    LedgerUnavailable,
    Refused,
    ShownError,
    StepwireError,
)
from stepwire.failures import RemoteError, log_failure, new_reference, report_failure
from stepwire.redaction import redact
from stepwire.sessions.agent.invocation import UnknownInput
from stepwire_temporal.runs.client import TemporalUnavailable

MAX_BODY_BYTES = 1024 * 1024

# In both, the first match wins.
_STATUSES = {UnknownInput: 404, InvalidInput: 400, Refused: 409, ShownError: 503}
_OUTAGES = {
    ChannelUnavailable: "The channel is unavailable",
    LedgerUnavailable: "The ledger is unavailable",
    TemporalUnavailable: "Temporal is unavailable",
    RPCError: "Temporal is unavailable",
    ConfigurationError: "The server is not set up correctly",
    Exception: "The server is unavailable",
}


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    too_large = HTTPException(413, f"A request's body is at most {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    request._body = bytes(body)  # Starlette's own cache, for an `authorize` that reads it too
    return request._body


async def read_json(request: Request) -> Any:
    try:
        return orjson.loads((await read_body(request)).decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidInput(f"The body is not JSON: {error}") from None


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return JSONResponse({"error": str(error)}, status)
    # Its text names hosts and files. It is no bug, so the log needs no traceback.
    name, reference = type(error).__name__, new_reference()
    outage = RemoteError(name, f"{name}: {error}")
    log_failure(outage, _name_of(request), reference, _session_of(request), None)
    sentence = next(text for kind, text in _OUTAGES.items() if isinstance(error, kind))
    return JSONResponse({"error": f"{sentence}. Reference: {reference}."}, 503)


async def _operator_response(_: Request, error: Exception) -> Response:
    return JSONResponse({"error": redact(str(error))}, 503)


ERROR_HANDLERS = dict.fromkeys((HTTPException, RPCError, StepwireError), error_response)
MONITOR_ERROR_HANDLERS = ERROR_HANDLERS | dict.fromkeys(
    (RPCError, StepwireError), _operator_response
)
"""For a private port, whose reader is an operator who needs the cause."""


def answering_bugs(app: ASGIApp) -> ASGIApp:
    """Middleware. Starlette's own raises the error again, into a host app's debug page."""

    async def answered(scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = scope["type"] != "http"

        async def note_beginning(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await app(scope, receive, note_beginning)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_begun:  # only the server can break the response off
                raise
            request = Request(scope)
            text = report_failure(error, what=_name_of(request), session=_session_of(request))
            await JSONResponse({"error": text}, 500)(scope, receive, send)

    return answered


def _name_of(request: Request) -> str:
    return f"{request.method} {getattr(request.scope.get('route'), 'path', 'request')}"


def _session_of(request: Request) -> str | None:
    """`Authorizer` notes it, once it is known to be a session's name."""
    return getattr(request.state, "stepwire_session", None)
