"""The manual's site on stock uvicorn, under a prefix, behind a proxy that ends TLS."""

import asyncio
import re
import ssl
import sys
from contextlib import suppress

import httpx
import pytest
import trustme

from stepwire import ChannelUnavailable, ClientSession, StepwireError
from stepwire_temporal.devtools.servers import (
    LOOPBACK,
    Process,
    Program,
    neutral_environment,
    reserve_port,
)
from tests.e2e.docs.test_docs import python_examples
from tests.support import ROOT

ADA = {"x-user": "ada"}
APP = """
from types import SimpleNamespace

from stepwire_temporal import Agent

agent = Agent("openai/scripted", name="site", task_queue={!r})


async def user_of(request):
    return SimpleNamespace(id=request.headers["x-user"]) if "x-user" in request.headers else None
"""
JOB = """
import asyncio

from app import agent
from stepwire import Caller
from stepwire_temporal import Sessions

async def main():
    async with Sessions(agent) as sessions:
        run_id = await sessions.send("chat:ada:1", "Shipped", caller=Caller("ada"))
        print((await sessions.wait("chat:ada:1", run_id)).status)

asyncio.run(main())
"""


@pytest.fixture
def port():
    with reserve_port() as free:
        yield free


@pytest.fixture
async def front(port, tmp_path):
    """The address of a proxy to `port`. It adds no header, so the site cannot know of the TLS."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(LOOPBACK).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    async def copy(source, sink):
        with suppress(OSError):
            while data := await source.read(65536):
                sink.write(data)
        sink.close()

    async def serve(reader, writer):
        back_reader, back_writer = await asyncio.open_connection(LOOPBACK, port)
        await asyncio.gather(copy(reader, back_writer), copy(back_reader, writer))

    server = await asyncio.start_server(serve, LOOPBACK, 0, ssl=context)
    yield f"https://{LOOPBACK}:{server.sockets[0].getsockname()[1]}"
    server.close()


async def run(*command, env, cwd, typed=""):
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, env=env, cwd=cwd, stderr=asyncio.subprocess.STDOUT, **pipes
    )
    output, _ = await process.communicate(typed.encode())
    return output.decode()


@pytest.mark.extended
async def test_a_site_serves_the_terminal_and_a_job(start_stack, front, port, tmp_path):
    stack = await start_stack("tests.apps.agents:agent", workers=0, gateways=0)
    await stack.relay.stop()
    stack.model.on("Hello", "Hi.")
    shipped = stack.model.on("Shipped", "Good.")
    stack.model.on("Explain order 7.", "Late.")
    (tmp_path / "app.py").write_text(APP.format(stack.task_queue))
    (tmp_path / "web.py").write_text("".join(python_examples("docs/fastapi.md")))
    env = neutral_environment() | stack.env | {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    del env["STEPWIRE_RELAY_URL"]
    log, command = tmp_path / "log", [sys.executable, "-m", "uvicorn", "web:site", f"--port={port}"]
    site = Process("site", lambda: Program(command, env, log, tmp_path), log, "Uvicorn running")
    try:
        await site.start()
        chat = ("-m", "stepwire_temporal", "chat", "chat:ada:1", f"--url={front}/agent/")
        assert "Hi." in await run(*chat, "-HX-User: ada", env=env, cwd=tmp_path, typed="Hello\n")
        in_job = env | {"STEPWIRE_RELAY_URL": f"{front}/agent"}
        assert await run("-c", JOB, env=in_job, cwd=tmp_path) == "complete\n"
        async with httpx.AsyncClient(base_url=f"http://{LOOPBACK}:{port}", trust_env=False) as http:
            name = (await http.post("/orders/7/explain", headers=ADA)).json()["session"]
            reply = await http.get(f"/agent/api/chat/{name}/stream", headers=ADA)
            assert "Late." in reply.text
            assert (await http.get(f"/agent/api/chat/{name}")).status_code == 403
        await site.stop()
    finally:
        site.close()

    assert [each["content"] for each in shipped.requests[0].messages[-2:]] == ["Hi.", "Shipped"]
    assert '"WebSocket /agent/api/relay/" [accepted]' in site.log
    assert "Application shutdown complete" in site.log
    assert not re.search("accessToken|Traceback", site.log)


async def test_a_client_names_what_keeps_it_from_the_relay(start_stack, front):
    stack = await start_stack("tests.apps.agents:agent", workers=0)

    for url, cause in ((front, "certificate .* not trusted"), (stack.gateway.url, "HTTP 404")):
        settings = stack.settings.model_copy(update={"relay_url": url})
        with pytest.raises(ChannelUnavailable, match=cause):
            await ClientSession("chat:1", settings=settings).connect()


@pytest.mark.extended
async def test_start_has_all_metrics_and_can_be_given_another_ledger(start_stack, port):
    stack = await start_stack("tests.apps.agents:agent", replicas=1)
    client = await stack.client()
    await client.wait(await client.send("Hello"))
    await stack.replicas[0].stop()
    for file in stack.directory.glob("ledger.db*"):
        file.unlink()
    with pytest.raises(StepwireError, match="stepwire use-ledger"):
        await stack.replicas[0].start()

    env = neutral_environment() | stack.env | {"STEPWIRE_RELAY_URL": ""}
    said = await run("-m", "stepwire_temporal", "use-ledger", "--yes", env=env, cwd=ROOT)
    assert "It replaces" in said
    await stack.add_replica(f"--monitor-port={port}")

    async with httpx.AsyncClient(trust_env=False) as http:
        metrics = (await http.get(f"http://{LOOPBACK}:{port}/metrics")).text
    for name in ("stepwire_relay_connections", "stepwire_steps_active", "process_open_fds"):
        assert metrics.count(f"\n{name} ") == 1
