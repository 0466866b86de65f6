import base64

import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import Gate, Hang, Text, ToolCall
from tests.e2e.page.browser import text_file

pytestmark = pytest.mark.asyncio(loop_scope="session")

PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


async def test_enter_sends_only_a_finished_message(tab, model):
    script = model.on("First line\n日本", "Read.")
    await tab.page.keyboard.press("Enter")
    await tab.page.keyboard.type("First line")
    await tab.page.keyboard.press("Shift+Enter")

    devtools = await tab.page.context.new_cdp_session(tab.page)
    composition = {"text": "にほん", "selectionStart": 3, "selectionEnd": 3}
    await devtools.send("Input.imeSetComposition", composition)
    await devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    await devtools.send("Input.insertText", {"text": "日本"})
    await expect(tab.box).to_have_value("First line\n日本")

    await tab.page.keyboard.press("Enter")
    await tab.shows("Read.")
    await expect(tab.box).to_be_empty()
    assert len(script.requests[0].messages) == 1


@pytest.mark.extended
async def test_typing_during_a_run_steers_it_or_waits_its_turn(tab, model):
    gate = Gate()
    model.on("Plan a trip", ["By air", gate])
    model.on("No planes", "By train.")
    await tab.say("Plan a trip")
    await tab.shows("By air")

    await tab.box.fill("No planes")
    await tab.button("Steer").click()
    await expect(tab.scroller).to_contain_text("the model reads it at its next step")
    await tab.box.fill("And a hotel")
    await tab.button("Queue").click()
    await tab.runs_are("Working", "Queued")

    gate.open()
    await tab.shows("By air", "By train.", "OK.")
    await tab.runs_are("Done", "Done")
    await expect(tab.scroller).to_contain_text("read by the model")


async def test_edit_regenerate_and_move_between_branches(tab, model):
    model.on("A pet?", "A cat.", "A dog.")
    model.on("A plant?", "A fern.")
    await tab.say("A pet?")
    await tab.button("Regenerate").click()
    await tab.shows("A dog.")
    await tab.runs_are("Done")
    await tab.button("Previous reply").click()
    await tab.shows("A cat.")
    await expect(tab.button("Previous reply")).to_be_focused()

    await tab.button("Edit message").click()
    await tab.page.get_by_label("Edited message").fill("A plant?")
    await tab.page.keyboard.press("Enter")
    await tab.shows("A fern.")
    await expect(tab.page.get_by_role("group", name="version 2 of 2")).to_be_visible()
    await tab.button("Previous version").click()
    await expect(tab.questions).to_have_text(["A pet?"])


@pytest.mark.extended
async def test_a_session_name_that_the_gateway_refuses_is_explained(tab, url):
    await tab.page.goto(f"{url}/?session=*")
    await expect(tab.connection).to_have_text("Disconnected")
    await expect(tab.alert).to_contain_text("session")


@pytest.mark.extended
async def test_a_caller_is_offered_only_what_their_rights_allow(open_tab, model):
    model.on("Muse", ["Hmm", Hang()])
    writer = await open_tab(user="wren:read+send")
    await writer.say("Muse")
    await writer.shows("Hmm")
    await expect(writer.button("Rename “Muse”")).to_be_attached()
    for name in ("Stop", "Delete “Muse”"):
        await expect(writer.button(name)).not_to_be_attached()

    warden = await open_tab(joining=writer, user="wren:read+cancel")
    await expect(warden.page.get_by_text("but not write in it")).to_be_visible()
    await warden.button("Stop").click()
    await warden.runs_are("Stopped")
    await expect(warden.page.get_by_role("link", name="Muse")).to_be_visible()
    for control in (warden.box, warden.button("Edit message"), warden.button("Rename “Muse”")):
        await expect(control).not_to_be_attached()


