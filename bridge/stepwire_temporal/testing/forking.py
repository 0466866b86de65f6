"""The real `stepwire` command, in a process forked from one that has done the slow imports."""

import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from stepwire_temporal.cli import main
from stepwire_temporal.devtools.processes import KILL_GROUP_AT_EOF

_context = multiprocessing.get_context("forkserver")


def warm_up() -> None:
    """Start the fork server, which does its imports in the background."""
    _context.set_forkserver_preload(["stepwire_temporal.testing.preload"])
    multiprocessing.forkserver.ensure_running()


class ForkedCommand:
    """A child that runs `stepwire ARGUMENTS`."""

    def __init__(
        self, arguments: Sequence[str], env: Mapping[str, str], log: Path, cwd: Path
    ) -> None:
        warm_up()
        self._process = _context.Process(target=_run, args=(arguments, env, log, cwd), daemon=True)
        self._process.start()
        assert self._process.pid is not None
        self.pid = self._process.pid
        self._status: int | None = None

    def poll(self) -> int | None:
        return self._process.exitcode if self._status is None else self._status

    def close(self) -> None:
        if self._status is None:
            self._process.kill()
            self._process.join()
            self._status = self._process.exitcode
            self._process.close()


def _run(arguments: Sequence[str], env: Mapping[str, str], log: Path, cwd: Path) -> None:
    os.setsid()
    os.chdir(cwd)
    # The preload set these, and without them litellm downloads its tables on first use.
    offline = {name: os.environ[name] for name in os.environ if name.startswith("LITELLM_LOCAL_")}
    os.environ.clear()
    os.environ.update({**offline, **env})
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, errors="backslashreplace")
    # A watcher outside this process also ends one that is frozen when the tests die.
    parent = multiprocessing.parent_process()
    assert parent is not None
    subprocess.Popen(["/bin/sh", "-c", KILL_GROUP_AT_EOF], stdin=parent.sentinel)
    multiprocessing.current_process().daemon = False  # or tools could not use multiprocessing
    sys.argv = ["stepwire", *arguments]
    main()
