"""`stepwire export` and `delete`, through a gateway or else with the key, and `use-ledger`."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from stepwire import AgentSession, ConfigurationError, Settings
from stepwire.ledger.database import DEFAULT_FILE
from stepwire.sessions.client.gateway import GatewayClient
from stepwire.sessions.feeds.pool import FeedPool
from stepwire_temporal.cli.terminal import one_line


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


def run_use_ledger() -> None:
    _require_ledger("Set STEPWIRE_LEDGER to the ledger to use.")
    print(asyncio.run(use_ledger()))


async def use_ledger() -> str:
    """Make the ledger in the environment the one in use, and say what came of it."""
    pool = FeedPool()
    try:
        replaced = await pool.ownership.replace()
    finally:
        await pool.close()
    line = f"The ledger in use is {pool.ledger.database.description}."
    return f"{line} It replaces {one_line(replaced)}." if replaced else line


@asynccontextmanager
async def _session(
    name: str, gateway: str | None, headers: Mapping[str, str]
) -> AsyncIterator[AgentSession | GatewayClient]:
    if gateway is None:
        _require_ledger("Set STEPWIRE_LEDGER to the workers' ledger, or name a gateway with --url.")
        async with AgentSession(name) as session:
            yield session
        return
    client = GatewayClient(gateway, name, headers)
    try:
        yield client
    finally:
        await client.close()


def _require_ledger(advice: str) -> None:
    if not (Settings().ledger or Path(DEFAULT_FILE).exists()):
        raise ConfigurationError(f"There is no {DEFAULT_FILE} here. {advice}")
