"""Temporal's development server, on loopback and on a database file."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stepwire_temporal.devtools.ports import LOOPBACK, http_url, reserve_port
from stepwire_temporal.devtools.processes import Process, Program
from stepwire_temporal.devtools.programs import find_program

_OPTIONS = [
    f"--ip={LOOPBACK}",
    "--disable-config-file",
    "--sqlite-pragma=journal_mode=wal",
    "--sqlite-pragma=synchronous=normal",
    # The default throttles workflows that start back to back.
    "--dynamic-config-value=history.transferProcessorMaxPollRPS=1000",
    "--dynamic-config-value=system.enableActivityEagerExecution=true",
    "--dynamic-config-value=frontend.enableServerVersionCheck=false",  # it reports usage
]


def is_connection_setting(name: str) -> bool:
    """Whether an environment variable could point a local stack at someone's real services."""
    return name.startswith("TEMPORAL_") or name in {
        "ABLY_API_KEY",
        "STEPWIRE_KEY",
        "STEPWIRE_LEDGER",
        "STEPWIRE_LEDGER_NAME",
        "STEPWIRE_PUBLIC_RELAY_URL",
        "STEPWIRE_RELAY_URL",
    }


def neutral_environment() -> dict[str, str]:
    """For a child that must find no real service, in the environment or in a `.env` file."""
    kept = {name: value for name, value in os.environ.items() if not is_connection_setting(name)}
    return kept | {"STEPWIRE_ENV_FILE": os.devnull}


class TemporalServer(Process):
    def __init__(self, directory: Path, port: int, ui_port: int | None) -> None:
        self.address = f"{LOOPBACK}:{port}"
        self.ui_url = http_url(LOOPBACK, ui_port) if ui_port else ""
        command = [
            str(find_program("temporal", package="temporalio-cli")),
            *["server", "start-dev", f"--port={port}", *_OPTIONS],
            f"--db-filename={directory / 'temporal.db'}",
            f"--ui-port={ui_port}" if ui_port else "--headless",
        ]
        log = directory / "temporal.log"
        env = {"GOGC": "400"} | neutral_environment()  # 6% less CPU, for 25 MB
        # The banner's last line is printed once the server takes calls.
        super().__init__("Temporal", lambda: Program(command, env, log), log, "Metrics:")

    @property
    def env(self) -> Mapping[str, str]:
        """Settings that lead a client here, whatever the user's profile file says."""
        return {"TEMPORAL_ADDRESS": self.address, "TEMPORAL_CONFIG_FILE": os.devnull}


@contextmanager
def temporal_server(directory: Path, *, ui: bool = False) -> Iterator[TemporalServer]:
    """A server that keeps its state in `directory`. It is launched; `start` waits for it."""
    with ExitStack() as cleanup:
        port = cleanup.enter_context(reserve_port(f"{directory} temporal"))
        ui_port = cleanup.enter_context(reserve_port(f"{directory} ui")) if ui else None
        server = TemporalServer(directory, port, ui_port)
        cleanup.callback(server.close)
        server.launch()
        yield server
