"""A client's two requests to the gateway."""

import asyncio
from collections.abc import Mapping
from typing import Any

import httpx

from stepwire.channel.tokens import Token
from stepwire.errors import GatewayError, Refused

_RETRY_PAUSES = (0.1, 0.3, 0.6, 1.0, 2.0, 4.0)


class GatewayClient:
    """Both requests are safe to repeat, so failures that may pass are retried."""

    def __init__(self, url: str, session_name: str, headers: Mapping[str, str] | None) -> None:
        self._http = httpx.AsyncClient(base_url=url.strip(), headers=headers, timeout=30)
        self._session_name = session_name

    async def token(self) -> Token:
        query = {"sessionName": self._session_name}
        return Token.from_json(await self._request("GET", "api/token", params=query))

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

    async def close(self) -> None:
        await self._http.aclose()

    async def _request(self, method: str, path: str, **content: Any) -> Any:
        try:
            response = await self._http.request(method, path, **content)
        except httpx.HTTPError as error:
            raise GatewayError(
                f"Cannot reach the gateway at {self._http.base_url}: {error}"
            ) from None
        is_json = response.headers.get("content-type", "").startswith("application/json")
        body = response.json() if is_json else None
        if response.is_success and body:
            return body
        reason = body.get("error") if isinstance(body, dict) else None
        if response.status_code == httpx.codes.CONFLICT:
            raise Refused(reason)
        reason = reason or f"{response.url.copy_with(query=None)} did not answer as a gateway does."
        raise GatewayError(f"{reason} (HTTP {response.status_code})", response.status_code)
