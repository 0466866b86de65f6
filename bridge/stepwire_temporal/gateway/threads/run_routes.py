"""Creating runs, and reading, waiting for, streaming and cancelling them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from stepwire.errors import Refused
from stepwire.wire.identity import ALL_RIGHTS
from stepwire.wire.message import json_text
from stepwire_temporal.gateway.auth import require
from stepwire_temporal.gateway.threads import acting
from stepwire_temporal.gateway.threads.bodies import (
    Cancellation,
    Join,
    Json,
    NewRun,
    RunList,
    unprocessable,
)
from stepwire_temporal.gateway.threads.desk import ThreadApi, ThreadRequest, json_response
from stepwire_temporal.gateway.threads.dialect import with_role
from stepwire_temporal.gateway.threads.stream import KEEPALIVE_SECONDS, Changes, Cursor, stream_run
from stepwire_temporal.gateway.threads.thread import Thread, ThreadRun

Chore = Callable[[], Awaitable[None]]


def run_routes(desk: ThreadApi) -> list[Route]:
    routes = [desk.route("GET", "/threads/{thread_id}/runs", _list)]
    for runs in ("/threads/{thread_id}/runs", "/runs"):
        routes += [
            desk.route("POST", runs, _create),
            desk.route("POST", runs + "/wait", _create_and_wait),
            desk.route("POST", runs + "/stream", _create_and_stream),
            desk.route("GET", runs + "/{run_id}", _get),
            desk.route("GET", runs + "/{run_id}/join", partial(_join, in_protocol=False)),
            desk.route("GET", runs + "/{run_id}/wait", partial(_join, in_protocol=True)),
            desk.route("GET", runs + "/{run_id}/stream", _join_stream),
            desk.route("POST", runs + "/{run_id}/cancel", _cancel),
        ]
    return routes


async def _list(visit: ThreadRequest) -> Response:
    query, thread = await RunList.of(visit.request), await visit.thread()
    runs = [run for run in await thread.invocations() if query.status in (None, run.status)]
    return json_response([run.describe() for run in runs[query.offset :][: query.limit]])


async def _get(visit: ThreadRequest) -> Response:
    in_protocol = "thread_id" not in visit.request.path_params
    return json_response(_describe(await visit.run(), in_protocol))


async def _create(visit: ThreadRequest) -> Response:
    body = await NewRun.of(visit.request)
    if body.on_completion == "delete":
        raise unprocessable("Only a run that is waited for or streamed can delete its thread.")
    run = await acting.start(visit.desk.backend, await _thread_for(visit, body), body)
    return json_response(_describe(run, body.assistant_id is None), {"Content-Location": _url(run)})


async def _create_and_wait(visit: ThreadRequest) -> ASGIApp:
    body = await NewRun.of(visit.request)
    run = await acting.start(visit.desk.backend, await _thread_for(visit, body), body)
    in_protocol = body.assistant_id is None
    content = _then(_result(run, in_protocol), _clearing_up(visit, body, run.thread))
    suffix = "wait" if in_protocol else "join"
    return _following(visit, run, suffix, content, body.on_disconnect == "cancel")


async def _create_and_stream(visit: ThreadRequest) -> ASGIApp:
    body = await NewRun.of(visit.request)
    thread, changes = await _thread_for(visit, body), Changes()
    visit.held.enter_context(thread.feed.listening(changes))
    run = await acting.start(visit.desk.backend, thread, body)
    events = stream_run(run, body.stream_mode, Cursor(None), changes)
    suffix = "stream?" + "&".join(f"stream_mode={mode}" for mode in body.stream_mode)
    content = _then(events, _clearing_up(visit, body, thread))
    return _following(visit, run, suffix, content, body.on_disconnect == "cancel")


async def _join(visit: ThreadRequest, *, in_protocol: bool) -> ASGIApp:
    query, run = await Join.of(visit.request), await visit.run()
    await acting.watch(visit.desk.backend, run)
    suffix = "wait" if in_protocol else "join"
    return _following(visit, run, suffix, _result(run, in_protocol), query.cancel_on_disconnect)


async def _join_stream(visit: ThreadRequest) -> ASGIApp:
    query, run, changes = await Join.of(visit.request), await visit.run(), Changes()
    cursor = Cursor(visit.request.headers.get("last-event-id"))
    visit.held.enter_context(run.thread.feed.listening(changes))
    await acting.watch(visit.desk.backend, run)
    events = stream_run(run, query.stream_mode, cursor, changes)
    suffix = "stream?" + "&".join(f"stream_mode={mode}" for mode in query.stream_mode)
    return _following(visit, run, suffix, events, query.cancel_on_disconnect)


async def _cancel(visit: ThreadRequest) -> Response:
    query, run = Cancellation.parse(dict(visit.request.query_params)), await visit.run()
    await acting.cancel(visit.desk.backend, run)
    if query.wait:
        await run.thread.feed.until(lambda: run.run.end if run.run else run.is_over)
    return Response(status_code=204)


async def _thread_for(visit: ThreadRequest, body: NewRun) -> Thread:
    served = visit.desk.assistant_id
    if (body.assistant_id or body.agent_id or served) != served:
        raise HTTPException(404, f"This server has one assistant, whose id is {served!r}.")
    thread_id = visit.request.path_params.get("thread_id", body.thread_id)
    if thread_id and body.if_not_exists == "reject":
        thread = await visit.thread(thread_id)
    else:
        thread = await visit.create(thread_id or visit.new_id(), {}, may_exist=True)
    if not thread_id and body.on_completion != "keep":
        visit.held.push_async_exit(partial(_delete_if_unused, visit, thread))
    for right in sorted(ALL_RIGHTS) if thread_id and body.on_completion == "delete" else ():
        require(thread.caller, right)
    return thread


async def _delete_if_unused(visit: ThreadRequest, thread: Thread, *error: object) -> None:
    if any(error) and not thread.feed.conversation.received:
        await visit.desk.backend.pool.delete_session(thread.id)


def _clearing_up(visit: ThreadRequest, body: NewRun, thread: Thread) -> Chore | None:
    is_named = "thread_id" in visit.request.path_params or body.thread_id
    if (body.on_completion or ("keep" if is_named else "delete")) == "keep":
        return None
    return partial(visit.desk.backend.pool.delete_session, thread.id)


async def _then(content: AsyncIterator[str], chore: Chore | None) -> AsyncIterator[str]:
    async for piece in content:
        yield piece
    if chore:
        with suppress(Refused):  # someone has started another run there
            await asyncio.shield(chore())


async def _result(run: ThreadRun, in_protocol: bool) -> AsyncIterator[str]:
    while not await run.thread.feed.until(lambda: run.is_over, KEEPALIVE_SECONDS):
        yield "\n"
    values = {"__error__": run.error} if run.error else await run.values()
    if not in_protocol:
        yield json_text(values)
        return
    result = {"run": _describe(run, in_protocol), "values": values}
    if isinstance(values, dict) and isinstance(values.get("messages"), list):
        result["messages"] = [*map(with_role, values.pop("messages"))]
    yield json_text(result)


def _following(
    visit: ThreadRequest, run: ThreadRun, suffix: str, content: AsyncIterator[str], cancels: bool
) -> ASGIApp:
    """Headers go at once: `Location` is where a client carries on if this gateway dies."""
    headers = {
        "Location": f"{_url(run)}/{suffix}",
        "Content-Location": _url(run),
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",
    }
    media_type = "text/event-stream" if suffix.startswith("stream") else "application/json"
    response = StreamingResponse(content, headers=headers, media_type=media_type)

    async def respond(_: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(response.stream_response(send))
        leaving = asyncio.create_task(response.listen_for_disconnect(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            has_left = sending.cancel()
        if not has_left:
            await sending
        elif cancels and not run.is_over and "cancel" in run.thread.caller.rights:
            await acting.cancel(visit.desk.backend, run)

    return respond


def _describe(run: ThreadRun, in_protocol: bool) -> Json:
    """Agent Protocol has no status for a run that is under way."""
    return run.describe() | ({"status": "pending"} if in_protocol and not run.is_over else {})


def _url(run: ThreadRun) -> str:
    return f"/threads/{quote(run.thread.id)}/runs/{quote(run.id)}"
