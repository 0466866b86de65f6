"""Attaching files, and what can be done with them afterwards."""

import base64
import json

import pytest
from playwright.async_api import expect

from tests.e2e.page.browser import text_file
from tests.e2e.page.test_accessibility import violations
from tests.e2e.page.test_composing import PIXEL

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_file_past_the_limit_is_named_at_once_and_the_rest_are_sent(tab, model, tmp_path):
    script = model.on("Look", "A dot.")
    (dot := tmp_path / "dot.gif").write_bytes(PIXEL)
    (huge := tmp_path / "huge.png").write_bytes(bytes(17_000_000))
    await tab.attach(dot, huge)
    await expect(tab.alert).to_contain_text("huge.png was not attached. This file is too large")

    dropped = await tab.page.evaluate_handle("""() => {
        const transfer = new DataTransfer();
        transfer.items.add(new File(["Dropped"], "dropped.txt"));
        return transfer;
    }""")
    await tab.scroller.dispatch_event("drop", {"dataTransfer": dropped})
    attached = tab.page.get_by_role("list", name="Attachments").get_by_role("listitem")
    await expect(attached).to_have_text(["dot.gif", "dropped.txt"])
    await expect(tab.alert).to_be_hidden()
    await tab.button("Remove dropped.txt").click()
    await expect(tab.box).to_be_focused()

    await tab.say("Look")
    await tab.shows("A dot.")
    await expect(tab.page.get_by_role("img", name="dot.gif")).to_have_js_property("naturalWidth", 1)
    assert base64.b64encode(PIXEL).decode() in json.dumps(script.requests[0].messages)


@pytest.mark.extended
async def test_a_picture_opens_and_saves_under_its_name_and_an_edit_can_drop_it(tab, model):
    content = PIXEL + bytes(20_000)
    picture = {"name": "screen shot.gif", "mimeType": "image/gif", "buffer": content}
    await tab.attach(picture, text_file("notes.txt"))
    await tab.say("With a picture")
    await tab.runs_are("Done")

    await tab.button("screen shot.gif").press("Enter")
    viewer = tab.page.get_by_role("dialog", name="screen shot.gif")
    await expect(viewer.get_by_role("img")).to_have_js_property("naturalWidth", 1)
    assert await violations(tab) == []
    async with tab.page.expect_download() as saving:
        await viewer.get_by_role("link", name="Save").click()
    saved = await saving.value
    assert saved.suggested_filename == "screen shot.gif"
    assert (await saved.path()).read_bytes() == content
    await tab.page.keyboard.press("Escape")
    await expect(viewer).to_be_hidden()
    await expect(tab.button("screen shot.gif")).to_be_focused()

    await tab.button("Edit message").click()
    await tab.button("Remove screen shot.gif").click()
    await tab.page.get_by_label("Edited message").fill("Without the picture")
    await tab.page.keyboard.press("Enter")
    await expect(tab.page.get_by_role("group", name="version 2 of 2")).to_be_visible()
    await tab.runs_are("Done")
    await expect(tab.scroller.locator(".files > *")).to_have_text(["notes.txt"])
    with_it, without = (json.dumps(request.messages) for request in model.requests[-2:])
    assert "image/gif" in with_it
    assert "image/gif" not in without


@pytest.mark.extended
async def test_an_upload_shows_its_progress_and_stays_on_the_branch_of_its_message(tab, model):
    model.on("Name a tree", "Oak.", "Elm.")
    await tab.say("Name a tree")
    await tab.button("Regenerate").click()
    await tab.shows("Elm.")
    await tab.runs_are("Done")
    devtools = await tab.page.context.new_cdp_session(tab.page)
    await devtools.send("Network.enable")

    async def limit_uploads(bytes_a_second):
        usual = {"offline": False, "latency": 0, "downloadThroughput": -1}
        conditions = usual | {"uploadThroughput": bytes_a_second}
        await devtools.send("Network.emulateNetworkConditions", conditions)

    await limit_uploads(10_000)
    await tab.attach(text_file("leaves.txt", 400_000))
    await tab.say("Are these its leaves?")
    progress = tab.page.get_by_role("progressbar", name="Uploading leaves.txt")
    await expect(progress).not_to_have_js_property("value", 0)
    await tab.button("Previous reply").click()
    await tab.shows("Oak.")
    await limit_uploads(-1)

    await tab.shows("Elm.", "OK.")
    await expect(tab.scroller.get_by_role("link", name="leaves.txt")).to_be_visible()
