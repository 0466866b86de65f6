"""The relay as a context that is ready on entry, and drains on exit."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx

from stepwire.errors import ConfigurationError
from stepwire.relay import serve
from stepwire_temporal.devtools.ports import http_url, listen


def relay_key() -> str:
    if key := os.environ.get("STEPWIRE_KEY", "").strip():
        return key
    raise ConfigurationError(
        "The relay needs STEPWIRE_KEY, of the form app.key:secret. To make one: "
        "export STEPWIRE_KEY=app.key:$(openssl rand -hex 32)"
    )


@asynccontextmanager
async def relay_service(*, host: str, port: int, **options: Any) -> AsyncIterator[None]:
    listen(host, port).close()  # or another server's answer could pass for ours
    keys = os.environ.get("STEPWIRE_ENCRYPTION_KEYS")
    namespaces = os.environ.get("STEPWIRE_IMITATED_NAMESPACES", "").replace(",", " ").split()
    serving = asyncio.create_task(
        serve(host=host, port=port, encryption_keys=keys, namespaces=namespaces, **options)
    )
    owner = asyncio.current_task()
    assert owner is not None

    def fail_owner(_: object) -> None:
        owner.cancel()

    serving.add_done_callback(fail_owner)
    try:
        await _until_answering(f"{http_url(host, port)}/healthz")
        yield
    finally:
        serving.remove_done_callback(fail_owner)
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


async def _until_answering(url: str) -> None:
    # The URL is plain HTTP, and not verifying saves reading the certificate store.
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        while True:
            with suppress(httpx.TransportError):
                await http.get(url)
                return
            await asyncio.sleep(0.01)
