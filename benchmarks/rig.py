"""The processes under test. Each starts on loopback when needed, and ends with the rig."""

import asyncio
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import aiohttp
import psutil
from pydantic import SecretStr
from temporalio.client import Client

from benchmarks.viewer import Viewer
from stepwire.channel.tokens import caller_token
from stepwire.settings import Settings
from stepwire.wire.identity import Caller
from stepwire_temporal.devtools.servers import (
    LOOPBACK,
    Process,
    Program,
    http_url,
    neutral_environment,
    reserve_port,
    temporal_server,
)

ROOT = Path(__file__).parent.parent
PACKAGES = ("transport", "bridge")
STEPWIRE = [sys.executable, "-m", "stepwire_temporal"]
_PEER = ROOT / "benchmarks" / "peer"


class Server(Process):
    port: int

    @property
    def url(self) -> str:
        return http_url(LOOPBACK, self.port)


@dataclass(frozen=True)
class Contender:
    """A whole stack, as a client meets it."""

    name: str
    relay: Server
    gateway: Server
    worker: Server


def cpu_ms(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return (times.user + times.system) * 1000


def resident_mb(process: Process) -> float:
    return psutil.Process(process.pid).memory_info().rss / 2**20


def new_session() -> str:
    return f"bench:{secrets.token_hex(8)}"


class Rig:
    """Temporal and a relay, with their files on disk, and whatever else a measure asks for.

    Args:
        source: The checkout whose packages the processes run.
        store: The relay's, in place of an SQLite file.
    """

    def __init__(self, source: Path = ROOT, store: str | None = None) -> None:
        self._store = store
        self._source = source
        self._cleanup = AsyncExitStack()
        self._servers: dict[str, Server] = {}

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as self._cleanup:
            await self._start()
            self._cleanup = self._cleanup.pop_all()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and issubclass(error_type, Exception):
            for server in self._servers.values():
                print(f"--- {server.name}\n{server.log[-3000:]}", file=sys.stderr)
        await self._cleanup.aclose()

    async def _start(self) -> None:
        enter = self._cleanup.enter_context
        self._directory = Path(enter(tempfile.TemporaryDirectory(prefix="stepwire-bench-")))
        self.temporal = enter(temporal_server(self._directory))
        key, ledger = f"bench.key:{secrets.token_hex(32)}", self._database("ledger")
        self._env = neutral_environment() | dict(self.temporal.env)
        self._env |= {"STEPWIRE_KEY": key, "STEPWIRE_LEDGER": ledger}
        paths = [*(str(self._source / each) for each in PACKAGES), os.environ.get("PYTHONPATH")]
        self._env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self.relay = await self._relay("relay")
        self._env["STEPWIRE_RELAY_URL"] = self.relay.url
        self.settings = Settings(
            relay_url=self.relay.url, public_relay_url=None, key=SecretStr(key), ledger=ledger
        )
        self.http = await self._cleanup.enter_async_context(
            aiohttp.ClientSession(raise_for_status=True, connector=aiohttp.TCPConnector(limit=20))
        )
        await self.temporal.start()
        self.client = await Client.connect(self.temporal.address)

    @property
    def store(self) -> str:
        """The URL of the relay's."""
        return self._store or self._database("relay")

    async def second_relay(self) -> Server:
        """On the same `store`."""
        return await self._relay("second relay")

    async def hub(self) -> Server:
        return await self._server("hub", _module("hub", "PORT"))

    async def jetstream(self) -> Server:
        if not (program := shutil.which("nats-server") or shutil.which("/usr/sbin/nats-server")):
            raise SystemExit("This measure needs nats-server on PATH. Debian has a package of it.")
        command = [program, "-js", "-sd", str(self._directory), "-a", LOOPBACK, "-p", "PORT"]
        return await self._server("jetstream", command, ready="Server is ready")

    async def model(self) -> Server:
        return await self._server("model", _module("model", "PORT"))

    async def pipe_worker(self) -> Server:
        return await self._server("pipe worker", _module("pipe_worker"))

    async def page(self) -> Server:
        return await self._server("page", _module("page", "PORT"))

    async def stepwire(self) -> Contender:
        worker = await self._server("worker", _module("agent_worker"), await self._model_env())
        app = "benchmarks.servers.agent_worker:agent"
        command = [*STEPWIRE, "serve", app, "--allow-anonymous", "--port", "PORT"]
        return Contender("stepwire", self.relay, await self._server("gateway", command), worker)

    async def one_port(self) -> Contender:
        """The agent of `stepwire`, as `stepwire start` runs it, on a database of its own."""
        app, ledger = "benchmarks.servers.agent_worker:agent", self._database("start")
        options = ["--allow-anonymous", "--task-queue", "start", "--port", "PORT"]
        env = await self._model_env() | {"STEPWIRE_LEDGER": ledger, "STEPWIRE_RELAY_URL": ""}
        server = await self._server("start", [*STEPWIRE, "start", app, *options], env)
        return Contender("start", server, server, server)

    async def with_callers(self) -> Contender:
        """`stepwire`, behind a gateway that tells callers apart by their `x-user` header."""
        worker = await self._server("worker", _module("agent_worker"), await self._model_env())
        app, authorize = (
            "benchmarks.servers.agent_worker:agent",
            "benchmarks.servers.noise:authorize",
        )
        command = [*STEPWIRE, "serve", app, "--authorize", authorize, "--port", "PORT"]
        gateway = await self._server("gateway with callers", command)
        return Contender("stepwire", self.relay, gateway, worker)

    async def noise(self, kind: str, gateway: Server) -> Server:
        return await self._server(f"noise of {kind}", _module("noise", kind, gateway.url))

    async def waiting(self) -> Contender:
        """An agent that can suspend with a resource or a child."""
        return await self._served("waiting")

    async def plain(self) -> Contender:
        """An agent that the last release can run too."""
        return await self._served("plain")

    async def sized(self) -> Contender:
        """`plain`, in processes that can report their folds' memory."""
        return await self._served("plain", _module("sized"))

    async def pydantic(self) -> Contender:
        """A pydantic-ai agent. A worker of that library's own integration starts beside it."""
        await self._server("their worker", _module("pydantic_worker"), await self._model_env())
        return await self._served("pydantic")

    async def model_call_ms(self, calls: int) -> float:
        """The CPU that one model call takes, in a process that does nothing else."""
        env = self._env | await self._model_env()
        output = await asyncio.to_thread(
            subprocess.check_output, _module("plain_agent", str(calls)), env=env, cwd=ROOT
        )
        return float(output.split()[-1])

    async def peers(self) -> list[Contender]:
        """The stock TypeScript stack, once on each relay."""
        command = _module("memory_relay", "PORT")
        in_memory = await self._server("memory relay", command, ready="Uvicorn running")
        return [
            await self._peer("peer_memory", in_memory),
            await self._peer("peer_relay", self.relay),
        ]

    async def viewer(
        self, session_name: str, relay: Server | None = None, parent: str | None = None
    ) -> Viewer:
        caller = Caller(secrets.token_hex(4))  # an audience is many people, each with their limits
        token = caller_token(self.settings.require_channel(), caller, session_name).token
        return await Viewer((relay or self.relay).url, token, session_name, parent).open()

    async def history(self, session_name: str) -> list[Any]:
        """All that the relay holds of a session, in Ably's form, oldest first."""
        key = aiohttp.BasicAuth(*self._env["STEPWIRE_KEY"].split(":"))
        url = f"{self.relay.url}/channels/{session_name}/messages?direction=forwards&limit=1000"
        messages = []
        while url:
            async with self.http.get(url, auth=key) as page:
                messages += await page.json()
                url = page.links.get("next", {}).get("url")
        return messages

    async def _relay(self, name: str) -> Server:
        command = [*STEPWIRE, "relay", "--store", self.store, "--port", "PORT"]
        return await self._server(name, command)

    async def _served(self, name: str, stepwire: Sequence[str] = STEPWIRE) -> Contender:
        app, env = f"benchmarks.servers.{name}_agent:agent", await self._model_env()
        worker = await self._server(f"{name} worker", [*stepwire, "worker", app], env)
        command = [*stepwire, "serve", app, "--allow-anonymous", "--port", "PORT"]
        gateway = await self._server(f"{name} gateway", command, env)
        return Contender("stepwire", self.relay, gateway, worker)

    async def _peer(self, name: str, relay: Server) -> Contender:
        env = {"RELAY_PORT": str(relay.port), "NODE_ENV": "production", **await self._model_env()}
        worker = await self._server(f"{name} worker", ["node", f"{_PEER}/worker.mjs"], env)
        gateway = await self._server(f"{name} server", ["node", f"{_PEER}/serve.mjs", "PORT"], env)
        return Contender(name, relay, gateway, worker)

    async def _model_env(self) -> dict[str, str]:
        url = f"{(await self.model()).url}/v1"
        return {"OPENAI_API_BASE": url, "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "unused"}

    async def _server(
        self, name: str, command: Sequence[str], env: Mapping[str, str] = {}, ready: str = "ready"
    ) -> Server:
        if name not in self._servers:
            port, log = self._cleanup.enter_context(reserve_port()), self._directory / f"{name}.log"
            command = [str(port) if word == "PORT" else word for word in command]
            server = Server(name, lambda: Program(command, self._env | env, log, ROOT), log, ready)
            server.port, self._servers[name] = port, server
            self._cleanup.callback(server.close)
        await self._servers[name].start()
        return self._servers[name]

    def _database(self, name: str) -> str:
        return f"sqlite:///{self._directory / name}.db"


def _module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.servers.{name}", *arguments]
