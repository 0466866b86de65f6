"""The React example in Chromium, on `stepwire dev --origin`."""

import shutil
import subprocess
from contextlib import closing

import pytest
import pytest_asyncio
from playwright.async_api import expect

from stepwire_temporal.devtools.servers import (
    LOOPBACK,
    Process,
    http_url,
    neutral_environment,
    reserve_port,
)
from stepwire_temporal.testing import ScriptedModel
from stepwire_temporal.testing.forking import ForkedCommand
from stepwire_temporal.testing.model import Cut, Gate, Hang, HttpError, ToolCall
from tests.e2e.client_js.driver import PACKAGE
from tests.e2e.page.browser import chromium
from tests.support import ROOT

pytestmark = pytest.mark.asyncio(loop_scope="module")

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


@pytest.fixture(scope="module")
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def url(example, model, shared_journal, tmp_path_factory):
    """The example's address. Its gateway has another origin."""
    tmp_path = tmp_path_factory.mktemp("dev")
    log, env = tmp_path / "dev.log", neutral_environment() | model.env | shared_journal.env
    with reserve_port() as port, pytest.MonkeyPatch.context() as monkeypatch:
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


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as launched:
        yield launched


@pytest_asyncio.fixture(loop_scope="module")
async def open_tab(browser, url, request):
    """Each of a test's tabs joins the same session."""
    faults = []
    async with await browser.new_context() as context:

        async def open_one():
            page = await context.new_page()
            page.on("pageerror", lambda error: faults.append(error))
            await page.goto(f"{url}?session={request.node.name}")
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
    await all_show(tabs, "refund: output-availableDone")

    await say(second, "Story")
    await all_show(tabs, "Once upon")
    await first.get_by_role("button", name="Stop").click()
    await story.requests[0].wait_for_disconnect()
    for tab in tabs:
        await expect(tab.get_by_role("button", name="Stop")).to_be_disabled(timeout=30_000)
        await expect(tab.get_by_role("article")).to_have_count(6)


@pytest.mark.extended
async def test_a_second_tab_waits_its_turn_and_stops_a_run_that_waits(model, open_tab):
    model.on("Pay", ["May I?", gate := Gate(), ToolCall("refund", {"order": "9"})])
    first, second = await open_tab(), await open_tab()
    await say(first, "Pay")
    await all_show([second], "May I?")
    await expect(second.get_by_role("button", name="Send")).to_be_disabled()
    await expect(second.get_by_role("article").first).to_have_css("font-weight", "700")
    await expect(second.get_by_role("article").last).to_have_css("font-weight", "400")
    gate.open()
    await expect(second.get_by_role("button", name="Send")).to_be_enabled(timeout=30_000)
    await expect(first.get_by_role("button", name="Approve")).to_be_visible()

    await second.get_by_role("button", name="Stop").click()

    await expect(first.get_by_role("button", name="Approve")).to_be_hidden(timeout=30_000)
    await expect(first.get_by_role("button", name="Try again")).to_be_visible()


@pytest.mark.extended
async def test_a_denial_holds_while_another_call_waits(model, open_tab, shared_journal):
    orders = ["denied\u200b", "approved"]
    script = model.on("Both", [ToolCall("refund", {"order": order}) for order in orders], "Done")
    first, second = await open_tab(), await open_tab()
    await say(first, "Both")
    card = first.get_by_role("group").first
    await expect(card).to_contain_text(r'"order": "denied\u200b"')

    await card.get_by_role("button", name="Deny").click()

    await expect(second.get_by_role("group").first).to_have_text("refund: output-denied")
    await second.get_by_role("button", name="Approve").click()
    await all_show([first, second], "refund: output-deniedrefund: output-availableDone")
    paid = [entry["order"] for entry in shared_journal.entries("refund")]
    assert [order for order in paid if order in orders] == ["approved"]
    assert len(script.requests) == 2


async def test_browser_tools_are_answered_after_an_approval(model, open_tab):
    locate = ToolCall("locate")
    script = model.on("Chain", ToolCall("refund", {"order": "8"}), [locate, locate], locate, "Done")
    tab = await open_tab()
    await say(tab, "Chain")

    await tab.get_by_role("button", name="Approve").click()

    await all_show([tab], f"refund: output-available{'locate: output-error' * 3}Done")
    await expect(tab.get_by_role("alert")).to_be_hidden()
    assert len(script.requests) == 4


@pytest.mark.extended
async def test_another_tab_sees_a_failure_and_carries_on_from_it(model, open_tab):
    look = ToolCall("lookup", {"key": "k"})
    script = model.on("Shaky", look, HttpError(400), ["Half", Hang()], "Whole")
    first = await open_tab()
    await say(first, "Shaky")
    await expect(first.get_by_role("alert")).to_contain_text("HTTP 400")
    second = await open_tab()
    await expect(second.get_by_role("alert")).to_contain_text("HTTP 400")

    await second.get_by_role("button", name="Try again").click()
    await all_show([first, second], "Half")
    await first.get_by_role("button", name="Stop").click()
    await first.get_by_role("button", name="Try again").click()

    await all_show([first, second], "Whole")
    for tab in (first, second):
        await expect(tab.get_by_role("group")).to_have_text("lookup: output-available")
        await expect(tab.get_by_role("alert")).to_be_hidden()
    assert script.requests[-1].tool_results == ["value of k"]


@pytest.mark.extended
async def test_every_tab_sees_that_a_refused_message_was_not_taken(model, open_tab):
    script = model.on("Transfer", "Sent")
    first, second = await open_tab(), await open_tab()
    refusal = {"status": 429, "json": {"error": "Slow down."}}
    await first.route("**/api/chat", lambda route: route.fulfill(**refusal), times=1)

    await say(first, "Transfer")

    await all_show([first, second], "TransferNot taken (refused)")
    await expect(first.get_by_role("alert")).to_have_text("Slow down.")
    await second.get_by_role("button", name="Try again").click()
    await all_show([first, second], "Sent")
    await expect(first.get_by_role("alert")).to_be_hidden()
    assert str(script.requests[0].messages).count("Transfer") == 1


@pytest.mark.extended
async def test_a_page_of_another_origin_can_read_retry_after(open_tab):
    tab = await open_tab()

    async with tab.expect_response("**/api/token*") as token:
        await tab.reload()

    exposed = await (await token.value).header_value("access-control-expose-headers")
    assert "Retry-After" in exposed


@pytest.mark.extended
async def test_the_example_type_checks(example):
    tsc = PACKAGE / "node_modules" / ".bin" / "tsc"
    checked = subprocess.run([tsc], cwd=example, capture_output=True, text=True)

    assert checked.returncode == 0, checked.stdout
