"""Every route asks here who its caller is."""

import inspect
from dataclasses import dataclass
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from stepwire.errors import InvalidInput
from stepwire.wire.identity import Caller, Right, check_session_name
from stepwire_temporal.access import Authorize
from stepwire_temporal.children.names import root_session

_ANONYMOUS = Caller("anonymous")


@dataclass(frozen=True)
class Door:
    """With no `authorize`, it lets anyone in."""

    authorize: Authorize | None

    async def admit(self, request: Request, session_name: str, right: Right = "read") -> Caller:
        """The caller, if they may read the session and have `right` in it."""
        if (root := root_session(session_name)) != session_name:
            # Whoever may read a session may read its children, and nobody may do more there.
            reader = Caller((await self.admit(request, check_session_name(root))).id, ["read"])
            require(reader, right)
            return reader
        check_session_name(session_name)
        if self.authorize is None:
            return _ANONYMOUS
        ask = partial(self.authorize, request, session_name)
        is_async = inspect.iscoroutinefunction(self.authorize)
        answer = ask() if is_async else await run_in_threadpool(ask)
        caller = await answer if inspect.isawaitable(answer) else answer
        if not caller:
            raise HTTPException(403, "You have no access to this session.")
        if not isinstance(caller, Caller):
            raise TypeError(f"authorize must return a Caller or None, not {type(caller).__name__}.")
        require(caller, "read")
        require(caller, right)
        return caller


def require(caller: Caller, right: Right) -> None:
    if right not in caller.rights:
        raise HTTPException(403, f"You do not have the right to {right} in this session.")


def session_in_query(request: Request) -> str:
    if not (session_name := request.query_params.get("sessionName")):
        raise InvalidInput("The query needs a sessionName.")
    return session_name
