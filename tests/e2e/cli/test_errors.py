import socket
import subprocess
import sys

import pytest

from stepwire_temporal.devtools.servers import LOOPBACK, reserve_port
from tests.e2e.cli.support import APP

AGENT = "from stepwire_temporal import Agent\nagent = Agent(model='openai/scripted')\nnumber = 1\n"
NO_CHANNEL = "STEPWIRE_RELAY_URL"
KEY = {"STEPWIRE_KEY": "app.key:" + "s" * 32}


@pytest.fixture
def port():
    with reserve_port() as free:
        yield free


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("shop", "module:attribute"),
        ("shop:", "module:attribute"),
        ("nowhere:agent", "no module 'nowhere'"),
        ("nowhere.py:agent", "no file"),
        (".shop:agent", "leading dot"),
        ("shop:agnet", "It has: agent."),
        ("shop:number", "not an agent, a graph or an App"),
        ("json.py:agent", "Rename json.py"),
        # These load, and so get as far as the settings.
        ("shop:agent", NO_CHANNEL),
        ("shop.py:agent", NO_CHANNEL),
        ("./my dir/outer.py:agent", NO_CHANNEL),
        ("package/inner.py:agent", NO_CHANNEL),
        ("package.inner:agent", NO_CHANNEL),
    ],
)
async def test_naming_an_app(refusal, tmp_path, spec, message):
    files = {
        "shop.py": AGENT,
        "json.py": AGENT,
        "my dir/sibling.py": AGENT,
        "my dir/outer.py": "from sibling import agent",
        "package/__init__.py": AGENT,
        "package/inner.py": "from . import agent",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert message in await refusal("worker", spec)


async def test_an_app_that_fails_to_import_shows_only_its_own_frames(forked, tmp_path):
    (tmp_path / "shop.py").write_text("import a_missing_dependency\n")
    worker = forked("worker", "shop:agent")
    assert await worker.wait() == 1
    assert 'shop.py", line 1' in worker.log
    assert "importlib" not in worker.log
    assert "a_missing_dependency" in worker.log.splitlines()[-1]


async def test_the_gateway_needs_a_channel_and_a_decision_on_access(refusal, port):
    serve = ("serve", APP, f"--port={port}")
    assert NO_CHANNEL in await refusal(*serve, "--allow-anonymous")
    channel = KEY | {"STEPWIRE_RELAY_URL": f"http://{LOOPBACK}:{port}"}
    assert "anonymous" in await refusal(*serve, env=channel)
    assert "not a function" in await refusal(*serve, f"--authorize={APP}", env=channel)


@pytest.mark.extended
async def test_start_names_what_is_wrong(refusal, port, tmp_path):
    start = ("start", APP, f"--port={port}", "--allow-anonymous")
    strong = {"STEPWIRE_KEY": "app.key:" + "5f" * 16, "STEPWIRE_LEDGER": "sqlite:///chat.db"}
    assert "openssl rand" in await refusal(*start, env={"ABLY_API_KEY": "a.b:c"})
    assert "at least 32" in await refusal(*start, env={"STEPWIRE_KEY": "app.key:secret"})
    assert "anonymous" in await refusal(*start[:-1], env=strong)
    assert not list(tmp_path.glob("*.db"))
    no_temporal = strong | {"TEMPORAL_ADDRESS": f"{LOOPBACK}:{port}"}
    assert "Cannot reach Temporal" in await refusal(*start, env=no_temporal)
    with socket.create_server((LOOPBACK, port)):
        assert f"Port {port} is in use" in await refusal(*start, env=strong)


async def test_the_relay_names_what_is_wrong(refusal, port):
    relay = ("relay", f"--port={port}")
    assert "STEPWIRE_KEY" in await refusal(*relay)
    assert "sqlite:///" in await refusal(*relay, "--store=relay.db", env=KEY)
    with socket.create_server((LOOPBACK, port)):
        assert f"Port {port} is in use" in await refusal(*relay, env=KEY)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["relay", "--port=1", "--retention=soon"], "not a duration"),
        (["relay", "--port=70000"], "65535"),
        (["chat", "--header=no colon"], "'Name: value'"),
    ],
)
async def test_a_malformed_option_is_a_usage_error(forked, arguments, message):
    process = forked(*arguments)
    assert await process.wait() == 2
    assert message in process.log


@pytest.mark.parametrize("client", ["chat", "tail"])
async def test_a_client_names_a_gateway_that_is_not_there(refusal, client, port):
    assert f":{port}" in await refusal(client, "session", f"--url=http://{LOOPBACK}:{port}")


def test_help_loads_nothing_slow():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "stepwire_temporal", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "tail" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"temporalio", "litellm", "ably", "pydantic", "uvicorn"}


async def test_delete_does_not_make_do_with_a_new_ledger(refusal, port, tmp_path):
    channel = KEY | {"STEPWIRE_RELAY_URL": f"http://{LOOPBACK}:{port}"}
    assert "STEPWIRE_LEDGER" in await refusal("delete", "session", "--yes", env=channel)
    assert not [*tmp_path.glob("*.db")]
