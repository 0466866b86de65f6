"""The commands that do one thing and exit: `export`, `delete`, `use-ledger`, `steer` and `stop`."""

import asyncio
import codecs
import json
import re
from collections.abc import Mapping
from pathlib import Path

from stepwire import AgentSession, ConfigurationError, Settings
from stepwire.errors import Refused
from stepwire.ledger.database import DEFAULT_FILE
from stepwire.sessions.client.gateway import GatewayClient
from stepwire.sessions.client.session import ClientSession
from stepwire.sessions.feeds.runtime import runtime_for
from stepwire_temporal.cli.terminal import inert, one_line

_NOT_ASCII = re.compile(r"[^\x00-\x7e]+")


def run_export(name: str, gateway: str | None, headers: Mapping[str, str]) -> None:
    async def export() -> None:
        async with _session(name, gateway, headers) as session:
            decoder = codecs.getincrementaldecoder("utf-8")()
            async for piece in session.export_json():
                # As ASCII, so that no text can act on a terminal.
                text = decoder.decode(piece)
                print(_NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text), end="")
            print()

    asyncio.run(export())


def run_delete(name: str, gateway: str | None, headers: Mapping[str, str]) -> None:
    async def delete() -> None:
        async with _session(name, gateway, headers) as session:
            await session.delete()
        print(f"Deleted {name}.")

    asyncio.run(delete())


def run_use_ledger() -> None:
    _require_ledger("Set STEPWIRE_LEDGER to the ledger to use.")
    settings = Settings()

    async def on_own_relay() -> str:
        from stepwire_temporal.gateway.own_relay import own_relay, relay_settings

        async with own_relay(relay_settings(settings), None, {}).lifespan():
            return await use_ledger()

    # With no address, the relay is that of `stepwire start`, which may be refusing to start.
    print(asyncio.run(on_own_relay() if settings.key and not settings.relay_url else use_ledger()))


async def use_ledger() -> str:
    """Make the ledger in the environment the one in use, and say what came of it."""
    async with runtime_for() as runtime:
        replaced = await runtime.ledger_check.replace()
    line = f"The ledger in use is {runtime.ledger.database.description}."
    return f"{line} It replaces {one_line(replaced)}." if replaced else line


def _session(
    name: str, gateway: str | None, headers: Mapping[str, str]
) -> AgentSession | GatewayClient:
    if gateway is not None:
        return GatewayClient(gateway, name, headers)
    _require_ledger("Set STEPWIRE_LEDGER to the workers' ledger, or name a gateway with --url.")
    return AgentSession(name)


def _require_ledger(advice: str) -> None:
    if not (Settings().ledger or Path(DEFAULT_FILE).exists()):
        raise ConfigurationError(f"There is no {DEFAULT_FILE} here. {advice}")


async def run_steer(session: str, text: str, url: str, headers: Mapping[str, str]) -> None:
    async with GatewayClient(url, session.strip(), headers) as gateway:
        run_id = await gateway.steer(text)
    print(f"Accepted by run {inert(run_id)}")


async def run_stop(session: str, reason: str, url: str, headers: Mapping[str, str]) -> None:
    async with ClientSession(session.strip(), gateway=url, headers=headers) as client:
        run = await client.stop(reason)
    if run.findings is None:
        raise Refused("The run ended before it could sum up.")
    print(inert(run.findings))
