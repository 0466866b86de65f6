"""Creating, finding, reading and deleting threads."""

from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Route

from stepwire.wire.identity import ALL_RIGHTS
from stepwire_temporal.gateway.auth import THREAD_RECORD, require
from stepwire_temporal.gateway.threads.bodies import History, Json, NewThread, Search, unprocessable
from stepwire_temporal.gateway.threads.desk import ThreadApi, ThreadRequest, json_response


def thread_routes(desk: ThreadApi) -> list[Route]:
    return [
        desk.route("POST", "/threads", _create),
        desk.route("POST", "/threads/search", _search),
        desk.route("GET", "/threads/{thread_id}", _get),
        desk.route("DELETE", "/threads/{thread_id}", _delete),
        desk.route("GET", "/threads/{thread_id}/state", _state),
        desk.route("GET", "/threads/{thread_id}/history", _history),
        desk.route("POST", "/threads/{thread_id}/history", _history),
    ]


async def _create(visit: ThreadRequest) -> Response:
    body = await NewThread.of(visit.request)
    thread_id, may_exist = body.thread_id or visit.new_id(), body.if_exists == "do_nothing"
    thread = await visit.create(thread_id, body.metadata, may_exist=may_exist)
    return json_response(await thread.describe())


async def _get(visit: ThreadRequest) -> Response:
    return json_response(await (await visit.thread()).describe())


async def _state(visit: ThreadRequest) -> Response:
    return json_response(await (await visit.thread()).state())


async def _delete(visit: ThreadRequest) -> Response:
    thread = await visit.thread()
    for right in sorted(ALL_RIGHTS):
        require(thread.caller, right)
    await visit.desk.backend.pool.delete_session(thread.id)
    return Response(status_code=204)


async def _history(visit: ThreadRequest) -> Response:
    query, thread = await History.of(visit.request), await visit.thread()
    runs = thread.runs()
    if before := query.before:
        wanted = before if isinstance(before, str) else before.get("checkpoint_id")
        if wanted not in (ids := [run.id for run in runs]):
            raise unprocessable("before is not one of this thread's checkpoints.")
        runs = runs[: ids.index(wanted)]
    return json_response([await thread.state(run) for run in runs[::-1][: query.limit]])


async def _search(visit: ThreadRequest) -> Response:
    query, caller = await Search.of(visit.request), await visit.caller(visit.new_id())
    owned = await visit.desk.backend.pool.ledger.records.owned_by(caller.id, THREAD_RECORD)
    names = [
        record.session
        for record in (owned if query.sort_order == "desc" else reversed(owned))
        if _contains(record.value["metadata"], query.metadata)
        and (query.ids is None or record.session in query.ids)
    ]
    # Reading a thread is the slow part, so skip by name where nothing else filters.
    unread = 0 if query.status or query.values else query.offset
    found: list[Json] = []
    for name in names[unread:]:
        if len(found) == query.offset - unread + query.limit:
            break
        thread = await _described(visit, name)
        is_match = thread and query.status in (None, thread["status"])
        if thread and is_match and _contains(thread["values"], query.values):
            found.append(thread)
    return json_response(found[query.offset - unread :])


async def _described(visit: ThreadRequest, name: str) -> Json | None:
    async with AsyncExitStack() as held:
        try:
            return await (await replace(visit, held=held).thread(name)).describe()
        except HTTPException:  # it is gone, or `authorize` no longer lets its owner in
            return None


def _contains(whole: Any, part: Json) -> bool:
    return not part or (isinstance(whole, dict) and part.items() <= whole.items())
