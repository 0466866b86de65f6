"""Tests here share their stacks, and can run on the relay or on its imitation of hosted Ably."""

import asyncio
import copy
import os
from contextlib import AsyncExitStack

import pytest

from stepwire_temporal.testing import Stack
from stepwire_temporal.testing.fixtures import _STACKS
from tests.apps.journal import Journal
from tests.faults.guarantees.support import Intruder, finish, outcomes
from tests.support import assert_all_agree, texts

ALL_HOSTED = any(map(os.environ.get, ("STEPWIRE_TEST_HOSTED", "STEPWIRE_TEST_ABLY_KEY")))


def pytest_configure(config):
    config.addinivalue_line("markers", "also_hosted: run it on the hosted imitation too")
    config.addinivalue_line("markers", "needs_relay: it cannot run on a real Ably account")


def pytest_generate_tests(metafunc):
    if "hosted" in metafunc.fixturenames:
        both = metafunc.definition.get_closest_marker("also_hosted")
        modes = [True] if ALL_HOSTED else [False, True] if both else [False]
        metafunc.parametrize("hosted", modes, ids=lambda hosted: "hosted" if hosted else "relay")


@pytest.fixture(scope="session")
def shared_journal(tmp_path_factory):
    return Journal(tmp_path_factory.mktemp("journal"))


@pytest.fixture
def journal(shared_journal):
    for path in shared_journal.directory.iterdir():
        path.unlink()
    return shared_journal


@pytest.fixture(scope="module")
def running_stacks():
    stacks = {}
    yield stacks
    for stack in stacks.values():
        asyncio.run(stack.__aexit__())


@pytest.fixture
async def stack(
    request, hosted, journal, running_stacks, stepwire_temporal_server, tmp_path_factory
):
    """Like the kit's, but a module's tests share processes, which are revived between them."""
    options = {"app": "tests.apps.faults:agent", "hosted": hosted}
    for mark in reversed([*request.node.iter_markers("stack")]):
        options |= dict(zip(["app"], mark.args, strict=False)) | mark.kwargs
    key = repr(options)
    if key not in running_stacks:
        running_stacks[key] = await Stack(
            **options | {"env": journal.env | options.get("env", {})},
            temporal=stepwire_temporal_server,
            directory=tmp_path_factory.mktemp("stack"),
        ).__aenter__()
    shared = running_stacks[key]
    for process in (shared.temporal, *shared._processes):
        await process.thaw()
        await process.start()

    # Clients, proxies and added processes belong to this test and its event loop.
    own = copy.copy(shared)
    own._cleanup, own._witnesses = AsyncExitStack(), {}
    own.workers, own.gateways = [*shared.workers], [*shared.gateways]
    own._processes = [*shared._processes]
    own.model.refusals.clear()
    own.model._scripts.clear()
    request.node.stash[_STACKS] = [own]
    async with own._cleanup:
        yield own
    await shared.temporal.thaw()


@pytest.fixture
def aftermath(stack, stock, hosted):
    """What must hold after any scenario. Stock viewers are held to it only on the relay."""

    async def check(client, *stock_clients, headers=None):
        await stack.assert_agreement(client)
        if hosted:
            stock_clients = ()
        else:
            stock_clients += (await stock(stack, client.name, headers=headers),)
        await assert_all_agree(stack, client, *stock_clients)
        before = outcomes(client)

        script = stack.model.on("One more", "Gladly.")
        run = await finish(client, await client.send("One more"))

        assert (run.status, texts(client)[-1]) == ("complete", "Gladly.")
        assert all(run.end for run in client.runs)
        assert before.items() <= outcomes(client).items()
        assert stack.model.refusals == []
        await assert_all_agree(stack, client, *stock_clients)
        return script.requests[-1]

    return check


@pytest.fixture
async def intruder(stack):
    """`await intruder(session, headers)` holds a browser's token, and publishes what it likes."""
    async with AsyncExitStack() as cleanup:
        yield lambda session, headers=None: cleanup.enter_async_context(
            Intruder(stack.gateway.url, session, headers)
        )
