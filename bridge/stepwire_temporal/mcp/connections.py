"""A worker's connections to MCP servers: one for each server and set of credentials."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

import httpx2
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from stepwire.errors import ShownError
from stepwire.failures import first_error, redact, secrets_in
from stepwire.sessions.feeds.runtime import Runtime
from stepwire_temporal.mcp.session import Call, Server, Session, watch_responses, without_paths
from stepwire_temporal.runs.activity import worker_runtime

log = logging.getLogger(__name__)

_LIST_SECONDS = 60
"""How long a list of tools is used, unless the server says that it has changed."""
_REFRESH_SECONDS = 2
"""How long a model call waits for a list that is only a refresh, or follows a failure."""
_MAX_CONNECTIONS = 500
"""To all servers together."""
_SESSION_NAME = re.compile(r"(^|[-_])(auth|cookie|jwt|session)($|[-_])", re.IGNORECASE)
_NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout)
_IN_DOUBT = "The call may have taken effect."


class Unavailable(ShownError):
    """A server cannot be used now. The text holds no credential."""


class Connection:
    """A session with a server, opened again whenever it is found to be gone."""

    def __init__(self, server: Server, credentials: Mapping[str, str]) -> None:
        self.users = 0
        self._server = server
        self._credentials = credentials
        self._secrets = sorted(_secrets_of(credentials), key=len, reverse=True)
        self._session: Session | None = None
        self._ending: set[asyncio.Task[None]] = set()
        self._tools: dict[str, types.Tool] | None = None
        self._fresh_until = 0.0
        self._listing: asyncio.Task[None] | None = None
        self._failure: str | None = None

    async def tools(self) -> dict[str, types.Tool]:
        """The tools by name. While the server is down, those that it had last."""
        if time.monotonic() > self._fresh_until:
            is_first = self._tools is None and self._failure is None
            await asyncio.wait([self._list_soon()], timeout=None if is_first else _REFRESH_SECONDS)
        if self._tools is None:
            raise Unavailable(self._failure)
        return self._tools

    async def call(self, call: Call) -> types.CallToolResult | types.InputRequiredResult:
        """Send a call, and a second time only if it is certain that the first did not run.

        Raises `MCPError` for the server's own refusal, and `Unavailable` for any other failure.
        """
        for is_last in (False, True):
            if not (self._session and self._session.is_open):
                await asyncio.wait([self._list_soon()])
            if not ((session := self._session) and session.is_open):
                raise Unavailable(f"{self._failure or self._said('has stopped')} Nothing was run.")
            responses = watch_responses()
            try:
                return await session.call(call)
            except Exception as error:
                # Any later response is to something that was sent while the tool ran.
                refusal = _error_in(responses[:1])
                if _is_session_lost(refusal):
                    self._drop(session)
                    if not is_last:
                        continue
                if isinstance(error, MCPError) and not _is_outage(error, refusal):
                    raise
                is_unsent = not responses and isinstance(error.__cause__, _NO_CONNECTION)
                has_not_run = is_unsent or (refusal and refusal.is_client_error)
                outcome = "Nothing was run." if has_not_run else _IN_DOUBT
                failure = f"{self._explain(error, refusal)} {outcome}"
            break
        raise Unavailable(failure)  # outside the handler, so that no credential is chained

    def mask(self, value: Any) -> Any:
        """JSON data from the server, less any credential that it repeats."""
        match value:
            case str():
                for secret in self._secrets:
                    value = value.replace(secret, "[redacted]")
            case list() if self._secrets:
                return [self.mask(item) for item in value]
            case dict() if self._secrets:
                return {self.mask(key): self.mask(item) for key, item in value.items()}
        return value

    async def close(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])
        if self._session:
            self._drop(self._session)
        if self._ending:
            await asyncio.wait(self._ending)

    def _list_soon(self) -> asyncio.Task[None]:
        """In a task of its own, so that runs share it and a Stop does not undo it."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._list(), context=Context())
        return self._listing

    async def _list(self) -> None:
        responses = watch_responses()
        if (session := self._session) and session.is_open:
            await self._list_on(session, responses)
            if session.is_open:
                return  # even after a failure, since calls may be running on it
        if session:
            self._drop(session)
        self._session = session = Session(self._server, self._credentials, self._log, self._expire)
        await self._list_on(session, responses)
        if not session.is_open:
            self._drop(session)

    async def _list_on(self, session: Session, responses: list[httpx2.Response]) -> None:
        responses.clear()
        try:
            async with asyncio.timeout(self._server.connect_seconds):
                self._tools = await session.list_tools()
        except Exception as error:
            refusal = _error_in(responses[-1:])
            if session.is_open and _is_session_lost(refusal):
                self._drop(session)
            else:
                self._failure = self._explain(error, refusal)
        else:
            self._failure, self._fresh_until = None, time.monotonic() + _LIST_SECONDS

    def _expire(self) -> None:
        self._fresh_until = 0

    def _drop(self, session: Session) -> None:
        if self._session is session:
            self._session = None
            self._ending.add(ending := session.close())
            ending.add_done_callback(self._ending.discard)

    def _explain(self, error: BaseException, refusal: httpx2.Response | None) -> str:
        """Log a failure, and say what kind it is."""
        error = first_error(error)
        cause = error.__cause__ or error
        if refusal:
            status = refusal.status_code
            problem = "refused the credentials" if status in (401, 403) else "failed"
            problem += f" (HTTP {status})"
        elif isinstance(error, TimeoutError):
            problem = f"did not answer in {self._server.connect_seconds:g} s"
        elif isinstance(cause, httpx2.LocalProtocolError | UnicodeError):
            return self._said("cannot be sent these headers")  # the error would quote them
        elif isinstance(cause, _NO_CONNECTION):
            problem = "cannot be reached"
        elif isinstance(error, OSError):
            problem = f"could not be started ({error.strerror})"
        elif isinstance(error, ConnectionClosedError):
            problem = "closed the connection" if self._server.url else "has stopped"
        else:
            problem = "gave no valid answer"
        self._log(
            f"{problem}: {type(cause).__name__}: {without_paths(str(cause))}", logging.WARNING
        )
        return self._said(problem)

    def _said(self, problem: str) -> str:
        return f"The MCP server {self._server.label} {problem}."

    def _log(self, text: str, level: int = logging.INFO) -> None:
        log.log(level, "MCP server %s: %s", self._server.label, redact(self.mask(text)))


