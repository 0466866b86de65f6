"""Every route asks here who its caller is."""

import inspect
import re
from dataclasses import dataclass
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from stepwire.errors import InvalidInput, StepwireError
from stepwire.failures import report_failure
from stepwire.ledger.records import Records
from stepwire.wire.identity import Caller, Right, check_session_name, root_session
from stepwire_temporal.access import Authorize

THREAD_RECORD = "thread"
"""The kind of the record that a session has if it was created as a thread. Its creator owns it."""

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_ANONYMOUS = Caller("anonymous")


@dataclass(frozen=True)
class Authorizer:
    """With no `authorize`, it lets anyone in."""

    authorize: Authorize | None
    records: Records

    async def admit(self, request: Request, session_name: str, right: Right = "read") -> Caller:
        """The caller, if they may read the session and have `right` in it."""
        if (root := root_session(session_name)) != session_name:
            # Whoever may read a session may read its children, and nobody may do more there.
            reader = Caller((await self.admit(request, check_session_name(root))).id, ["read"])
            require(reader, right)
            return reader
        caller = await self.identify(request, session_name)
        require(caller, right)
        # A bare UUID tells `authorize` nothing about whose thread it is.
        if self.authorize and _UUID.fullmatch(session_name):
            thread = await self.records.get(session_name, THREAD_RECORD, "")
            if thread and thread.owner != caller.id:
                raise HTTPException(403, "You have no access to this session.")
        return caller

    async def identify(self, request: Request, session_name: str) -> Caller:
        """The caller, if `authorize` lets them read the session."""
        check_session_name(session_name)
        request.state.stepwire_session = session_name  # for the log, should the request fail
        if self.authorize is None:
            return _ANONYMOUS
        try:
            caller = await _ask(self.authorize, request, session_name)
        except (HTTPException, StepwireError):
            raise
        except Exception as error:
            text = report_failure(error, what="authorize", session=session_name)
            raise HTTPException(500, f"authorize failed. {text}") from None
        if caller is None:
            raise HTTPException(403, "You have no access to this session.")
        require(caller, "read")
        return caller


async def _ask(authorize: Authorize, request: Request, session_name: str) -> Caller | None:
    ask = partial(authorize, request, session_name)
    answer = ask() if inspect.iscoroutinefunction(authorize) else await run_in_threadpool(ask)
    caller = await answer if inspect.isawaitable(answer) else answer
    if caller and not isinstance(caller, Caller):
        raise TypeError(f"authorize must return a Caller or None, not {type(caller).__name__}.")
    return caller or None


def require(caller: Caller, right: Right) -> None:
    if right not in caller.rights:
        raise HTTPException(403, f"You do not have the right to {right} in this session.")


def session_in_query(request: Request) -> str:
    if not (session_name := request.query_params.get("sessionName")):
        raise InvalidInput("The query needs a sessionName.")
    return session_name
