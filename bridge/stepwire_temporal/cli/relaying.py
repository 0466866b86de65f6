"""The relay as a context that is ready on entry, and drains on exit."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from stepwire.errors import ConfigurationError
from stepwire.relay import Relay
from stepwire.relay.server import listening
from stepwire_temporal.devtools.ports import listen


def relay_key() -> str:
    if key := os.environ.get("STEPWIRE_KEY", "").strip():
        return key
    raise ConfigurationError(
        "The relay needs STEPWIRE_KEY, of the form app.key:secret. To make one: "
        "export STEPWIRE_KEY=app.key:$(openssl rand -hex 32)"
    )


@asynccontextmanager
async def relay_service(
    *, host: str, port: int, monitor_port: int | None = None, **options: Any
) -> AsyncIterator[None]:
    listen(host, port).close()  # for its advice on a busy port
    keys = os.environ.get("STEPWIRE_ENCRYPTION_KEYS")
    namespaces = os.environ.get("STEPWIRE_IMITATED_NAMESPACES", "").replace(",", " ").split()
    relay = Relay(encryption_keys=keys, namespaces=namespaces, **options)
    async with listening(relay, host, port, monitor_port):
        yield