@pytest.mark.extended
async def test_the_arrows_stay_put_and_a_reply_on_another_branch_has_a_sign(tab, model):
    gate, filler = Gate(), "A paragraph.\n\n" * 40
    model.on("Opening", Text([filler]))
    model.on("First wording", "Short.")
    model.on("Second wording", [Text([filler]), gate, ToolCall("refund", {"order": "B2"})])
    await tab.say("Opening")
    await tab.runs_are("Done")
    await tab.say("First wording")
    await tab.runs_are("Done", "Done")
    await tab.button("Edit message").last.click()
    await tab.page.get_by_label("Edited message").fill("Second wording")
    await tab.button("Ask again").click()
    await expect(tab.replies.last).to_contain_text("A paragraph.")
    await tab.runs_are("Done", "Working")

    arrows = tab.page.locator(".branches")
    await tab.next_frames()
    await arrows.evaluate("element => element.scrollIntoView({ block: 'center' })")
    place = (await arrows.bounding_box())["y"]
    for arrow, question in [("Previous", "First"), ("Next", "Second"), ("Previous", "First")]:
        await tab.button(f"{arrow} version").click()
        await expect(tab.questions.last).to_have_text(f"{question} wording")
        await tab.next_frames()
        assert (await arrows.bounding_box())["y"] == pytest.approx(place, abs=1)

    await expect(tab.page.get_by_text("A reply is in progress in another version")).to_be_visible()
    await expect(tab.button("Stop")).to_be_visible()
    gate.open()
    await expect(tab.page.get_by_text("waiting for an answer in another version")).to_be_visible()
    await tab.button("Show it").click()
    await expect(tab.button("Approve")).to_be_in_viewport()
    await expect(tab.box).to_be_focused()

    await tab.scroller.evaluate("element => element.scrollTo(0, 0)")
    await tab.button("Latest").click()
    await expect(tab.box).to_be_focused()


@pytest.mark.extended
async def test_a_call_that_asks_keeps_its_reason_and_is_not_cancelled_by_typing_yes(tab, model):
    model.on("Refund C3", ToolCall("refund", {"order": "C3"}))
    await tab.say("Refund C3")
    await tab.runs_are("Waiting for you")
    reason = tab.tool("refund").get_by_role("textbox")
    await reason.fill("Not su")
    await tab.reload()
    await expect(reason).to_have_value("Not su")

    await tab.say("yes")

    await expect(tab.button("Send anyway")).to_be_focused()
    await expect(tab.page.get_by_text("cancels the request")).to_be_visible()
    await expect(tab.box).to_have_value("yes")
    await expect(tab.questions).to_have_text(["Refund C3"])
    await tab.page.keyboard.press("Enter")
    await tab.runs_are("Stopped", "Done")


@pytest.mark.extended
async def test_a_double_click_on_a_starter_sends_one_prompt(tab):
    async def with_starters(route):
        config = await (await route.fetch()).json()
        starters = [{"title": f"Starter {name}", "prompt": f"Prompt {name}"} for name in "ABC"]
        await route.fulfill(json=config | {"scripted": True, "starters": starters})

    await tab.page.route("**/config.json", with_starters)
    await tab.reload()
    for name in "AB":
        await tab.page.get_by_role("button", name=f"Starter {name}").dblclick(delay=50)
    await tab.say("The end")

    await tab.runs_are("Done", "Done", "Done")
    await expect(tab.questions).to_have_text(["Prompt A", "Prompt B", "The end"])


@pytest.mark.extended
async def test_every_control_stays_on_the_smallest_phone(open_tab, model):
    tab = await open_tab(viewport={"width": 320, "height": 480}, is_mobile=True, has_touch=True)
    await expect(tab.page.get_by_text("Enter sends")).to_be_hidden()
    model.on("Take your time", ["Well", Hang()])
    await tab.box.fill("Take your time")
    await tab.button("Send").click()
    await tab.shows("Well")

    await tab.attach(*(text_file(f"{'long name ' * 9}{number}.txt") for number in range(17)))
    await tab.box.fill("A line\n" * 30)

    for name in ("Attach files", "Steer", "Stop", "Queue"):
        await expect(tab.button(name)).to_be_in_viewport(ratio=1)
    await expect(tab.box).to_be_in_viewport(ratio=1)
    await tab.button("Stop").click()
    await tab.runs_are("Stopped")
