"""A client's requests to the gateway."""

import asyncio
from collections.abc import Mapping
from typing import Any

import httpx

from stepwire.channel.tls import tls_context
from stepwire.channel.tokens import Token
from stepwire.errors import GatewayError, LedgerUnavailable, Refused
from stepwire.wire.history import MAX_PAGE_TURNS, Page
from stepwire.wire.message import well_formed
from stepwire.wire.references import File

_RETRY_PAUSES = (0.1, 0.3, 0.6, 1.0, 2.0, 4.0)


class GatewayClient:
    """Every request but a steer is safe to repeat."""

    def __init__(self, url: str, session_name: str, headers: Mapping[str, str] | None) -> None:
        self._url = url.strip()
        # httpx would refuse a token that ends with a newline, and quote it in its error.
        self._headers = {name: value.strip() for name, value in (headers or {}).items()}
        self._http: httpx.AsyncClient | None = None
        self._session_name = session_name
        self._query = {"sessionName": session_name}

    async def token(self) -> Token:
        return Token.from_json(await self._request("GET", "api/token", params=self._query))

    async def invoke(self, event_id: str) -> str:
        """Ask the agent to act on a published event. Returns the id of its run."""
        body = {"inputEventId": event_id, "sessionName": self._session_name}
        for pause in _RETRY_PAUSES:
            try:
                return (await self._request("POST", "api/chat", json=body))["runId"] or ""
            except GatewayError as error:
                if error.status and error.status < 500:
                    raise
            await asyncio.sleep(pause)
        return (await self._request("POST", "api/chat", json=body))["runId"] or ""

    async def steer(self, text: str) -> str:
        """Returns the id of the run that accepted it."""
        body = self._query | {"text": well_formed(text)}
        return str((await self._request("POST", "api/steer", json=body))["runId"])

    async def stop(self, reason: str, run_id: str | None) -> str:
        """Returns the id of the run that is stopping."""
        body = self._query | {"reason": well_formed(reason), "runId": run_id}
        return str((await self._request("POST", "api/stop", json=body))["runId"])

    async def history(self) -> Page:
        """All that the ledger holds of the session."""
        whole = await self._page_before("")
        while whole.has_older:
            page = await self._page_before(whole.messages[0].serial)
            whole.messages[:0], whole.has_older = page.messages, page.has_older
        return whole

    async def upload(self, file: File) -> str:
        """Returns the file's URL."""
        headers = {"Content-Type": file.media_type}
        content = {"params": self._query, "content": file.content, "headers": headers}
        return str((await self._request("POST", "api/files", **content))["url"])

    async def download(self, file_id: str) -> bytes:
        response = await self._send("GET", f"api/files/{file_id}", params=self._query)
        if not response.is_success:
            _read(response)
        return response.content

    async def export(self) -> dict[str, Any]:
        return dict(await self._request("GET", "api/session", params=self._query))

    async def delete(self) -> None:
        await self._request("DELETE", "api/session", params=self._query)

    async def close(self) -> None:
        """A later request opens a new connection."""
        http, self._http = self._http, None
        if http:
            await http.aclose()

    async def _page_before(self, serial: str) -> Page:
        query = self._query | {"before": serial, "turns": str(MAX_PAGE_TURNS)}
        try:
            return Page.from_json(await self._request("GET", "api/history", params=query))
        except GatewayError as error:
            if error.status == httpx.codes.NOT_FOUND:
                return Page()  # an application's own gateway need not have the route
            if error.status and error.status < 500:
                raise
            raise LedgerUnavailable(str(error)) from None

    async def _request(self, method: str, path: str, **content: Any) -> Any:
        return _read(await self._send(method, path, **content))

    async def _send(self, method: str, path: str, **content: Any) -> httpx.Response:
        http = self._http = self._http or httpx.AsyncClient(
            verify=tls_context(), base_url=self._url, headers=self._headers, timeout=30
        )
        try:
            return await http.request(method, path, **content)
        except httpx.HTTPError as error:
            raise GatewayError(
                f"Cannot reach the gateway at {_without_secrets(http.base_url)}: {error}"
            ) from None


def _without_secrets(url: httpx.URL) -> httpx.URL:
    return url.copy_with(userinfo=b"", query=None)


def _read(response: httpx.Response) -> Any:
    is_json = response.headers.get("content-type", "").startswith("application/json")
    body = response.json() if is_json else None
    if response.is_success and body:
        return body
    reason = body.get("error") if isinstance(body, dict) else None
    if response.status_code == httpx.codes.CONFLICT:
        raise Refused(reason)
    reason = reason or f"{_without_secrets(response.url)} did not answer as a gateway does."
    raise GatewayError(f"{reason} (HTTP {response.status_code})", response.status_code)
