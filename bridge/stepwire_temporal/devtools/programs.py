"""Programs that pip cannot install, such as the Temporal server."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from platformdirs import user_cache_path

from stepwire.errors import ConfigurationError


def find_program(name: str, *, package: str) -> Path:
    """The `name` on PATH, or else the one in conda-forge's `package`, installed on first use."""
    if on_path := shutil.which(name):
        return Path(on_path).absolute()

    prefix = user_cache_path("stepwire") / "programs" / package
    program = prefix / "bin" / name
    # Packages have their prefix written into them, so a finished one cannot be renamed into place.
    finished = prefix / ".finished"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (finished.exists() and program.exists()):
            shutil.rmtree(prefix, ignore_errors=True)
            print(f"Installing {package} from conda-forge into {prefix}", file=sys.stderr)
            # A process of its own works under a running event loop, and dies at once on Ctrl-C.
            installer = subprocess.run(
                [sys.executable, "-P", __file__, package, prefix],
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=[lock.fileno()],
            )
            if not program.exists() or installer.returncode:
                cause = " ".join(installer.stdout.split()) or f"it holds no {name}"
                raise ConfigurationError(
                    f"`{name}` is not on PATH, and {package} could not be installed from "
                    f"conda-forge ({cause}). Check the network, or put `{name}` on PATH."
                )
            finished.touch()
    return program


async def _install(package: str, prefix: str) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], [package], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=True)


def _main() -> int:
    try:
        asyncio.run(_install(*sys.argv[1:]))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(error, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(_main())  # rattler's threads can crash an interpreter that is shutting down
