import os
from contextlib import AsyncExitStack

import pytest

from tests.apps.journal import VARIABLE, Journal
from tests.stock.driver import StockChat, StockClient

pytest_plugins = ["stepwire_temporal.testing", "tests.servers"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share servers go to one worker: those of a file, and all those of the page."""
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(
            pytest.mark.xdist_group("page" if file.startswith("tests/e2e/page/") else file)
        )


@pytest.fixture
async def stock():
    """`await stock(stack, session=None, use_chat=False)` gives a connected stock client."""
    async with AsyncExitStack() as cleanup:

        async def connect(stack, session=None, *, use_chat=False, gateway=None, **options):
            session = session or stack.session_name()
            await stack.watch(session)
            client = (StockChat if use_chat else StockClient)(
                (gateway or stack.gateway).url,
                session,
                hosted=bool(os.environ.get("STEPWIRE_TEST_ABLY_KEY")),
                **options,
            )
            return await cleanup.enter_async_context(client)

        yield connect


@pytest.fixture(autouse=True)
def journal(tmp_path_factory, monkeypatch):
    """What test apps record. Every process that a test starts finds it in the environment."""
    directory = tmp_path_factory.mktemp("journal")
    monkeypatch.setenv(VARIABLE, str(directory))
    return Journal(directory)
