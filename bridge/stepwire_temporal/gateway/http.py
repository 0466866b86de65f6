"""Requests in and errors out. Every error is `{"error": "<a sentence>"}`."""

import logging
from typing import Any

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from temporalio.service import RPCError

from stepwire.errors import InvalidInput, LedgerUnavailable, Refused, StepwireError
from stepwire.sessions.agent.invocation import UnknownInput

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 1024 * 1024

# The first match wins.
_STATUSES = {UnknownInput: 404, InvalidInput: 400, Refused: 409, StepwireError: 503}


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


async def error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RPCError):
        return JSONResponse({"error": f"Temporal is unavailable ({error.status.name})."}, 503)
    if isinstance(error, LedgerUnavailable):
        log.warning("%s", error)  # its address is not for callers
        return JSONResponse({"error": "The ledger is unavailable."}, 503)
    status = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
    return JSONResponse({"error": str(error)}, status)


ERROR_HANDLERS = dict.fromkeys((HTTPException, RPCError, StepwireError), error_response)
