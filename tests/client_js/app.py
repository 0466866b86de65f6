"""Who may do what, in the client's tests."""

from stepwire import Caller


def authorize(request, session):
    name = request.headers.get("x-user", "alice")
    if name == "stranger":
        return None
    return Caller(name, ["read"]) if name == "reader" else Caller(name)
