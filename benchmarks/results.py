"""results.json: the figures of the last run, and the machine that gave them."""

import json
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.figures import Figures

_FILE = Path(__file__).with_name("results.json")


def load() -> tuple[str, Figures]:
    saved = json.loads(_FILE.read_text())
    return saved["machine"], Figures(saved["figures"])


def save(found: Figures) -> None:
    """The figures of other measures stay as they were."""
    figures = (load()[1] if _FILE.exists() else {}) | found
    lines = ",\n".join(f"  {json.dumps(name)}: {figures[name]}" for name in sorted(figures))
    _FILE.write_text(f'{{"machine": {json.dumps(_machine())}, "figures": {{\n{lines}\n}}}}\n')


def _machine() -> str:
    node = subprocess.run(["node", "--version"], capture_output=True, text=True, check=True).stdout
    return (
        f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}, "
        f"Node {node.strip().removeprefix('v')}, temporalio {version('temporalio')}, "
        f"litellm {version('litellm')}."
    )
