"""A whole deployment on loopback, as real processes."""

import os
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import SecretStr

from stepwire import ClientSession
from stepwire.errors import ConfigurationError
from stepwire.options import checked
from stepwire.settings import Settings
from stepwire_temporal.devtools.ports import LOOPBACK, http_url, reserve_port
from stepwire_temporal.devtools.processes import Process
from stepwire_temporal.devtools.temporal import TemporalServer, neutral_environment, temporal_server
from stepwire_temporal.testing.agreement import Witnesses
from stepwire_temporal.testing.forking import ForkedCommand, warm_up
from stepwire_temporal.testing.model import ScriptedModel
from stepwire_temporal.testing.proxy import Proxy

if TYPE_CHECKING:
    from temporalio.client import Client


class Server(Process):
    """A process that listens at `url`."""

    url: str
    monitor_url: str
    """Where a relay serves `/metrics`."""


@checked
class Stack:
    """Temporal, a relay, workers, gateways and a scripted model. Use it in `async with`.

    Args:
        app: The Agent or App, as `module:attribute`. With None there is only a relay and a model.
        workers: How many workers to start. `add_worker` starts more.
        gateways: How many gateways to start. `add_gateway` starts more.
        authorize: The gateways' `module:function`. With none here or on the app, anyone is let in.
        sandbox: A policy file, to run a graph in guests.
        hosted: Make the relay imitate hosted Ably.
        store: The relay's store URL. The default is an SQLite file.
        env: More environment variables for every process.
        temporal: A server to share. The default is one of the stack's own.
        directory: Where files and logs go. The default is a temporary one.
    """

    temporal: TemporalServer
    model: ScriptedModel
    env: dict[str, str]
    """The variables that lead a process to this stack."""

    def __init__(
        self,
        app: str | None = None,
        *,
        workers: int = 1,
        gateways: int = 1,
        authorize: str | None = None,
        sandbox: Path | str | None = None,
        hosted: bool = False,
        store: str | None = None,
        env: Mapping[str, str] | None = None,
        temporal: TemporalServer | None = None,
        directory: Path | None = None,
    ) -> None:
        self.app = app
        self.task_queue = f"test-{secrets.token_hex(6)}"
        self.workers: list[Process] = []
        self.gateways: list[Server] = []
        self._counts = (workers, gateways) if app else (0, 0)
        self._authorize = authorize
        self._confinement = [f"--sandbox={sandbox}"] if sandbox else []
        self._hosted = hosted
        self._store = store
        self._extra_env = dict(env or {})
        self._shared_temporal = temporal
        self._directory = directory
        self._ably_key = os.environ.get("STEPWIRE_TEST_ABLY_KEY")
        self._relay: Server | None = None
        self._processes: list[Process] = []
        self._witnesses: dict[str, Witnesses] = {}
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self._cleanup.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._cleanup.aclose()

    @property
    def relay(self) -> Server:
        if self._relay is None:
            raise ConfigurationError("With STEPWIRE_TEST_ABLY_KEY set, a stack has no relay.")
        return self._relay

    @property
    def worker(self) -> Process:
        """The first worker."""
        return self.workers[0]

    @property
    def gateway(self) -> Server:
        """The first gateway."""
        return self.gateways[0]

    @property
    def settings(self) -> Settings:
        """The channel's settings, with the key, for sessions made in the test's own process."""
        env = os.environ | self.env | self._extra_env
        return Settings(
            relay_url=self.env.get("STEPWIRE_RELAY_URL"),
            public_relay_url=None,
            key=_secret(self.env.get("STEPWIRE_KEY")),
            ably_api_key=_secret(self._ably_key),
            ledger=env["STEPWIRE_LEDGER"],
            ledger_name=(self.env | self._extra_env).get("STEPWIRE_LEDGER_NAME", "default"),
            encryption_keys=_secret(env.get("STEPWIRE_ENCRYPTION_KEYS")),
        )

    async def add_worker(self, *options: str, env: Mapping[str, str] | None = None) -> Process:
        worker = self._new_worker(*options, env=env)
        await worker.start()
        return worker

    async def add_gateway(self, *options: str, env: Mapping[str, str] | None = None) -> Server:
        gateway = self._new_gateway(*options, env=env)
        await gateway.start()
        return gateway

    async def add_relay(self) -> Server:
        """Another relay on the stack's Redis store. Pass its `url` to the processes that use it."""
        name = f"relay-{len(self._processes)}"
        relay = self._relay_server(name, f"--store={self._store}")
        await relay.start()
        return relay

    async def proxy(self, target: Server | str) -> Proxy:
        """A proxy to a server or a URL, which ends with the stack."""
        url = target if isinstance(target, str) else target.url
        return await self._cleanup.enter_async_context(Proxy(url))

    def session_name(self) -> str:
        """A name that no session has yet."""
        return f"test:{secrets.token_hex(8)}"

    async def client(
        self,
        session: str | None = None,
        *,
        gateway: Server | Proxy | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> ClientSession:
        """A connected client, on a new session unless one is named. It ends with the stack."""
        name = session or self.session_name()
        url = (gateway or self.gateway).url
        await self.watch(name)
        return await self._cleanup.enter_async_context(
            ClientSession(name, gateway=url, headers=headers)
        )

    async def watch(self, session: str) -> None:
        """Start the viewers that `assert_agreement` compares. `client` does this by itself."""
        if session not in self._witnesses:
            witnesses = Witnesses(session, self.settings)
            self._witnesses[session] = await self._cleanup.enter_async_context(witnesses)

    async def assert_agreement(self, session: ClientSession | str, timeout: float = 30) -> None:
        """Check that a live viewer, a reconnected one and a fresh one show the same conversation,
        that no run is left active, and that no run has two endings."""
        client = None if isinstance(session, str) else session
        name = session if isinstance(session, str) else session.name
        if name not in self._witnesses:
            raise ConfigurationError(f"Call stack.client or stack.watch for {name!r} first.")
        await self._witnesses[name].assert_agreement(client, timeout)

    async def temporal_client(self) -> "Client":
        from temporalio.client import Client

        from stepwire_temporal import StepwirePlugin

        plugin = StepwirePlugin(settings=self.settings)
        return await Client.connect(self.temporal.address, plugins=[plugin])

    def logs(self) -> dict[str, str]:
        """What each process has printed, by its name."""
        return {process.name: process.log for process in self._processes}

    async def _start(self) -> None:
        warm_up()
        enter = self._cleanup.enter_context
        self.directory = self._directory or Path(enter(tempfile.TemporaryDirectory()))
        self.model = enter(ScriptedModel())
        self.env = self.model.env | self.model.anthropic_env
        self.env["STEPWIRE_LEDGER"] = f"sqlite:///{self.directory / 'ledger.db'}"
        starting: list[Process] = []
        if self.app:
            self.temporal = self._shared_temporal or enter(temporal_server(self.directory))
            self.env |= self.temporal.env
            await self.temporal.thaw()
            starting.append(self.temporal)
        if self._ably_key:
            self.env["ABLY_API_KEY"] = self._ably_key
            self.env["STEPWIRE_LEDGER_NAME"] = self.task_queue  # stacks share the Ably app
        else:
            self._relay = self._new_relay()
            starting.append(self._relay)
        await _start_all(starting)
        workers, gateways = self._counts
        await _start_all(
            [self._new_worker() for _ in range(workers)]
            + [self._new_gateway() for _ in range(gateways)]
        )

    def _new_relay(self) -> Server:
        store = self._store or f"sqlite:///{self.directory / 'relay.db'}"
        mode = ["--imitate-hosted"] if self._hosted else []
        relay = self._relay_server("relay", f"--store={store}", *mode)
        self.env["STEPWIRE_RELAY_URL"] = relay.url
        self.env["STEPWIRE_KEY"] = f"test.key:{secrets.token_hex(32)}"
        return relay

    def _relay_server(self, name: str, *options: str) -> Server:
        port = self._cleanup.enter_context(reserve_port())
        relay = self._new_server(name, ["relay", *options, f"--monitor-port={port}"], None)
        relay.monitor_url = http_url(LOOPBACK, port)
        return relay

    def _new_worker(self, *options: str, env: Mapping[str, str] | None = None) -> Process:
        arguments = ["worker", *self._app_arguments(), *options]
        self.workers.append(self._new_process(f"worker-{len(self.workers) + 1}", arguments, env))
        return self.workers[-1]

    def _new_gateway(self, *options: str, env: Mapping[str, str] | None = None) -> Server:
        access = f"--authorize={self._authorize}" if self._authorize else "--allow-anonymous"
        arguments = ["serve", *self._app_arguments(), access, *options]
        self.gateways.append(self._new_server(f"gateway-{len(self.gateways) + 1}", arguments, env))
        return self.gateways[-1]

    def _app_arguments(self) -> list[str]:
        if self.app is None:
            raise ConfigurationError("Workers and gateways need a stack with an app.")
        return [self.app, f"--task-queue={self.task_queue}", *self._confinement]

    def _new_server(self, name: str, arguments: list[str], env: Mapping[str, str] | None) -> Server:
        port = self._cleanup.enter_context(reserve_port())
        server = self._new_process(name, [*arguments, f"--port={port}"], env)
        server.url = http_url(LOOPBACK, port)
        return server

    def _new_process(
        self, name: str, arguments: list[str], env: Mapping[str, str] | None
    ) -> Server:
        log, cwd = self.directory / f"{name}.log", Path.cwd()

        def launch() -> ForkedCommand:
            variables = neutral_environment() | self.env | self._extra_env | dict(env or {})
            return ForkedCommand(arguments, variables, log, cwd)

        process = Server(name, launch, log, ready=_READY[arguments[0]])
        self._processes.append(process)
        self._cleanup.callback(process.close)
        return process


_READY = {"relay": "Relay ready", "worker": "Worker ready", "serve": "Gateway ready"}


def _secret(text: str | None) -> SecretStr | None:
    return SecretStr(text) if text else None


async def _start_all(processes: list[Process]) -> None:
    for process in processes:
        process.launch()
    for process in processes:
        await process.start()
