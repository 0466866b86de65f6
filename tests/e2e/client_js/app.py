"""Who may do what, in the client's tests."""

from collections import Counter
from time import monotonic

from starlette.exceptions import HTTPException

from stepwire import Caller
from tests.apps.journal import Journal

_requests = Counter()


def authorize(request, session):
    if plan := request.headers.get("x-turn-down"):
        _turn_down(request, session, *plan.split(" ", 3))
    name = request.headers.get("x-user", "alice")
    if name == "stranger":
        return None
    return Caller(name, ["read"]) if name == "reader" else Caller(name)


def _turn_down(request, session, route, times, status, retry_after):
    """Answer the first requests to a route with an error, and note when each one came."""
    if request.url.path != f"/api/{route}":
        return
    Journal().record(session, at=monotonic())
    _requests[session] += 1
    if _requests[session] <= int(times):
        raise HTTPException(int(status), "Not now.", {"Retry-After": retry_after})
