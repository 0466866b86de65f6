"""Who may have which thread. Every thread route comes through here."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from stepwire.errors import Refused
from stepwire.ledger.records import Record
from stepwire.wire.identity import Caller
from stepwire.wire.message import json_text
from stepwire_temporal.gateway.auth import THREAD_RECORD, Authorizer, require
from stepwire_temporal.gateway.backend import Backend
from stepwire_temporal.gateway.threads.bodies import Json
from stepwire_temporal.gateway.threads.dialect import StateView
from stepwire_temporal.gateway.threads.thread import RUN_RECORD, Thread, ThreadRun


@dataclass(frozen=True)
class ThreadApi:
    backend: Backend
    door: Authorizer
    dialect: StateView
    assistant_id: str

    def route(
        self, method: str, path: str, handler: Callable[["ThreadRequest"], Awaitable[ASGIApp]]
    ) -> Route:
        """What the handler takes hold of stays held while its response streams."""

        async def endpoint(request: Request) -> ASGIApp:
            async def respond(scope: Scope, receive: Receive, send: Send) -> None:
                async with AsyncExitStack() as held:
                    await (await handler(ThreadRequest(self, request, held)))(scope, receive, send)

            return respond

        return Route(path, endpoint, methods=[method])


@dataclass(frozen=True)
class ThreadRequest:
    """One request."""

    desk: ThreadApi
    request: Request
    held: AsyncExitStack

    def new_id(self) -> str:
        """The prefix is for an `authorize` that goes by a session's name."""
        return self.request.query_params.get("prefix", "") + str(uuid4())

    async def caller(self, thread_id: str) -> Caller:
        return await self.desk.door.identify(self.request, thread_id)

    async def thread(self, thread_id: str | None = None) -> Thread:
        """The thread in the path, or the one that is named."""
        thread = await self._hold(thread_id or self.request.path_params["thread_id"])
        if not _exists(thread):
            raise _no_such("thread")
        return thread

    async def create(self, thread_id: str, metadata: Json, *, may_exist: bool) -> Thread:
        thread = await self._hold(thread_id)
        is_new = not _exists(thread)
        if is_new:
            require(thread.caller, "send")
            value = {"metadata": metadata, "nonce": uuid4().hex}
            thread.record = await thread.feed.ledger.records.put_if_absent(
                thread_id, THREAD_RECORD, "", value, owner=thread.caller.id
            )
            _check_owner(thread.record, thread.caller)
            is_new = thread.record.value["nonce"] == value["nonce"]
        if not (is_new or may_exist):
            raise Refused("A thread with this id already exists.")
        return thread

    async def run(self) -> ThreadRun:
        """The run in the path, which need not name its thread."""
        path = self.request.path_params
        if "thread_id" in path:
            return await (await self.thread()).invocation(path["run_id"])
        records, run_id = self.desk.backend.pool.ledger.records, path["run_id"]
        found = await records.owned_by(run_id, RUN_RECORD, limit=1) if run_id.isprintable() else []
        if not found:
            raise _no_such("run")
        try:
            thread = await self.thread(found[0].session)
        except HTTPException:
            raise _no_such("run") from None
        return await thread.invocation(run_id)

    async def _hold(self, thread_id: str) -> Thread:
        caller, pool = await self.caller(thread_id), self.desk.backend.pool
        record = await self._own_record(thread_id, caller)
        feed = await self.held.enter_async_context(pool.feed(thread_id))
        await feed.refresh()  # another gateway may have answered this client a moment ago
        # Someone may have created it meanwhile, and their messages must not pass for ownerless.
        record = record or await self._own_record(thread_id, caller)
        return Thread(feed, caller, record, self.desk.dialect, self.desk.assistant_id)

    async def _own_record(self, thread_id: str, caller: Caller) -> Record | None:
        record = await self.desk.backend.pool.ledger.records.get(thread_id, THREAD_RECORD, "")
        _check_owner(record, caller)
        return record


def json_response(body: Any, headers: dict[str, str] | None = None) -> Response:
    headers = {"Cache-Control": "no-store"} | (headers or {})
    return Response(json_text(body), headers=headers, media_type="application/json")


def _exists(thread: Thread) -> bool:
    return bool(thread.record or thread.feed.conversation.tree.siblings)


def _check_owner(record: Record | None, caller: Caller) -> None:
    if record and record.owner != caller.id:
        raise _no_such("thread")


def _no_such(what: str) -> HTTPException:
    return HTTPException(404, f"There is no such {what}.")
