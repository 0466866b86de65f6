"""Two of everything, on Valkey and PostgreSQL."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from stepwire_temporal.testing import Proxy
from stepwire_temporal.testing.model import Gate, ToolCall
from tests.integration.ledger.support import closing_ledger, fold
from tests.support import attempts, texts

pytestmark = pytest.mark.extended


class Balancer(Proxy):
    """Sends each connection to the first of its servers that takes it."""

    def __init__(self, *servers):
        super().__init__(servers[0].url)
        self._servers = servers

    async def _link(self, reader, writer):
        for server in self._servers:
            with suppress(OSError):
                _, probe = await asyncio.open_connection("127.0.0.1", urlsplit(server.url).port)
                probe.close()
                self._target = urlsplit(server.url)
                await super()._link(reader, writer)
                return


async def test_one_of_each_is_killed_mid_stream(start_stack, valkey, postgres, journal):
    ledger_url = postgres.new_url()
    stack = await start_stack(
        "tests.apps.agents:watchful",
        workers=0,
        gateways=0,
        store=valkey.new_url(),
        env={"STEPWIRE_LEDGER": ledger_url},
    )
    doomed_relay = await stack.add_relay()
    async with Balancer(doomed_relay, stack.relay) as relays:
        env = {"STEPWIRE_RELAY_URL": relays.url}
        doomed_worker, doomed_gateway, gateway = await asyncio.gather(
            stack.add_worker(env=env), stack.add_gateway(env=env), stack.add_gateway(env=env)
        )
        async with Balancer(doomed_gateway, gateway) as gateways:
            gate, words = Gate(), " ".join(f"word{n}" for n in range(40))
            clients, scripts = [], []
            for n in range(3):
                replies = [ToolCall("lookup", {"key": str(n)}), ["A lost start ", gate], words]
                scripts.append(stack.model.on(f"Go {n}", *replies))
                clients.append(client := await stack.client(gateway=gateways))
                await client.wait(await client.send("Before"))
                await client.send(f"Go {n}")
                await client.until(lambda client=client: "lost start" in texts(client)[-1])
            await stack.add_worker(env=env)

            await asyncio.gather(doomed_relay.kill(), doomed_gateway.kill(), doomed_worker.kill())

            for n, client in enumerate(clients):
                run = await client.wait(client.runs[-1].id)
                assert attempts(run) == [["complete"], ["complete"], ["superseded", "complete"]]
                await client.wait(await client.send("After"))
                assert texts(client) == ["Before", "OK.", f"Go {n}", words, "After", "OK."]
                await stack.assert_agreement(client)

    assert [entry["key"] for entry in journal.entries("lookup")] == ["0", "1", "2"]
    assert [len(script.requests) for script in scripts] == [3, 3, 3]
    temporal = await stack.temporal_client()
    async with closing_ledger(ledger_url) as ledger:
        for client in clients:
            await temporal.get_workflow_handle(client.runs[-1].id).result()
            saved = (await ledger.turns.page(client.name)).messages
            assert fold(saved).messages == client.messages
            assert len({message.serial for message in saved}) == len(saved)
