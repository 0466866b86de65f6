import uuid

import pytest

from tests.integration.relay.support import Relay


@pytest.fixture(scope="session", params=["sqlite", "redis"])
def new_store(request, tmp_path_factory):
    if request.param == "redis":
        return request.getfixturevalue("valkey").new_url
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('relay')}/relay.db"


@pytest.fixture(scope="session")
def any_relay(new_store):
    """A shared relay, on each store in turn."""
    with Relay(new_store()) as relay:
        yield relay


@pytest.fixture(scope="session")
def relay(tmp_path_factory):
    """A shared relay, for what does not depend on the store."""
    with Relay(f"sqlite:///{tmp_path_factory.mktemp('relay')}/relay.db") as relay:
        yield relay


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/relay.db"


@pytest.fixture
def channel():
    return f"chat:{uuid.uuid4().hex}"
