"""The examples of `useChat` and AG-UI, and the manual's, in Chromium on one `stepwire dev`."""

import re
import shutil
import subprocess
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from uuid import uuid4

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
from stepwire_temporal.testing.model import Cut, Gate, Hang, ToolCall
from tests.e2e.client_js.driver import PACKAGE
from tests.e2e.page.browser import Tab, chromium
from tests.stock import front_ends
from tests.support import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.asyncio(loop_scope="module")]

EXAMPLES = ("use-chat", "ag-ui")
MANUAL = re.findall(r"```jsx?\n(.*?)```", (ROOT / "docs/use-chat.md").read_text(), re.DOTALL)


@contextmanager
def serving(example, directory, gateway, port):
    """A copy of an example, on the libraries that the client has installed."""
    ignored = shutil.ignore_patterns("node_modules")
    copy = shutil.copytree(ROOT / "examples" / example, directory / example, ignore=ignored)
    (copy / "node_modules").mkdir()
    (copy / "node_modules/stepwire").symlink_to(PACKAGE)
    for name in (".bin", "@ai-sdk", "ai", "react", "react-dom"):
        (copy / "node_modules" / name).symlink_to(PACKAGE / "node_modules" / name)
    (main,) = copy.glob("main.js*")
    main.write_text(main.read_text().replace("http://127.0.0.1:8000", gateway))
    env, origin = neutral_environment() | {"PORT": str(port)}, http_url(LOOPBACK, port)
    # esbuild serves until its input is closed.
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(["npm", "start"], cwd=copy, env=env, **pipes) as server:
        assert any(origin in line for line in server.stderr)
        yield origin


@pytest.fixture(scope="module")
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def urls(model, journal_directory, tmp_path_factory):
    """Of each example, and of the gateway with its own page."""
    directory = tmp_path_factory.mktemp("examples")
    log, env = directory / "dev.log", neutral_environment() | model.env
    with ExitStack() as cleanup:
        port, *ports = (cleanup.enter_context(reserve_port()) for _ in range(3))
        gateway = http_url(LOOPBACK, port)
        pages = {
            example: cleanup.enter_context(serving(example, directory, gateway, page_port))
            for example, page_port in zip(EXAMPLES, ports, strict=True)
        }
        command = ["dev", "tests.apps.agents:agent", f"--port={port}", f"--data-dir={directory}"]
        command += [f"--origin={origin}" for origin in pages.values()]
        dev = Process("dev", lambda: ForkedCommand(command, env, log, ROOT), log, "ready")
        await cleanup.enter_context(closing(dev)).start()
        yield pages | {"gateway": gateway}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as launched:
        yield launched


class ExampleTab(Tab):
    async def say(self, text):
        await self.box.fill(text)
        await self.button("Send").click()

    async def shows(self, *lines):
        """Wait until these lines follow each other."""
        pattern = re.compile(r"\s*".join(map(re.escape, lines)))
        await expect(self.page.get_by_role("log")).to_contain_text(pattern)


@pytest_asyncio.fixture(loop_scope="module")
async def new_tab(browser, model):
    model.reset()
    tabs = []

    async def open_one(kind=ExampleTab):
        tabs.append(kind(await browser.new_page()))
        return tabs[-1]

    yield open_one
    for tab in tabs:
        await tab.page.close()
    assert [fault for tab in tabs for fault in tab.faults] == []


@pytest.mark.parametrize("example", EXAMPLES)
async def test_a_retry_an_approval_a_reload_and_a_stop(model, urls, new_tab, example):
    model.on("Hi", ["Wrong", cut := Gate(), Cut()], "<b>Right</b>")
    refund = model.on("Refund", ToolCall("refund", {"order": "7"}), "Done")
    story = model.on("Story", ["Once ", more := Gate(), "upon", Hang()])
    tab = await new_tab()
    tab.page.on("dialog", lambda dialog: dialog.accept())
    await tab.page.goto(urls[example])

    await tab.say("Hi")
    await tab.shows("user: Hi", "assistant: Wrong")
    cut.open()
    await tab.shows("user: Hi", "assistant: <b>Right</b>")

    await tab.say("Refund")
    await tab.shows('refund({"order":"7"})')
    if example == "use-chat":
        await tab.button("Approve").click()
    await tab.shows("assistant: Done")
    assert refund.requests[1].tool_results == ["refunded 7"]

    await tab.say("Story")
    await tab.shows("assistant: Once")
    await tab.page.reload()
    await tab.shows("assistant: Done", "user: Story", "assistant: Once")
    more.open()
    await tab.shows("user: Story", "assistant: Once upon")
    await tab.button("Stop").click()

    await story.requests[0].wait_for_disconnect()
    await expect(tab.button("Send")).to_be_enabled()
    await expect(tab.alert).to_be_empty()


