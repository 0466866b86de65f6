"""Starting Python under bubblewrap."""

import os
import site
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import stepwire
import stepwire_temporal
from stepwire.errors import ConfigurationError
from stepwire_temporal.devtools.programs import find_program
from stepwire_temporal.sandbox.jail.files import Snapshot
from stepwire_temporal.sandbox.jail.syscalls import seccomp_filter
from stepwire_temporal.sandbox.policy import MEGABYTE, Limits

SCRATCH = "/tmp/scratch"
ENVIRONMENT = {
    "HOME": SCRATCH,
    "LANG": "C.UTF-8",
    "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
}

_ISOLATION = """
    --unshare-user --unshare-pid --unshare-net --unshare-ipc --unshare-uts --unshare-cgroup-try
    --disable-userns --cap-drop ALL --uid 1000 --gid 1000 --hostname guest
    --new-session --die-with-parent --clearenv
"""
# Not the whole of a prefix such as /usr, where people also keep projects and settings.
_PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib64", "libexec", "share", "pyvenv.cfg")
_SYSTEM_FILES = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs")
_OWN_FILES = {
    "/etc/hosts": b"127.0.0.1 localhost guest\n",
    "/etc/passwd": f"guest:x:1000:1000::{SCRATCH}:/bin/sh\n".encode(),
}
_SHARED_MEMORY = 16 * MEGABYTE


class Jail:
    """A file system with the system's programs, this Python and a snapshot, all read-only."""

    def __init__(self, snapshot: Snapshot, limits: Limits) -> None:
        if sys.platform != "linux":
            raise ConfigurationError("The sandbox needs Linux, and runs nothing unconfined.")
        self._snapshot = snapshot
        self._filter = seccomp_filter()
        self._command = [
            str(find_program("bwrap", package="bubblewrap")),
            *_ISOLATION.split(),
            *("--proc", "/proc", "--dev", "/dev"),
            *("--size", str(_SHARED_MEMORY), "--tmpfs", "/dev/shm"),
            *("--size", str(limits.scratch_mb * MEGABYTE), "--tmpfs", "/tmp", "--dir", SCRATCH),
            *_mounts(snapshot),
        ]

    def start(self, module: str, link: int, output: int) -> subprocess.Popen[bytes]:
        """Run `module` with the descriptor `link`. It dies with the calling thread."""
        syscalls = _readable(self._filter)
        files = {path: _readable(content) for path, content in _OWN_FILES.items()}
        command = [*self._command, "--seccomp", str(syscalls)]
        for path, descriptor in files.items():
            command += ["--file", str(descriptor), path]
        # /proc too, or the guest of a worker that runs as root could write to /proc/sys.
        for path in ("/proc", "/dev", "/"):
            command += ["--remount-ro", path]
        command += ["--chdir", SCRATCH, "--", sys.executable, "-P", "-u", "-m", module, str(link)]
        try:
            return subprocess.Popen(
                command,
                env={},  # bubblewrap's own environment can be read from inside
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[link, syscalls, *files.values()],
                process_group=0,  # so that Ctrl-C leaves the worker time to drain
            )
        finally:
            for descriptor in (syscalls, *files.values()):
                os.close(descriptor)


def _mounts(snapshot: Snapshot) -> Iterator[str]:
    """Outer paths come first, so the snapshot covers a project that lies in a mounted folder."""
    project = snapshot.project
    sources = {path: path for path in _programs() if path.exists()} | {project: snapshot.folder}
    mounted: list[Path] = []
    for path, source in sorted(sources.items()):
        outer = next((outer for outer in reversed(mounted) if path.is_relative_to(outer)), None)
        if outer and project not in (outer, path):
            continue
        if outer == project:
            _make_mount_point(snapshot.folder / path.relative_to(project), source)
        mounted.append(path)
        yield from ("--ro-bind", str(source), str(path))


def _programs() -> Iterator[Path]:
    for prefix in {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}:
        yield from (Path(prefix, name) for name in _PROGRAM_FOLDERS)
    # A virtual environment may name its Python through a link to the installation.
    home = Path(getattr(sys, "_base_executable", sys.executable)).parent
    yield from (home, home.with_name("lib"))
    yield from map(Path, _SYSTEM_FILES)
    for packages in map(Path, site.getsitepackages()):
        yield from (packages, packages.resolve())
    yield from (Path(package.__path__[0]) for package in (stepwire, stepwire_temporal))


def _make_mount_point(path: Path, source: Path) -> None:
    (path if source.is_dir() else path.parent).mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch()


def _readable(content: bytes) -> int:
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    return reading
