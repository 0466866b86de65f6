"""The client in Chromium, bundled as an application would, with its gateway under a path prefix."""

import gzip
import subprocess
import time
from urllib.parse import urlsplit

import pytest
from fastapi import FastAPI
from playwright.async_api import expect
from starlette.staticfiles import StaticFiles

from stepwire_temporal import Gateway
from stepwire_temporal.testing.model import Gate
from tests.apps.agents import agent
from tests.e2e.client_js.driver import PACKAGE
from tests.e2e.page.browser import chromium

PREFIX = "/v1/agent"
PAGE = f"""<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,"><output></output><p>
<script type="module">
  import {{ connect }} from "./stdin.js";
  const name = location.search.slice(1);
  window.session = connect({{ gateway: "{PREFIX}", session: name }});
  session.subscribe(({{ connection, messages }}) => {{
    document.querySelector("output").textContent = connection;
    document.querySelector("p").textContent =
      messages.flatMap(({{ parts }}) => parts.flatMap((part) => part.text ?? [])).join("|");
  }});
</script>"""


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    directory = tmp_path_factory.mktemp("static")
    (directory / "index.html").write_text(PAGE)
    options = ["--bundle", "--minify", "--splitting", "--format=esm", f"--outdir={directory}"]
    source = b'export { connect } from "stepwire";'
    subprocess.run(["node_modules/.bin/esbuild", *options], input=source, cwd=PACKAGE, check=True)
    return directory


@pytest.fixture
async def page():
    async with chromium() as browser:
        page, faults = await browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.stack))
        yield page
        assert faults == []


def site(static, **options):
    def create(app):
        gateway = Gateway(app, allow_anonymous=True, **options)
        api = FastAPI(lifespan=gateway.lifespan)
        api.mount(PREFIX, gateway)
        api.mount("/", StaticFiles(directory=static, html=True))
        return api

    return create


def paths_asked_by(page):
    paths = set()
    page.on("request", lambda request: paths.add(urlsplit(request.url).path))
    page.on("websocket", lambda socket: paths.add(urlsplit(socket.url).path))
    return paths


async def shows(page, connection, text):
    await expect(page.locator("output")).to_have_text(connection)
    await expect(page.locator("p")).to_have_text(text)


async def test_a_session_needs_one_small_script_and_outlasts_its_sockets(start_stack, static, page):
    stack = await start_stack(agent, workers=0, gateways=0)
    offline, silent = Gate(), Gate()
    stack.model.on("Count", ["One", offline, " two", silent, " three"])
    served = await stack.add_site(site(static, relay=True, worker=True), relay=True)
    network, asked = await stack.proxy(served), paths_asked_by(page)
    await page.clock.install()
    await page.goto(f"{network.url}/?chat:ada@example.com")
    await page.evaluate("session.send('Count')")
    await shows(page, "live", "Count|One")

    # No timer runs, so only the browser's events can take it down and bring it back.
    await page.clock.pause_at(time.time() + 1)
    await page.context.set_offline(True)
    await shows(page, "reconnecting", "Count|One")
    offline.open()
    await page.context.set_offline(False)
    await shows(page, "live", "Count|One two")

    await network.hold()
    silent.open()
    await page.clock.run_for(26_000)
    await shows(page, "reconnecting", "Count|One two")
    await network.release()
    await page.clock.resume()
    await shows(page, "live", "Count|One two three")

    await page.reload()
    await shows(page, "live", "Count|One two three")
    assert {path for path in asked if not path.startswith(f"{PREFIX}/api/")} == {"/", "/stdin.js"}
    assert f"{PREFIX}/api/relay/" in asked
    assert len(gzip.compress((static / "stdin.js").read_bytes())) <= 18_000


@pytest.mark.extended
async def test_ably_js_is_loaded_for_the_imitation_of_hosted_ably(start_stack, static, page):
    stack = await start_stack(agent, gateways=0, hosted=True)
    stack.model.on("Hello", "Hi.")
    served, asked = await stack.add_site(site(static)), paths_asked_by(page)

    await page.goto(f"{served.url}/?{stack.session_name()}")
    await page.evaluate("session.send('Hello')")

    await shows(page, "live", "Hello|Hi.")
    (chunk,) = static.glob("ably-*.js")
    assert f"/{chunk.name}" in asked
