"""`stepwire dev`: the whole stack on loopback, with its state in one directory."""

import fcntl
import gc
import os
import secrets
import shlex
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from stepwire.errors import ConfigurationError, StepwireError
from stepwire_temporal.cli.running import relay_service, run_until_stopped
from stepwire_temporal.devtools.servers import (
    LOOPBACK,
    TemporalServer,
    http_url,
    is_connection_setting,
    listen,
    reserve_port,
    temporal_server,
)

if TYPE_CHECKING:
    from stepwire_temporal import App

_DEMO = "stepwire_temporal.demo"


def run_dev(
    spec: str | None,
    *,
    port: int,
    model: str | None,
    data_dir: Path,
    sandbox: Path | None,
    origins: Sequence[str],
) -> None:
    with ExitStack() as cleanup:
        key = cleanup.enter_context(_claim(data_dir))
        listener = cleanup.enter_context(listen(LOOPBACK, port))
        relay_port = cleanup.enter_context(reserve_port(f"{data_dir} relay"))
        # Launched ahead of the slow imports, so that the two overlap.
        temporal = cleanup.enter_context(temporal_server(data_dir, ui=True))
        settings = {
            "STEPWIRE_KEY": key,
            "STEPWIRE_LEDGER": f"sqlite:///{data_dir / 'ledger.db'}",
            "STEPWIRE_RELAY_URL": http_url(LOOPBACK, relay_port),
            **temporal.env,
        }
        _write_settings(data_dir / "env", settings)
        starters = []
        if spec is None and model is None:
            demo = import_module(_DEMO)  # by name, as any app is: it builds on the test kit
            settings |= cleanup.enter_context(demo.demo_model()).env
            starters = demo.STARTERS
        spec = spec or f"{_DEMO}:agent"
        app = _load(spec, model, sandbox, settings)
        model = model or (None if sandbox else _own_model(spec))
        dev = _Dev(app, spec, model, starters, key, data_dir, listener, relay_port, temporal)
        run_until_stopped(dev.serve(origins))


@contextmanager
def _claim(data_dir: Path) -> Iterator[str]:
    """Hold the directory against a second `stepwire dev`, and give its key."""
    try:
        if not data_dir.exists():
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            (data_dir / ".gitignore").write_text("*\n")
        descriptor = os.open(data_dir / "key", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise ConfigurationError(f"Cannot keep data in {data_dir}: {error.strerror}.") from None
    with os.fdopen(descriptor, "r+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigurationError(
                f"Another stepwire dev is using {data_dir}. Stop it, or pass another --data-dir."
            ) from None
        if not (key := file.read().strip()):
            key = f"dev.key:{secrets.token_urlsafe(32)}"
            print(key, file=file, flush=True)
        yield key


def _write_settings(path: Path, settings: Mapping[str, str]) -> None:
    """For a shell to source, so that the user's own programs can join this stack."""
    path.touch(0o600)
    path.write_text(
        "".join(f"export {name}={shlex.quote(value)}\n" for name, value in settings.items())
    )


def _load(spec: str, model: str | None, sandbox: Path | None, settings: Mapping[str, str]) -> "App":
    from stepwire_temporal.cli.loading import load_app

    _use_only(settings)
    app = load_app(spec, model=model, sandbox=sandbox)
    _use_only(settings)  # the app may have loaded a .env file
    return app


def _own_model(spec: str) -> str | None:
    from stepwire_temporal.cli.loading import load

    model = getattr(load(spec, example="app:agent"), "model", None)
    return model if model is None or isinstance(model, str) else type(model).__name__


def _use_only(settings: Mapping[str, str]) -> None:
    for name in [*filter(is_connection_setting, os.environ)]:
        del os.environ[name]
    os.environ.update(settings)


@dataclass
class _Dev:
    """What `stepwire dev` has set up by the time that its event loop starts."""

    app: "App"
    spec: str
    model: str | None
    starters: list[tuple[str, str]]
    """Prompts for the scripted model, if that is in use."""
    key: str
    data_dir: Path
    listener: socket.socket
    relay_port: int
    temporal: TemporalServer

    async def serve(self, other_origins: Sequence[str]) -> None:
        from stepwire_temporal import Gateway
        from stepwire_temporal.cli.admin import use_ledger
        from stepwire_temporal.cli.loading import name_of
        from stepwire_temporal.cli.services import web_service, worker_service
        from stepwire_temporal.gateway.protocols.threads import PREFIXES
        from stepwire_temporal.page import local_app, local_origins, page_app

        port = self.listener.getsockname()[1]
        origins = [*local_origins(port), *other_origins]
        model = self.model or "chosen by the workflow"
        relay = relay_service(
            key=self.key,
            host=LOOPBACK,
            port=self.relay_port,
            store=f"sqlite:///{self.data_dir / 'relay.db'}",
            origins=origins,
        )
        gateway = Gateway(
            self.app, allow_anonymous=self.app.authorize is None, assistant_id=name_of(self.spec)
        )
        page = page_app(
            model=model,
            scripted=bool(self.starters),
            temporal_ui=self.temporal.ui_url,
            starters=self.starters,
        )
        if self.app.prepare:
            await self.app.prepare()  # once, and while Temporal starts
        app = replace(self.app, prepare=None)
        async with AsyncExitStack() as services:
            await services.enter_async_context(relay)
            await use_ledger()  # the relay is its own, so a new ledger here was meant
            await self.temporal.start()
            await services.enter_async_context(worker_service(app))
            for queue in app.other_task_queues:
                await services.enter_async_context(worker_service(app, task_queue=queue))
            paths = ("/api/", "/healthz", "/readyz", *PREFIXES)
            web = web_service(local_app(gateway, paths, page, origins), self.listener)
            await services.enter_async_context(web)
            gc.freeze()
            print(
                f"stepwire dev is ready at {http_url(LOOPBACK, port)}",
                f"  Model        {'scripted and offline, not an AI' if self.starters else model}",
                f"  Temporal UI  {self.temporal.ui_url}",
                f"  Temporal     {self.temporal.address}",
                f"  Relay        {http_url(LOOPBACK, self.relay_port)}",
                f"  Data         {self.data_dir}",
                "Press Ctrl-C to stop.",
                sep="\n",
                flush=True,
            )
            services.callback(print, "Stopping. Press Ctrl-C again not to wait.", flush=True)
            await self.temporal.wait(timeout=None)
            raise StepwireError(f"Temporal stopped: see {self.data_dir / 'temporal.log'}.")
