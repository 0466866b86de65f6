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
        page = root / "bridge" / PAGE
        if version != "editable":
            if not _is_sdist(root):
                # A directory of its own keeps leftovers of earlier builds out of the package.
                self._scratch = tempfile.TemporaryDirectory()
                page = Path(self._scratch.name)
            target = PAGE if self.target_name == "wheel" else f"bridge/{PAGE}"
            build_data["force_include"][str(page)] = target
        if not _is_sdist(root):
            build_page(root / "client_js", page)


def _is_sdist(root: Path) -> bool:
    """An sdist carries the built page, so installing from one needs no npm."""
    return (root / "PKG-INFO").exists()


def build_page(client: Path, output: Path) -> None:
    npm = shutil.which("npm")
    if npm is None:
        raise SystemExit(
            "Building stepwire from source needs npm, for its chat page, and npm is not on PATH. "
            "Install Node.js 20.11 or later, or install stepwire from a wheel."
        )
    # Without --include=dev, NODE_ENV=production would leave out the bundler.
    options = ["--no-save", "--include=dev", "--ignore-scripts", "--prefer-offline", "--no-audit"]
    subprocess.run([npm, "install", "--loglevel=error", *options], cwd=client, check=True)
    subprocess.run([npm, "run", "build:page", "--", output], cwd=client, check=True)
