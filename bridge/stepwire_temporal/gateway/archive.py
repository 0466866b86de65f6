"""The routes to the ledger: older turns, files, and a session's export and deletion."""

import re

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stepwire.errors import InvalidInput
from stepwire.sessions.feeds.pool import FeedPool
from stepwire.wire.history import MAX_PAGE_TURNS
from stepwire.wire.identity import ALL_RIGHTS
from stepwire.wire.references import MAX_FILE_BYTES, File
from stepwire_temporal.gateway.auth import Authorizer, require, session_in_query
from stepwire_temporal.gateway.http import read_body

_PAGE_TURNS = 20
_MEDIA_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,126}/[a-z0-9][\w.+-]{0,126}", re.ASCII)
_BYTES = "application/octet-stream"
_PASSIVE_TYPES = ("application/json", "image/gif", "image/jpeg", "image/png", "image/webp")
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
# Users write these bytes, so a browser must never run them as a page of the gateway's origin.
_INERT = _PRIVATE | {
    "Content-Disposition": "attachment",
    "Content-Security-Policy": "default-src 'none'; sandbox",
}


def archive_routes(pool: FeedPool, door: Authorizer) -> list[Route]:
    async def history(request: Request) -> Response:
        await door.admit(request, session := session_in_query(request))
        before = request.query_params.get("before", "")
        if not before.isprintable():
            raise InvalidInput("before must be a message's serial.")
        page = await pool.ledger.turns.page(session, before=before, turns=_turns(request))
        return _json(page.to_json())

    async def upload(request: Request) -> Response:
        await door.admit(request, session := session_in_query(request), "send")
        declared = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        media_type = declared if _MEDIA_TYPE.fullmatch(declared) else _BYTES
        file = File(await read_body(request, MAX_FILE_BYTES), media_type)
        await pool.ledger.files.put(session, file)
        return _json({"url": file.url, "mediaType": media_type, "bytes": len(file.content)})

    async def download(request: Request) -> Response:
        await door.admit(request, session := session_in_query(request))
        file_id = request.path_params["id"]
        if not (file_id.isalnum() and (file := await pool.ledger.files.get(session, file_id))):
            raise HTTPException(404, "This session has no such file.")
        media_type = file.media_type if file.media_type in _PASSIVE_TYPES else _BYTES
        return Response(file.content, headers=_INERT, media_type=media_type)

    async def export(request: Request) -> Response:
        await door.admit(request, session := session_in_query(request))
        return _json(await pool.export_session(session))

    async def delete(request: Request) -> Response:
        caller = await door.admit(request, session := session_in_query(request))
        for right in sorted(ALL_RIGHTS):
            require(caller, right)
        await pool.delete_session(session)
        return _json({"deleted": session})

    return [
        Route("/api/history", history),
        Route("/api/files", upload, methods=["POST"]),
        Route("/api/files/{id}", download),
        Route("/api/session", export),
        Route("/api/session", delete, methods=["DELETE"]),
    ]


def _turns(request: Request) -> int:
    text = request.query_params.get("turns", str(_PAGE_TURNS)).strip()
    if not (re.fullmatch("[0-9]{1,4}", text) and 1 <= int(text) <= MAX_PAGE_TURNS):
        raise InvalidInput(f"turns must be a number from 1 to {MAX_PAGE_TURNS}.")
    return int(text)


def _json(body: object) -> Response:
    return Response(orjson.dumps(body), headers=_PRIVATE, media_type="application/json")
