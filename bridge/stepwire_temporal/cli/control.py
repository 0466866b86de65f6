"""`stepwire steer` and `stepwire stop`."""

from collections.abc import Mapping

from stepwire.errors import Refused
from stepwire.sessions.client.gateway import GatewayClient
from stepwire.sessions.client.session import ClientSession
from stepwire_temporal.cli.terminal import inert


async def run_steer(session: str, text: str, url: str, headers: Mapping[str, str]) -> None:
    gateway = GatewayClient(url, session.strip(), headers)
    try:
        run_id = await gateway.steer(text)
    finally:
        await gateway.close()
    print(f"Accepted by run {inert(run_id)}")


async def run_stop(session: str, reason: str, url: str, headers: Mapping[str, str]) -> None:
    async with ClientSession(session.strip(), gateway=url, headers=headers) as client:
        run = await client.stop(reason)
    if run.findings is None:
        raise Refused("The run ended before it could sum up.")
    print(inert(run.findings))
