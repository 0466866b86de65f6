import uuid

import pytest

from tests.integration.relay.support import STORES, InProcessRelay, ServedRelay, store_maker


@pytest.fixture(params=STORES)
def new_store(request):
    return store_maker(request)


@pytest.fixture
async def any_relay(new_store):
    """A relay in process, on each store in turn."""
    async with InProcessRelay(new_store()) as relay:
        yield relay


@pytest.fixture(scope="session")
def relay(tmp_path_factory):
    """A shared relay on a port, for what does not depend on the store."""
    with ServedRelay(f"sqlite:///{tmp_path_factory.mktemp('relay')}/relay.db") as relay:
        yield relay


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/relay.db"


@pytest.fixture
def channel():
    return f"chat:{uuid.uuid4().hex}"
