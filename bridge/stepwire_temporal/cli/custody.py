"""`stepwire export` and `stepwire delete`: through a gateway, or else with the key."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from stepwire import AgentSession, ConfigurationError, Settings
from stepwire.ledger.database import DEFAULT_FILE
from stepwire.sessions.client.gateway import GatewayClient


def run_export(name: str, gateway: str | None, headers: Mapping[str, str]) -> None:
    async def export() -> None:
        async with _session(name, gateway, headers) as session:
            print(json.dumps(await session.export(), indent=1))

    asyncio.run(export())


def run_delete(name: str, gateway: str | None, headers: Mapping[str, str]) -> None:
    async def delete() -> None:
        async with _session(name, gateway, headers) as session:
            await session.delete()
        print(f"Deleted {name}.")

    asyncio.run(delete())


@asynccontextmanager
async def _session(
    name: str, gateway: str | None, headers: Mapping[str, str]
) -> AsyncIterator[AgentSession | GatewayClient]:
    if gateway is None:
        _require_ledger()
        async with AgentSession(name) as session:
            yield session
        return
    client = GatewayClient(gateway, name, headers)
    try:
        yield client
    finally:
        await client.close()


def _require_ledger() -> None:
    """With a new, empty ledger, a deletion would succeed and leave the session in the real one."""
    if not (Settings().ledger or Path(DEFAULT_FILE).exists()):
        raise ConfigurationError(
            f"There is no {DEFAULT_FILE} here. Set STEPWIRE_LEDGER to the workers' ledger, "
            "or name a gateway with --url."
        )
