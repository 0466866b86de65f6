"""`MCP` by itself, against a Python server and the reference Node server, on both transports."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

import pytest
from temporalio.exceptions import ApplicationError

from stepwire.errors import ConfigurationError, ToolError
from stepwire.sessions.feeds.runtime import Runtime, ambient_runtime
from stepwire.settings import Settings
from stepwire.wire.values import split_images
from stepwire_temporal import ToolContext
from stepwire_temporal.agent.toolsets import listed_tools, portable_names
from stepwire_temporal.mcp import MCP
from stepwire_temporal.mcp.schemas import portable_schema
from tests.apps import mcp_server
from tests.apps.mcp_server import bound_socket, serving, url_of
from tests.support import ROOT, eventually

PYTHON = [sys.executable, mcp_server.__file__]
EVERYTHING = ROOT / "tests/stock/node_modules/@modelcontextprotocol/server-everything/dist/index.js"
# The reference server has no option for its host, and would listen on every interface.
ON_LOOPBACK = """data:text/javascript,import { Server } from "node:net";
const { listen } = Server.prototype;
Server.prototype.listen = function (port, done) {
  return listen.call(this, port, "127.0.0.1", done);
};
"""


@pytest.fixture
async def worker(tmp_path):
    """All that `MCP` needs of a worker."""
    with bound_socket() as unused:
        settings = Settings(
            key=f"test.key:{uuid4().hex}",
            relay_url=f"ws://127.0.0.1:{unused.getsockname()[1]}",
            ledger=f"sqlite:///{tmp_path}/ledger.db",
        )
        ambient_runtime.set(runtime := Runtime(settings))
        yield runtime
        await runtime.close()


def context(caller="ada", **fields):
    return ToolContext("session", caller, "run", uuid4().hex, None, **fields)


async def call(server, name, arguments=None, within=None):
    within = within or context()
    tools = {each.name: each for each in await server.tools(within)}
    assert name in tools, [each.description for each in tools.values()]
    return await tools[name].invoke(arguments or {}, within)


def answered(asking, *answers):
    return replace(asking, answered=True, answer=answers[-1], answers=answers)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@asynccontextmanager
async def everything_on(port):
    process = await asyncio.create_subprocess_exec(
        *("node", "--import", ON_LOOPBACK, EVERYTHING, "streamableHttp"),
        env={"PATH": os.environ["PATH"], "PORT": str(port)},
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        async with asyncio.timeout(30):
            await process.stderr.readuntil(b"listening")
        yield
    finally:
        process.kill()
        await process.communicate()


async def begin_long_call(server):
    reports, name = [], "trigger-long-running-operation"
    watching = context(on_progress=reports.append)
    running = asyncio.create_task(call(server, name, {"duration": 60, "steps": 600}, watching))
    await eventually(lambda: reports)
    assert reports[0] == {"progress": 1, "total": 600}
    return running


async def check_the_reference_server(server):
    assert await call(server, "get-sum", {"a": 1, "b": 2}) == "The sum of 1 and 2 is 3."
    weather = await call(server, "get-structured-content", {"location": "Chicago"})
    assert set(weather) == {"temperature", "conditions", "humidity"}
    _, (image,) = split_images(await call(server, "get-tiny-image"))
    assert image["url"].startswith("data:image/png;base64,iVBOR")

    asking, ask = context(), "trigger-elicitation-request"
    with pytest.raises(ToolError, match="needs safe_to_repeat"):
        await call(server, ask)
    repeatable = replace(server, safe_to_repeat=[ask])
    waiting = await call(repeatable, ask, within=asking)
    assert "name" in waiting.question["schema"]["required"]
    assert "Name: Ada" in str(await call(repeatable, ask, within=answered(asking, {"name": "Ada"})))

    long = await begin_long_call(server)
    beside = await call(repeatable, ask)
    long.cancel()
    assert await call(server, "echo", {"message": "on"}) == "Echo: on"
    return beside


async def test_the_reference_server_over_stdio(worker):
    beside_another = await check_the_reference_server(MCP(command=["node", EVERYTHING, "stdio"]))

    assert "cancelled the elicitation" in str(beside_another)  # it could be the other call's


async def test_the_reference_server_over_http_and_its_restart(worker):
    with bound_socket() as listener:
        server, port = MCP(url_of(listener)), listener.getsockname()[1]
    async with everything_on(port):
        beside_another = await check_the_reference_server(server)
        assert beside_another.question
        cut_off = await begin_long_call(server)
    with pytest.raises(ApplicationError, match="may have taken effect"):
        await cut_off
    async with everything_on(port):
        echoes = (call(server, "echo", {"message": text}) for text in "abc")
        assert await asyncio.gather(*echoes) == ["Echo: a", "Echo: b", "Echo: c"]


@pytest.mark.extended
async def test_a_program_is_started_again_and_ends_with_the_worker(worker, caplog):
    caplog.set_level(logging.INFO)
    server = MCP(command=PYTHON, env=lambda run: {"SHOP_TOKEN": f"s3cr3t-{run.caller}"})
    assert await call(server, "whoami") == "ada sent [redacted]"
    await eventually(lambda: "Logged in with [redacted]" in caplog.text)

    os.kill(await call(server, "pid"), signal.SIGKILL)
    await eventually(lambda: "its output has ended" in caplog.text)
    last = await call(server, "pid")
    await worker.on_close.aclose()
    assert not is_running(last)


async def test_connections_are_bounded(worker):
    async with serving(bound_socket()) as url:
        server = MCP(
            url,
            headers=lambda run: {"Authorization": f"Bearer s3cr3t-{run.caller}"},
            max_connections=1,
        )
        reports = []
        busy = asyncio.create_task(call(server, "wait", {}, context(on_progress=reports.append)))
        await eventually(lambda: reports)
        waiting = asyncio.create_task(call(server, "whoami", {}, context("bob")))
        assert await call(server, "whoami") == "ada sent [redacted]"
        impatient = replace(server, connect_timeout=timedelta(milliseconds=50))
        (stand_in,) = await impatient.tools(context("eve"))
        assert "is in use (max_connections)" in stand_in.reason
        assert not waiting.done()

        busy.cancel()
        assert await waiting == "bob sent [redacted]"


async def test_each_failure_to_connect_is_named(worker, caplog):
    async def reason(*address, **options):
        (stand_in,) = await MCP(*address, name="shop", **options).tools(context())
        return stand_in.reason.removeprefix("The MCP server shop ")

    async with serving(bound_socket()) as url:
        expired = {"Authorization": "Bearer expired-token"}
        assert await reason(url, headers=expired) == "refused the credentials (HTTP 401)."
        assert await reason(f"{url}/else") == "failed (HTTP 404)."
        assert await reason(url, headers={"X-Key": "s3c\nr3t"}) == "cannot be sent these headers."
        with pytest.raises(ApplicationError, match="HTTP 401"):
            await MCP(url, headers=expired, required=True).tools(context())
    with bound_socket() as silent:
        silent.listen()
        brief = timedelta(milliseconds=100)
        assert await reason(url_of(silent), connect_timeout=brief) == "did not answer in 0.1 s."
    assert "No such file" in await reason(command=["/no/such/program"])
    assert await reason(command=["sh", "-c", "echo No database >&2"]) == "has stopped."
    assert "r3t" not in caplog.text


async def test_the_users_policy_decides_and_two_servers_never_share_a_name(worker, caplog):
    async with serving(bound_socket()) as url, serving(bound_socket()) as other:
        server = MCP(
            url,
            only=["pid", "book", "chart"],
            approval=["book", "bokk"],
            approver="manager",
            safe_to_repeat=["pid"],
        )
        policies = {each.name: each.policy for each in await server.tools(context())}
        both = await listed_tools([server, MCP(other, only=["pid"])], context(), ())

    assert {name: (each.approver, each.at_most_once) for name, each in policies.items()} == {
        "pid": (None, False),
        "book": ("manager", True),
        "chart": (None, True),
    }
    assert "has no tool 'bokk'" in caplog.text
    assert len({each.name for each in both if each.name.endswith("_pid")}) == 2


def test_names_are_made_portable_and_stay_distinct():
    names = portable_names(["a.b", "a/b", "a_b", "1st", "", "x" * 70, "x" * 71, "café"], None)

    assert len(set(names.values())) == len(names)
    assert all(
        name.isidentifier() and name.isascii() and len(name) <= 64 for name in names.values()
    )
    assert (names["a_b"], names["1st"]) == ("a_b", "_1st")


def test_a_schema_loses_what_providers_refuse():
    either = [
        {"properties": {"id": {"type": "integer"}}},
        {"properties": {"ids": {"type": "array"}}},
    ]

    assert portable_schema({"$schema": "draft-07", "anyOf": either}) == {
        "type": "object",
        "properties": {"id": {"type": "integer"}, "ids": {"type": "array", "items": {}}},
    }


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "either a url or a command"),
        ({"url": "localhost:9000"}, r"an http\(s\) URL"),
        ({"command": "npx server"}, "command must be a list"),
        ({"command": ["server"], "headers": {"a": "b"}}, "headers go with a url"),
        ({"command": ["server"], "approval": "book"}, "a list of tools' names"),
    ],
)
def test_wrong_options(options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        MCP(**options)


async def test_a_key_in_the_url_reaches_no_log(worker, caplog):
    caplog.set_level(logging.DEBUG)
    with bound_socket() as listener:
        async with serving(listener) as url:
            found = await MCP(f"{url}?q=Zq8Zq8Zq8").tools(context())
            (missing,) = await MCP(f"{url}/Zq8Zq8Zq8").tools(context())
            await worker.close()

    ours = "".join(caplog.handler.format(r) for r in caplog.records if "uvicorn" not in r.name)
    assert len(found) > 1 and "HTTP 404" in missing.description
    assert "HTTP Request: POST http://127.0.0.1" in ours and "Zq8" not in ours
