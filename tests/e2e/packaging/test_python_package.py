"""The package as users get it: built from the sources alone, and installed somewhere else."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from playwright.async_api import expect

from stepwire_temporal.devtools.servers import (
    LOOPBACK,
    Process,
    Program,
    http_url,
    neutral_environment,
    reserve_port,
)
from tests.e2e.page.browser import Tab, chromium
from tests.support import ROOT

pytestmark = pytest.mark.extended

UV = Path(sys.executable).with_name("uv")


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def borrow_bytecode(venv):
    """Compiling litellm takes longer than all the rest. Python ignores bytecode that is stale."""
    ours = Path(sysconfig.get_path("purelib"))
    theirs = venv / ours.relative_to(sys.prefix)
    for cache in ours.rglob("__pycache__"):
        link = theirs / cache.relative_to(ours)
        if link.parent.is_dir() and not link.exists():
            link.symlink_to(cache)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the work tree as it is now, less what git ignores."""
    copy = tmp_path_factory.mktemp("repository")
    git = ["git", f"--git-dir={copy / '.git'}", f"--work-tree={ROOT}"]
    author = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", "init", cwd=copy)
    run(*git, "add", ".", cwd=ROOT)
    run(*git, *author, "commit", "--no-verify", "--message=Snapshot", cwd=ROOT)
    run("git", "checkout", ".", cwd=copy)
    assert not (copy / "bridge/stepwire_temporal/page/static").exists()
    return copy


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which is therefore shown to be complete."""
    directory = tmp_path_factory.mktemp("dist")
    run(UV, "build", f"--python={sys.executable}", f"--out-dir={directory}", cwd=ROOT)
    [built] = directory.glob("*.whl")
    return built


@pytest.mark.timeout(600)  # with empty caches, it downloads every dependency
async def test_an_installed_stepwire_dev_serves_the_page_and_answers(wheel, request, tmp_path):
    venv = tmp_path / "venv"
    run(UV, "venv", f"--python={sys.executable}", venv, cwd=tmp_path)
    run(UV, "pip", "install", f"--python={venv}", wheel, cwd=tmp_path)
    borrow_bytecode(venv)

    log, env = tmp_path / "dev.log", neutral_environment() | {"PYTHONDONTWRITEBYTECODE": "1"}
    env["PYTHONPATH"] = str(ROOT / "tests/offline")  # and nothing else of the source tree
    with reserve_port() as port:
        command = [str(venv / "bin/stepwire"), "dev", f"--port={port}"]
        dev = Process("dev", lambda: Program(command, env, log, tmp_path), log, "is ready")
        request.addfinalizer(dev.close)
        dev.launch()
        async with chromium() as browser:
            tab = Tab(await browser.new_page(timezone_id="Europe/Oslo"))
            await dev.start(timeout=180)
            await tab.visit(http_url(LOOPBACK, port))
            await expect(tab.page.get_by_text("The model is scripted")).to_be_visible()
            await tab.page.get_by_role("button", name="Use a browser tool").click()
            await expect(tab.replies).to_contain_text("Your browser answered: Europe/Oslo")
            await tab.runs_are("Done")
    assert tab.faults == []


def test_a_git_url_installs_the_same_files_as_the_wheel(repository, wheel, tmp_path):
    options = [f"--python={sys.executable}", "--no-deps", f"--target={tmp_path}"]
    run(UV, "pip", "install", *options, f"git+{repository.as_uri()}", cwd=tmp_path)

    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if "/RECORD" not in name}
    assert "stepwire_temporal/page/static/main.js" in files
    assert [name for name in files if (tmp_path / name).read_bytes() != files[name]] == []


def test_building_without_npm_says_what_to_install(repository, tmp_path):
    result = subprocess.run(
        [UV, "build", "--wheel", f"--python={sys.executable}", f"--out-dir={tmp_path}"],
        cwd=repository,
        env=os.environ | {"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "npm is not on PATH. Install Node.js" in result.stderr
    assert not list(tmp_path.glob("*.whl"))
