import pytest

from stepwire_temporal.sandbox.host import Host
from stepwire_temporal.sandbox.policy import load_policy
from tests.e2e.sandbox.support import MAPS_KEY, WEATHER_KEY, Mock, Shell


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty folder to work in, with two fake keys in the environment."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("WEATHER_KEY", WEATHER_KEY)
    monkeypatch.setenv("MAPS_KEY", MAPS_KEY)
    return folder


@pytest.fixture
def weather():
    with Mock() as mock:
        yield mock


@pytest.fixture
def maps():
    with Mock() as mock:
        yield mock


@pytest.fixture
async def start_shell(project):
    """`await start_shell(policy_text)` gives a new guest."""
    started = []

    async def start(text="", *, sources=False):
        (project / "policy.toml").write_text(text)
        policy = load_policy("policy.toml")
        host = Host(policy, project, sources=sources)
        started.append(Shell(await host.launch("shell"), policy.limits))
        return started[-1]

    yield start
    for shell in started:
        shell.guest.close()
        await shell.guest.exited
