import itertools
import subprocess
import time
import uuid
from contextlib import suppress

import pytest
import redis

from stepwire_temporal.cli.programs import find_program
from tests.relay.support import TIMEOUT, Relay, free_port


class Valkey:
    """A server with the persistence that the relay's guarantee needs."""

    def __init__(self, directory):
        self.port = free_port()
        self._directory = directory
        self._databases = itertools.count()

    def start(self):
        program = find_program("valkey-server", package="valkey-server")
        settings = ["--port", str(self.port), "--bind", "127.0.0.1", "--databases", "256"]
        command = [program, *settings, "--appendonly", "yes", "--appendfsync", "always"]
        self._process = subprocess.Popen(command, cwd=self._directory, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + TIMEOUT
        while True:
            url = f"redis://127.0.0.1:{self.port}"
            with suppress(redis.RedisError), redis.Redis.from_url(url) as client:
                return client.ping()
            assert time.monotonic() < deadline, "Valkey did not start"
            time.sleep(0.02)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def new_url(self):
        return f"redis://127.0.0.1:{self.port}/{next(self._databases)}"


@pytest.fixture(scope="session")
def valkey(tmp_path_factory):
    server = Valkey(tmp_path_factory.mktemp("valkey"))
    server.start()
    yield server
    server.kill()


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
