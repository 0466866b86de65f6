"""`stepwire dev` follows the app's files."""

import asyncio
import os
import time

import httpx
import pytest

from stepwire import ClientSession
from stepwire_temporal.cli.reloading import until_changed
from stepwire_temporal.devtools.servers import LOOPBACK, reserve_port
from stepwire_temporal.testing import ScriptedModel
from stepwire_temporal.testing.model import ToolCall
from tests.e2e.cli.support import all_gone, family_of
from tests.support import calls, eventually, texts

APP = '''
import os
from contextlib import asynccontextmanager
from pathlib import Path

from stepwire_temporal import Agent, tool

@tool(approval=True)
def refund() -> str:
    """Refund."""
    return "VERSION " + os.environ["SHOP"]

@asynccontextmanager
async def services():
    assert os.environ["SHOP"] != "closed", "The shop is closed."
    yield

agent = Agent("openai/mine", Path("prompt.md").read_text(), tools=[refund], lifespan=services)
'''


@pytest.mark.extended
async def test_edits_errors_and_all_keep_the_conversation_and_its_client(forked, tmp_path):
    app, prompt, env = (tmp_path / name for name in ("app.py", "prompt.md", ".env"))
    app.write_text(APP.replace("VERSION", "first"))
    prompt.write_text("Sell kettles.")
    env.write_text("SHOP=north")

    with ScriptedModel() as model, reserve_port() as port:
        url, variables = f"http://{LOOPBACK}:{port}", model.env | {"STEPWIRE_ENV_FILE": ""}
        script = model.on("Refund", ToolCall("refund"), "Done.")
        dev = forked("dev", "app:agent", f"--port={port}", env=variables)
        await dev.start()

        async def prints(text):
            await eventually(lambda: text in dev.log, timeout=60)

        async with ClientSession("one", gateway=url) as client:
            app.write_text("def broken(:\n")
            await prints("still running")
            assert 'app.py", line 1' in dev.log and "SyntaxError" in dev.log
            run = await client.wait(await client.send("Refund"))

            app.write_text(APP.replace("VERSION", "second"))
            env.write_text("SHOP=closed")
            await prints("The app is not running")
            async with httpx.AsyncClient(trust_env=False) as http:
                assert (await http.get(f"{url}/api/sessions")).status_code == 503

            env.write_text("SHOP=south")
            prompt.write_text("Repair bicycles.")
            await prints("Reloaded.")
            await client.approve(calls(client)[-1]["toolCallId"])
            await client.wait(run.id)

            assert texts(client) == ["Refund", "Done."]
        assert script.requests[1].tool_results == ["second south"]
        assert "Repair bicycles." in str(script.requests[1].body["messages"][0])

    started = family_of(dev.pid)
    assert await dev.stop() == 0
    await all_gone(started)


async def test_what_counts_as_a_change(tmp_path):
    app, prompt, later = (tmp_path / name for name in ("app.py", "prompt.md", "tools/later.py"))
    later.parent.mkdir()
    for file in (app, prompt, later):
        file.touch()
    os.utime(app, (0, time.time() + 3600))  # as a file from a machine with a fast clock is
    files = {app, prompt}

    await asyncio.wait_for(until_changed(files, since=time.time() - 60), 10)  # saved while loading

    waiting = asyncio.create_task(until_changed(files, since=time.time()))
    await asyncio.sleep(0.1)
    for name in ("notes.md", "state.json", ".#app.py"):
        (tmp_path / name).write_text("An app or an editor wrote this.")
    assert not (await asyncio.wait([waiting], timeout=0.8))[0]
    later.write_text("ANSWER = 42")
    await asyncio.wait_for(waiting, 10)