def _secrets_of(credentials: Mapping[str, str]) -> set[str]:
    """Not every value: a tenant's id or a folder's path belongs in results."""
    more = {
        f"secret_{index}": text
        for index, (name, text) in enumerate(credentials.items())
        if _SESSION_NAME.search(name)
    }
    return set(secrets_in({**credentials, **more}))


def _error_in(responses: list[httpx2.Response]) -> httpx2.Response | None:
    return next((each for each in responses if each.is_error), None)


def _is_session_lost(refusal: httpx2.Response | None) -> bool:
    """The standard says 404, and the reference server says 400."""
    if refusal is None:
        return False
    return refusal.status_code in (400, 404) and "mcp-session-id" in refusal.request.headers


def _is_outage(error: MCPError, refusal: httpx2.Response | None) -> bool:
    """A newer server sends its refusal of one call with the status 400."""
    return isinstance(error, ConnectionClosedError) or bool(refusal and refusal.status_code != 400)


class _Pool:
    """A worker's connections, from the one that was used longest ago."""

    def __init__(self) -> None:
        self._connections: dict[tuple[Server, frozenset[tuple[str, str]]], Connection] = {}
        self._freed = asyncio.Event()
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def use(
        self, server: Server, credentials: Mapping[str, str]
    ) -> AsyncIterator[Connection]:
        key = (server, frozenset(credentials.items()))
        try:
            async with asyncio.timeout(server.connect_seconds):
                while key not in self._connections and not self._make_room(server):
                    self._freed.clear()
                    await self._freed.wait()
        except TimeoutError:
            raise Unavailable(
                f"Every connection to the MCP server {server.label} is in use (max_connections)."
            ) from None
        connection = self._connections.pop(key, None) or Connection(server, credentials)
        self._connections[key] = connection
        connection.users += 1
        try:
            yield connection
        finally:
            connection.users -= 1
            self._freed.set()

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._connections.values()), *self._closing)

    def _make_room(self, server: Server) -> bool:
        """By label, since each tenant may have its own path or arguments for one server."""
        keys = [key for key in self._connections if key[0].label == server.label]
        if len(keys) < server.max_connections:
            if len(self._connections) < max(_MAX_CONNECTIONS, server.max_connections):
                return True
            keys = list(self._connections)
        idle = next((key for key in keys if not self._connections[key].users), None)
        if idle:
            self._closing.add(closing := asyncio.create_task(self._connections.pop(idle).close()))
            closing.add_done_callback(self._closing.discard)
        return bool(idle)


_pools: WeakKeyDictionary[Runtime, _Pool] = WeakKeyDictionary()


def connection_to(
    server: Server, credentials: Mapping[str, str]
) -> AbstractAsyncContextManager[Connection]:
    """This worker's connection, which is not closed to make room while the block lasts."""
    if (runtime := worker_runtime()) not in _pools:
        _pools[runtime] = _Pool()
        runtime.on_close.push_async_callback(_pools[runtime].close)
    return _pools[runtime].use(server, credentials)
