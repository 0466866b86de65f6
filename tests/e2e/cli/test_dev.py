import os
import re
import shlex
import signal
import socket
import stat
import subprocess
import sys

import httpx
import pytest

from stepwire import ClientSession
from stepwire_temporal.devtools.servers import LOOPBACK, reserve_port
from stepwire_temporal.testing import ScriptedModel
from stepwire_temporal.testing.model import ToolCall
from tests.conformance.agents import example
from tests.e2e.cli.support import APP, all_gone, family_of

LAST_WORDS = """
import asyncio, stepwire

async def main():
    async with stepwire.ClientSession("own") as session:
        print(session.messages[-1]["parts"][-1]["text"])

asyncio.run(main())
"""


@pytest.fixture
def port():
    with reserve_port() as free:
        yield free


@pytest.mark.extended
async def test_the_demo_from_first_start_to_restart(forked, refusal, tmp_path, port):
    url = f"http://{LOOPBACK}:{port}"
    profile = tmp_path / "temporal.toml"
    profile.write_text('[profile.default]\nnamespace = "production"\n')
    users_own = {
        "ABLY_API_KEY": "not a key",
        "TEMPORAL_NAMESPACE": "production",
        "TEMPORAL_CONFIG_FILE": str(profile),
    }
    front_ends = ["--origin= http://LocalHost:5173/chat", "--origin=https://front.example:443"]
    dev = forked("dev", f"--port={port}", *front_ends, env=users_own)
    await dev.start()
    assert "scripted" in dev.log
    assert stat.S_IMODE((tmp_path / ".stepwire" / "key").stat().st_mode) == 0o600

    async with ClientSession("first", gateway=url) as client:
        await client.wait(await client.send("Hello"))
        conversation = client.messages
    assert "I am a scripted offline model" in conversation[1]["parts"][-1]["text"]

    async with httpx.AsyncClient(trust_env=False) as http:
        temporal_ui = re.search(r"Temporal UI +(\S+)", dev.log)[1]
        assert (await http.get(temporal_ui)).status_code == 200
        assert (await http.get(f"{url}/config.json")).json()["temporalUi"] == temporal_ui
        token = f"{url}/api/token?sessionName=first"
        relay = (await http.get(token)).json()["relayUrl"]
        for target in (token, f"{relay}/time"):
            for headers, status in [
                ({"Origin": f"http://localhost:{port}"}, 200),
                ({"Origin": "http://localhost:5173"}, 200),
                ({"Origin": "https://front.example"}, 200),
                ({"Origin": "http://localhost:5174"}, 403),
                ({"Origin": "http://elsewhere.example"}, 403),
                ({"Host": f"elsewhere.example:{port}"}, 403),
            ]:
                response = await http.get(target, headers=headers)
                assert response.status_code == status
                shared_with = response.headers.get("Access-Control-Allow-Origin")
                assert shared_with == (headers["Origin"] if status == 200 else None)

    with reserve_port() as other:
        assert "Another stepwire dev" in await refusal("dev", f"--port={other}")

    started = family_of(dev.pid)
    assert len(started) > 2
    assert await dev.stop() == 0
    await all_gone(started)

    await dev.start()
    async with ClientSession("first", gateway=url) as client:
        assert client.messages == conversation
    started = family_of(dev.pid)
    await dev.kill()
    await all_gone(started)


async def test_an_own_app_and_model_until_ctrl_c(forked, port):
    with ScriptedModel("Hello from mine.") as model:
        dev = forked("dev", APP, "--model=openai/mine", f"--port={port}", env=model.env)
        await dev.start()
        async with ClientSession("own", gateway=f"http://localhost:{port}") as client:
            await client.wait(await client.send("Hello"))
            assert client.messages[1]["parts"][-1]["text"] == "Hello from mine."
        assert model.requests[0].body["model"] == "mine"
    started = family_of(dev.pid)
    os.kill(dev.pid, signal.SIGINT)
    assert await dev.wait() == 0
    await all_gone(started)
    assert "scripted" not in dev.log
    assert "Traceback" not in dev.log


@pytest.mark.extended
async def test_an_agent_of_the_openai_agents_sdk_as_it_is(forked, tmp_path, port):
    (tmp_path / "app.py").write_text(example("openai-agents.md", "Front desk"))
    with ScriptedModel() as model:
        script = model.on("Weather?", ToolCall("weather", {"city": "Oslo"}), "Clear.")
        dev = forked("dev", "app:agent", f"--port={port}", env=model.env)
        await dev.start()
        async with ClientSession("own", gateway=f"http://localhost:{port}") as client:
            run = await client.wait(await client.send("Weather?"))

    assert (run.status, len(run.steps)) == ("complete", 3)
    assert script.requests[1].tool_results == ["It is clear in Oslo."]
    assert await dev.stop() == 0
    assert "Traceback" not in dev.log


@pytest.mark.extended
async def test_it_serves_routed_tools_and_lets_other_programs_in(forked, tmp_path, port):
    with ScriptedModel() as model:
        script = model.on("Tomorrow?", ToolCall("forecast"), "Wet.")
        await forked("dev", APP, f"--port={port}", env=model.env).start()
        async with ClientSession("own", gateway=f"http://localhost:{port}") as client:
            await client.wait(await client.send("Tomorrow?"))

    assert script.requests[1].tool_results == ["Rain"]
    command = f"source .stepwire/env && {sys.executable} -c {shlex.quote(LAST_WORDS)}"
    assert subprocess.check_output(["bash", "-c", command], cwd=tmp_path, text=True) == "Wet.\n"
    assert stat.S_IMODE((tmp_path / ".stepwire" / "env").stat().st_mode) == 0o600


@pytest.mark.parametrize("origin", ["*", "localhost:5173"])
async def test_an_origin_that_is_no_address_is_named(forked, origin):
    dev = forked("dev", f"--origin={origin}")
    assert await dev.wait() == 2
    assert f"{origin!r} is not a page's address" in dev.log


async def test_a_busy_port_is_named(refusal, port):
    with socket.create_server((LOOPBACK, port)):
        assert f"Port {port} is in use" in await refusal("dev", f"--port={port}")


async def test_a_data_directory_that_is_a_file_is_named(refusal, tmp_path):
    (tmp_path / "taken").touch()
    assert "Cannot keep data in" in await refusal("dev", "--data-dir=taken")
