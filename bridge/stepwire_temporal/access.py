"""The function with which an application decides who may do what in a session."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request

from stepwire.wire.identity import Caller

Authorize = Callable[[Request, str], Awaitable[Caller | None] | Caller | None]
"""Takes the request and the session's name. Returns the caller and their rights, or None."""
