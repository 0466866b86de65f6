"""Which build of the application a worker is."""

import subprocess
from contextlib import suppress
from importlib import metadata

from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.worker import WorkerDeploymentConfig


def default_build_id(module: str = "") -> str:
    """The working directory's commit, or else the version of the package that holds `module`."""
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    packages = metadata.packages_distributions().get(module.partition(".")[0]) if module else None
    package = packages[0] if packages else "stepwire"
    return f"{package}-{metadata.version(package)}"


def deployment(
    task_queue: str, build_id: str, *, versioned: bool = False
) -> WorkerDeploymentConfig:
    """A deployment named after its queue. If `versioned`, a workflow stays on its first build."""
    behavior = VersioningBehavior.PINNED if versioned else VersioningBehavior.UNSPECIFIED
    # Temporal joins a deployment's name and its build id with a dot.
    version = WorkerDeploymentVersion(task_queue.replace(".", "-"), build_id)
    return WorkerDeploymentConfig(version, versioned, behavior)
