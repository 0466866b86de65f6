"""Runs one command at a time. Only files last from one to the next."""

import os
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from stepwire_temporal.sandbox.inside.link import HostSocket


class _Capture(threading.Thread):
    """Keeps the two ends of a command's output, and stops a command that writes too much."""

    def __init__(self, pipe: IO[bytes], kept: int, limit: int) -> None:
        super().__init__()
        self.size = 0
        self._pipe = pipe
        self._half = kept // 2
        self._limit = limit
        self._kept = bytearray()

    def run(self) -> None:
        while piece := os.read(self._pipe.fileno(), 65_536):
            self.size += len(piece)
            self._kept += piece
            del self._kept[self._half : -self._half]
            if self.size > self._limit:
                _end_all_others()

    @property
    def text(self) -> str:
        kept, missing = self._kept, self.size - len(self._kept)
        gap = f"\n[{missing} bytes left out]\n".encode() if missing else b""
        return (kept[: self._half] + gap + kept[self._half :]).decode(errors="replace")


def _run(job: dict[str, Any]) -> dict[str, Any]:
    with subprocess.Popen(
        ["/bin/sh", "-c", job["command"]],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as shell:
        assert shell.stdout is not None
        capture = _Capture(shell.stdout, job["kept"], job["output"])
        capture.start()
        with suppress(subprocess.TimeoutExpired):
            shell.wait(job["seconds"])
        limit = "seconds" if shell.returncode is None else None
        _end_all_others()
        capture.join()
    limit = "output_mb" if capture.size > job["output"] else limit
    return {"exit_code": shell.returncode, "output": capture.text, "limit": limit}


def _end_all_others() -> None:
    """`HostSocket` has made sure that the only processes in sight are this guest's."""
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)


if __name__ == "__main__":
    link = HostSocket()
    Path("project").symlink_to(link.settings["project"])
    link.send(None)
    while True:
        link.send(_run(link.receive()))
