"""Builds the chat page whenever the package is built, so that no bundle is ever committed."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PAGE = "stepwire_temporal/page/static"


class PageHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if version == "editable":
            build_page(root / "client_js", root / "bridge" / PAGE)
        else:
            # A directory of its own keeps leftovers of earlier builds out of the wheel.
            self._output = tempfile.TemporaryDirectory()
            build_page(root / "client_js", Path(self._output.name))
            build_data["force_include"][self._output.name] = PAGE

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self._output.cleanup()


def build_page(client: Path, output: Path) -> None:
    npm = shutil.which("npm")
    if npm is None:
        raise SystemExit(
            "Building stepwire from source needs npm, for its chat page, and npm is not on PATH. "
            "Install Node.js 20.11 or later, or install stepwire from a wheel."
        )
    # Without --include=dev, NODE_ENV=production would leave out the bundler.
    options = ["--no-save", "--include=dev", "--ignore-scripts", "--prefer-offline", "--no-audit"]
    subprocess.run([npm, "install", *options], cwd=client, check=True)
    subprocess.run([npm, "run", "build:page", "--", output], cwd=client, check=True)
