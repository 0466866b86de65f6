"""The React example in Chromium, on `stepwire dev --origin` and ably-js's modular build."""

import shutil
import subprocess
from contextlib import closing

import pytest
import pytest_asyncio
from playwright.async_api import expect

from stepwire_temporal.machine.ports import LOOPBACK, http_url, reserve_port
from stepwire_temporal.machine.processes import Process
from stepwire_temporal.machine.temporal import neutral_environment
from stepwire_temporal.testing import ScriptedModel
from stepwire_temporal.testing.forking import ForkedCommand
from stepwire_temporal.testing.model import Cut, Gate, Hang, ToolCall
from tests.apps.journal import Journal
from tests.client_js.driver import PACKAGE
from tests.page.browser import chromium

pytestmark = pytest.mark.asyncio(loop_scope="module")

ROOT = PACKAGE.parent
EXAMPLE = ROOT / "examples" / "react"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A copy of the example, on the libraries that the client has installed."""
    copy = tmp_path_factory.mktemp("example") / "react"
    shutil.copytree(EXAMPLE, copy, ignore=shutil.ignore_patterns("node_modules"))
    (copy / "node_modules").mkdir()
    (copy / "node_modules" / "stepwire").symlink_to(PACKAGE)
    for name in ("@ai-sdk", "@types", "ai", "esbuild", "react", "react-dom"):
        (copy / "node_modules" / name).symlink_to(PACKAGE / "node_modules" / name)
    return copy


@pytest.fixture
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest_asyncio.fixture(loop_scope="module")
async def url(example, model, tmp_path, monkeypatch):
    """The example's address. Its gateway has another origin."""
    log, env = tmp_path / "dev.log", neutral_environment() | model.env | Journal(tmp_path).env
    with reserve_port() as port:
        monkeypatch.setenv("GATEWAY", http_url(LOOPBACK, port))
        monkeypatch.setenv("PORT", "0")
        with subprocess.Popen(["node", "serve.js"], cwd=example, stdout=subprocess.PIPE) as server:
            try:
                origin = server.stdout.readline().decode().strip()
                options = [f"--port={port}", f"--data-dir={tmp_path}", f"--origin={origin}"]
                command = ["dev", "tests.apps.agents:agent", *options]
                dev = Process("dev", lambda: ForkedCommand(command, env, log, ROOT), log, "ready")
                with closing(dev):
                    await dev.start()
                    yield origin
            finally:
                server.terminate()


@pytest_asyncio.fixture(loop_scope="module")
async def open_tab(url):
    faults = []
    async with chromium() as browser:

        async def open_one():
            page = await browser.new_page()
            page.on("pageerror", faults.append)
            await page.goto(url)
            await expect(page.get_by_role("status")).to_have_text("live", timeout=30_000)
            return page

        yield open_one
    assert faults == []


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_role("button", name="Send").click()


async def all_show(pages, text):
    for page in pages:
        await expect(page.get_by_role("article").last).to_have_text(text, timeout=30_000)


async def test_two_tabs_share_a_retry_an_approval_and_a_stop(model, open_tab):
    gate = Gate()
    model.on("Hi", ["Wrong", gate, Cut()], "Right")
    model.on("Refund", ToolCall("refund", {"order": "7"}), "Done")
    story = model.on("Story", ["Once upon", Hang()])
    first = await open_tab()

    await say(first, "Hi")
    await all_show([first], "Wrong")
    tabs = [first, second := await open_tab()]
    await all_show(tabs, "Wrong")
    gate.open()
    await all_show(tabs, "Right")

    await say(first, "Refund")
    await second.get_by_role("button", name="Approve").click()
    await all_show(tabs, "tool-refund: output-availableDone")

    await say(second, "Story")
    await all_show(tabs, "Once upon")
    await first.get_by_role("button", name="Stop").click()
    await story.requests[0].wait_for_disconnect()
    for tab in tabs:
        await expect(tab.get_by_role("button", name="Stop")).to_be_disabled(timeout=30_000)
        await expect(tab.get_by_role("article")).to_have_count(6)


async def test_the_example_type_checks(example):
    tsc = PACKAGE / "node_modules" / ".bin" / "tsc"
    checked = subprocess.run([tsc], cwd=example, capture_output=True, text=True)

    assert checked.returncode == 0, checked.stdout
