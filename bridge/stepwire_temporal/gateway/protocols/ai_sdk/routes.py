"""The routes under `/api/chat`. A chat's id is its session's name."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from stepwire.wire.message import json_text
from stepwire_temporal.gateway import events
from stepwire_temporal.gateway.caller_session import CallerSession
from stepwire_temporal.gateway.events import InvocationHandle
from stepwire_temporal.gateway.files import FileLinks
from stepwire_temporal.gateway.http import (
    MAX_CHAT_BYTES,
    PRIVATE,
    Authenticator,
    mark_stop,
    reading_chat,
    route,
)
from stepwire_temporal.gateway.protocols.ai_sdk.chunks import ChunkWriter
from stepwire_temporal.gateway.protocols.ai_sdk.messages import Json, loaded, messages, reply_of
from stepwire_temporal.gateway.protocols.ai_sdk.requests import ChatRequest, act
from stepwire_temporal.gateway.sessions import Sessions
from stepwire_temporal.gateway.streaming import event_stream, json_list, long_json

REPLAY_SECONDS = 24 * 60 * 60
"""For this long after a reply's end, a chat that resumes may be one that missed that end."""

_HEADERS = {"X-Vercel-AI-UI-Message-Stream": "v1"}


@dataclass(frozen=True)
class AiSdkProtocol:
    """The protocol of `useChat`.

    `invoke` takes the POSTs of clients that publish their own messages, at the same path.
    """

    sessions: Sessions
    authenticate: Authenticator
    invoke: Callable[[Request, Any], Awaitable[Response]]

    def routes(self) -> list[Route]:
        return [
            route("POST", "/api/chat", self._post, MAX_CHAT_BYTES),
            route("GET", "/api/chat/{id}", self._messages),
            route("GET", "/api/chat/{id}/stream", self._resume),
            route("POST", "/api/chat/{id}/cancel", self._cancel),
        ]

    async def _post(self, request: Request) -> ASGIApp:
        async with reading_chat(request, self.authenticate, "id") as fields:
            names = fields.keys() if isinstance(fields, dict) else set()
            if "inputEventId" in names or not names & {"messages", "message"}:
                return await self.invoke(request, fields)
            body = ChatRequest.parse(fields)
            session, links = await self._open(request, body.id), FileLinks(request, body.id)
            handle, held = await act(session, body, links)
        return event_stream(frames(session, handle, links, held), _HEADERS)

    async def _messages(self, request: Request) -> Response:
        session = await self._open(request, request.path_params["id"])
        found = messages(session.feed, FileLinks(request, session.name))
        return await long_json(request, json_list(found))

    async def _resume(self, request: Request) -> ASGIApp:
        session = await self._open(request, request.path_params["id"])
        if (handle := await session.in_progress() or _latest(session)) is None:
            return Response(status_code=204, headers=PRIVATE)
        return event_stream(frames(session, handle, FileLinks(request, session.name)), _HEADERS)

    async def _cancel(self, request: Request) -> Response:
        mark_stop(request)
        await (await self._open(request, request.path_params["id"])).cancel()
        return Response(status_code=204)

    async def _open(self, request: Request, name: str) -> CallerSession:
        opening = self.sessions.open(name, await self.authenticate(request, name))
        session: CallerSession = await request.state.stepwire_exits.enter_async_context(opening)
        return session


def _latest(session: CallerSession) -> InvocationHandle | None:
    """A resume has no cursor. Sending the last reply again does no harm, and a 204 might."""
    runs = session.feed.conversation.runs
    run = max(runs, key=lambda each: each.last_turn, default=None)
    if run is None or (run.end and run.end.timestamp / 1000 < time.time() - REPLAY_SECONDS):
        return None
    return session.invocation_of(run)


async def frames(
    session: CallerSession, handle: InvocationHandle, links: FileLinks, held: Sequence[Json] = ()
) -> AsyncGenerator[str, None]:
    """A run's reply as server-sent events, until the run ends or needs an answer."""
    feed, writer = session.feed, None

    async def encoded(chunks: Iterable[Json]) -> str:
        due = [*chunks]  # all at once, since the fold moves on during a wait
        return "".join([f"data: {json_text(await loaded(feed, links, c))}\n\n" for c in due])

    def is_at_rest() -> bool:
        return not handle.run or feed.conversation.is_at_rest(handle.run_id)

    def following() -> InvocationHandle:
        return session.invocation_of(handle.run) if handle.run else handle

    while True:
        async with aclosing(session.follow_batches(handle)) as batches:
            async for batch in batches:
                if not handle.run:
                    continue
                is_text = writer and all(_changes_only_text(event) for _, event in batch)
                writer = writer or ChunkWriter(feed, reply_of(feed, handle.run), held)
                chunks = writer.grow() if is_text else writer.update()
                if text := await encoded((*chunks, *_notices(handle, batch))):
                    yield text
        # Another tab may have answered, and a run that was stopped as it waited has yet to end.
        await feed.until(lambda: is_at_rest() or not following().is_over)
        handle = following()
        if is_at_rest():
            break
    rest = (*writer.update(), *writer.finish()) if writer and handle.run else ()
    yield await encoded((*rest, _last_chunk(handle))) + "data: [DONE]\n\n"


def _changes_only_text(event: events.RunEvent) -> bool:
    is_transient = isinstance(event, events.Data) and event.transient
    return is_transient or isinstance(event, events.PartDelta)


def _notices(handle: InvocationHandle, batch: list[events.Followed]) -> Iterator[Json]:
    """What is for `onData` alone, and no part of the message."""
    outage = handle.run.outage if handle.run else None
    for _, event in batch:
        if isinstance(event, events.Data) and event.transient:
            yield {**event.part, "transient": True}
        elif isinstance(event, events.StepEnded) and outage and event.outage == outage:
            data = {"reason": outage.reason, "retryAt": outage.retry_at}
            yield {"type": "data-outage", "data": data, "transient": True}


def _last_chunk(handle: InvocationHandle) -> Json:
    if handle.status == "error":
        return {"type": "error", "errorText": handle.error or "The run failed."}
    reason = handle.run and handle.run.finish_reason
    reasons = {"suspended": "tool-calls", "cancelled": "interrupted"}
    complete = reason if reason in ("length", "content-filter") else "stop"
    return {"type": "finish", "finishReason": reasons.get(handle.status, complete)}