async def test_one_conversation_in_our_page_the_examples_and_the_stock_clients(
    model, urls, new_tab
):
    name, ours = str(uuid4()), await new_tab(Tab)
    await ours.visit(f"{urls['gateway']}/?session={name}")
    examples = {example: await new_tab() for example in EXAMPLES}
    for example, tab in examples.items():
        model.on(f"From {example}", f"To {example}.")
        await tab.page.add_init_script(
            f"sessionStorage.chatId = sessionStorage.threadId = '{name}'"
        )
        await tab.page.goto(urls[example])
        await tab.say(f"From {example}")
        await tab.shows(f"assistant: To {example}.")
    model.on("From the page", ["To the ", gate := Gate(), "page."])
    await ours.say("From the page")
    await ours.shows("To use-chat.", "To ag-ui.", "To the")
    senders = (*EXAMPLES, "the page")
    turns = [(f"From {sender}", f"To {sender}.") for sender in senders]

    async with AsyncExitStack() as cleanup:
        clients = [
            await cleanup.enter_async_context(front_ends.FrontEnd(each, urls["gateway"], name))
            for each in front_ends.NAMES
        ]
        for tab in examples.values():
            await tab.page.reload()
            await tab.shows("assistant: To the")
        gate.open()

        await ours.shows(*(reply for _, reply in turns))
        await expect(ours.questions).to_have_text([asked for asked, _ in turns])
        for tab in examples.values():
            await tab.shows(*(line for q, a in turns for line in (f"user: {q}", f"assistant: {a}")))
        for client in clients:
            await client.shows(*(item for q, a in turns for item in ({"user": q}, {"reply": a})))


@pytest_asyncio.fixture(loop_scope="module")
async def open_manual(urls, new_tab, tmp_path):
    """Opens the manual's first component on the gateway's origin, with `hook` for `useChat()`."""

    async def open_one(hook):
        component, *hooks = MANUAL
        for index, source in enumerate(hooks):
            (tmp_path / f"hook{index}.js").write_text(source)
            (name,) = re.findall(r"export function (\w+)", source)
            component += f'import {{ {name} }} from "./hook{index}.js";'
        (tmp_path / "main.jsx").write_text(
            component.replace("useChat()", hook)
            + 'import { createRoot } from "react-dom/client";'
            + "createRoot(document.body).render(<Chat />);"
        )
        (tmp_path / "node_modules").symlink_to(PACKAGE / "node_modules")
        command = ["node_modules/.bin/esbuild", "main.jsx", "--bundle", "--format=esm"]
        bundle = subprocess.check_output([*command, "--jsx=automatic"], cwd=tmp_path)
        tab, url = await new_tab(Tab), f"{urls['gateway']}/manual"
        page = '<script type="module" src="manual.js"></script>'
        await tab.page.route(url, lambda route: route.fulfill(body=page, content_type="text/html"))
        script = {"body": bundle, "content_type": "text/javascript; charset=utf-8"}
        await tab.page.route(f"{url}.js", lambda route: route.fulfill(**script))
        await tab.page.goto(url)
        tab.box, tab.lines = tab.page.get_by_role("textbox"), tab.page.get_by_role("paragraph")
        return tab

    return open_one


@pytest.mark.parametrize("hook", ["useChat()", "useChatWithTools()"])
async def test_the_manuals_chat_with_no_options_and_with_tools(model, open_manual, hook):
    calls = [] if hook == "useChat()" else [ToolCall("locate")]
    script = model.on("Where?", *calls, "In Oslo.")
    tab = await open_manual(hook)

    await tab.say("Where?")

    await expect(tab.lines).to_have_text(["Where?", "In Oslo."])
    assert script.requests[-1].tool_results == ["Oslo"] * len(calls)


async def test_the_manuals_reconnect_reload_and_stop(model, open_manual):
    script = model.on("Story", ["Once ", more := Gate(), "upon", Hang()])
    tab = await open_manual("(window.chat = useSavedChat(), useReconnect(chat), chat)")
    await tab.page.route("**/api/chat", lambda route: route.fulfill(status=502), times=1)
    await tab.page.route("**/api/chat", lambda route: route.abort(), times=1)

    await tab.say("Story")
    await expect(tab.lines).to_have_text(["Story", "Once"])
    await tab.page.reload()
    more.open()
    await expect(tab.lines).to_have_text(["Story", "Once upon"])
    await tab.page.evaluate("chat.stop()")

    await script.requests[0].wait_for_disconnect()
    assert len(script.requests) == 1
