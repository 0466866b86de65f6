"""Which web pages may reach the relay."""

import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)


class Origins:
    """With no list, every page is let in: credentials are never cookies, so none rides along."""

    def __init__(self, allowed: Sequence[str] | None) -> None:
        self._allowed = None if allowed is None else {o.rstrip("/").lower() for o in allowed}

    def refusal(self, origin: str, host: str) -> str | None:
        if self._allowed is None:
            return None
        if not _LOOPBACK_HOST.fullmatch(host):
            return "This relay answers only to loopback host names."
        if origin and origin.lower() not in self._allowed:
            return "This relay does not serve pages of that origin."
        return None

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            headers = Headers(scope=scope)
            reason = self.refusal(headers.get("origin", ""), headers.get("host", ""))
            await (PlainTextResponse(reason, 403) if reason else app)(scope, receive, send)

        return guarded
