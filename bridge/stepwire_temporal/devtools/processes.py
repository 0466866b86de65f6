"""Child processes that cannot outlive their parent, even one that is killed."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from stepwire.errors import StepwireError

# Standard input is a pipe that only the parent holds open, so it ends when the parent does.
KILL_GROUP_AT_EOF = "read _; kill -KILL 0"
_DIES_WITH_PARENT = f'exec 3<&0; ({KILL_GROUP_AT_EOF}) <&3 & exec "$@" </dev/null 3<&-'
_POLL_SECONDS = 0.01


class Child(Protocol):
    """One life of a process, which leads a process group of its own."""

    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...

    def close(self) -> None:
        """Kill the process and all that it started."""


class Program:
    """A child that runs a command."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: Path, cwd: Path | None = None
    ) -> None:
        with log.open("ab") as output:
            self._popen = subprocess.Popen(
                ["/bin/sh", "-c", _DIES_WITH_PARENT, "sh", *command],
                env=env,
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    def poll(self) -> int | None:
        return self._popen.poll()

    def close(self) -> None:
        with self._popen:  # on exit, closes the pipe and waits
            self._popen.kill()


class Process:
    """A server that can be stopped in several ways, and started again on its port and files."""

    def __init__(self, name: str, launch: Callable[[], Child], log: Path, ready: str) -> None:
        self.name = name
        self._launch = launch
        self._log = log
        self._ready = ready.encode()
        self._child: Child | None = None
        self._log_start = 0
        log.touch()

    @property
    def pid(self) -> int:
        return self._current().pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def log(self) -> str:
        """All that the process has printed, across restarts."""
        return self._log.read_text(errors="replace")

    def launch(self) -> None:
        """Start the process if it is not running, and do not wait for it."""
        if not self.running:
            self.close()
            self._log_start = self._log.stat().st_size
            self._child = self._launch()

    async def start(self, timeout: float = 90) -> None:
        """Start the process if it is not running, and wait until it is ready."""
        self.launch()
        await _poll(lambda: self._ready in self._output() or not self.running, timeout)
        if not (self.running and self._ready in self._output()):
            self.close()
            output = self._output().decode(errors="replace").strip()
            raise StepwireError(f"{self.name} did not start: {output[-4000:]}")

    async def stop(self, timeout: float = 30) -> int:
        """Send SIGTERM, and return the exit status."""
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        return await self.wait(timeout)

    async def kill(self) -> None:
        """Send SIGKILL, and wait until the process is gone."""
        self._signal(signal.SIGKILL)
        await self.wait()

    async def restart(self) -> None:
        """Kill the process if it is running, and start it again."""
        self.close()
        await self.start()

    async def freeze(self) -> None:
        """Send SIGSTOP: the process keeps its sockets, and does nothing."""
        self._signal(signal.SIGSTOP)

    async def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    async def wait(self, timeout: float | None = 30) -> int:
        """Wait for the process to exit, and return its status."""
        child = self._current()
        await _poll(lambda: child.poll() is not None, timeout)
        if (status := child.poll()) is None:
            raise TimeoutError(f"{self.name} is still running after {timeout} s.")
        child.close()
        return status

    def close(self) -> None:
        """Kill whatever is left. Needs no event loop."""
        if self._child is not None:
            self._child.close()
            self._child = None

    def _current(self) -> Child:
        if self._child is None:
            raise StepwireError(f"{self.name} has not been started.")
        return self._child

    def _signal(self, number: signal.Signals) -> None:
        if self.running:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _output(self) -> bytes:
        with self._log.open("rb") as log:
            log.seek(self._log_start)
            return log.read()


async def _poll(condition: Callable[[], bool], timeout: float | None) -> None:
    # Polling ties a process to no event loop, so tests that each have their own can share it.
    started = time.monotonic()
    while not condition() and (timeout is None or time.monotonic() - started < timeout):
        await asyncio.sleep(_POLL_SECONDS if timeout else 0.5)
