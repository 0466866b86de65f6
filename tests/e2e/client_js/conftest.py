"""The tests of a module share a stack and a Node process, and so an event loop."""

import pytest
import pytest_asyncio

from stepwire_temporal.testing import Stack
from tests.apps.journal import Journal
from tests.e2e.client_js.driver import Client, Node


@pytest.fixture(scope="module")
def hosted():
    return False


@pytest.fixture(scope="module")
def shared_journal(tmp_path_factory):
    return Journal(tmp_path_factory.mktemp("journal"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(hosted, shared_journal, stepwire_temporal_server, tmp_path_factory):
    async with Stack(
        "tests.apps.agents:agent",
        authorize="tests.e2e.client_js.app:authorize",
        hosted=hosted,
        env=shared_journal.env,
        temporal=stepwire_temporal_server,
        directory=tmp_path_factory.mktemp("stack"),
    ) as started:
        yield started


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def node():
    async with Node() as started:
        yield started


@pytest_asyncio.fixture(loop_scope="module")
async def connect(node, stack):
    """`await connect()` joins a new session, and `await connect(name)` that one."""
    clients = []

    async def join(name=None, *, wait=True, **options):
        clients.append(client := Client(node, name or stack.session_name()))
        await client.connect({"gateway": stack.gateway.url, "session": client.name, **options})
        if wait:
            await client.ready()
        return client

    yield join
    for client in clients:
        await client.close()
