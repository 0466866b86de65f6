"""What a person has written is not lost, whatever becomes of the tab or the servers."""

import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import Hang
from tests.e2e.page.browser import text_file
from tests.support import eventually

pytestmark = pytest.mark.asyncio(loop_scope="session")

COUNT_FILES = """() => new Promise((resolve) => {
    indexedDB.open("stepwire").onsuccess = ({ target }) => {
        const counting = target.result.transaction("files").objectStore("files").count();
        counting.onsuccess = () => resolve(counting.result);
    };
})"""


async def keeps_files(tab, count):
    async def is_right():
        return await tab.page.evaluate(COUNT_FILES) == count

    await eventually(is_right)


async def come_back(tab):
    await tab.button("New conversation").click()
    await expect(tab.questions).to_have_count(0)
    await tab.page.go_back()


@pytest.mark.extended
async def test_a_message_written_offline_outlasts_its_tab_and_is_sent_once(tab, open_tab, model):
    before = len(model.requests)
    first = await open_tab(beside=tab)
    await tab.page.context.set_offline(True)
    await expect(first.connection).to_have_text("Reconnecting")
    await first.attach(text_file("sent.txt", 20_000))
    await first.say("Unsent")
    await expect(first.scroller).to_contain_text("Not sent yet.")
    await first.runs_are()
    await first.attach(text_file("drafted.txt"))
    await first.box.fill("A draft")
    await keeps_files(first, 2)
    await first.page.close()
    await tab.page.context.set_offline(False)

    await tab.reload()
    other = await open_tab(beside=tab)
    for each in (tab, other):
        await expect(each.questions).to_have_text(["Unsent"])
        await expect(each.alert).to_have_text("Not sent.")
        await expect(each.box).to_have_value("A draft")
        await expect(each.button("Remove drafted.txt")).to_be_visible()

    # Both tabs take the message up before either has heard of the other's.
    await tab.page.context.set_offline(True)
    for each in (tab, other):
        await expect(each.connection).to_have_text("Reconnecting")
        await each.button("Try again").click()
        await expect(each.scroller).to_contain_text("Not sent yet.")
    await tab.page.context.set_offline(False)

    for each in (tab, other):
        await each.shows("OK.")
        await each.runs_are("Done")
        await expect(each.questions).to_have_text(["Unsent"])
        await expect(each.scroller.get_by_role("link", name="sent.txt")).to_be_visible()
        await expect(each.alert).to_be_hidden()
    assert sum("x" * 20_000 in str(each.messages) for each in model.requests[before:]) == 1
    await tab.button("Remove drafted.txt").click()
    await tab.box.clear()
    await keeps_files(tab, 0)
    assert await tab.page.evaluate("localStorage.length") == 0


async def test_a_failed_upload_is_there_on_return_and_a_refused_one_goes_back_in_the_box(tab):
    refusal = {"status": 403, "json": {"error": "No uploads today."}}
    await tab.page.route("**/api/files?*", lambda route: route.fulfill(**refusal))
    await tab.attach(text_file("report.txt", 20_000))
    await tab.say("My report")
    await expect(tab.alert).to_contain_text("No uploads today.")

    await tab.button("New conversation").click()
    await tab.page.get_by_role("link", name="My report Not sent").click()
    await expect(tab.questions).to_have_text(["My report"])
    await expect(tab.scroller).to_contain_text("report.txt")

    refusal = {"status": 413, "json": {"error": "This session is full."}}
    await tab.button("Try again").click()
    await expect(tab.alert).to_have_text("This session is full.")
    await expect(tab.box).to_have_value("My report")

    await tab.page.unroute("**/api/files?*")
    await tab.button("Send").click()
    await tab.shows("OK.")
    await expect(tab.scroller.get_by_role("link", name="report.txt")).to_be_visible()


@pytest.mark.extended
async def test_all_see_a_question_that_the_gateway_missed_and_its_sender_can_deliver_it(
    tab, open_tab, model
):
    script = model.on("Anyone there?", "Here.")
    viewer = await open_tab()
    guest = await open_tab(user="guest")
    for each in (viewer, guest, tab):
        await each.page.clock.install()
        await each.visit(tab.page.url)
    await tab.page.route("**/api/chat", lambda route: route.abort())
    await tab.say("Anyone there?")
    await expect(viewer.questions).to_have_text(["Anyone there?"])
    await tab.reload()

    for each in (tab, viewer, guest):
        await expect(each.questions).to_have_text(["Anyone there?"])
        await each.next_frames()
        await each.page.clock.fast_forward(10_000)
        await expect(each.alert).to_contain_text("Not delivered")
    await expect(guest.scroller.get_by_role("heading")).to_have_text("anonymous")
    await expect(guest.button("Try again")).to_be_hidden()
    await viewer.button("Try again").click()

    for each in (tab, viewer, guest):
        await each.shows("Here.")
        await expect(each.questions).to_have_text(["Anyone there?"])
        await expect(each.alert).to_be_hidden()
    assert len(script.requests) == 1


@pytest.mark.extended
async def test_the_branch_the_draft_and_an_edit_are_kept(tab, model):
    model.on("Name a fish", "Cod.", "Eel.", "Ray.")
    await tab.say("Name a fish")
    await tab.button("Regenerate").click()
    await tab.shows("Eel.")
    await tab.runs_are("Done")
    await tab.button("Previous reply").click()
    await tab.box.fill("About cod")
    await tab.button("Edit message").click()
    editor = tab.page.get_by_label("Edited message")
    await editor.fill("Name a bi")

    for leave in (tab.reload, lambda: come_back(tab)):
        await leave()
        await tab.shows("Cod.")
        await expect(tab.box).to_have_value("About cod")
        await expect(editor).to_have_value("Name a bi")

    await editor.fill(too_long := "Name a bird. " * 6000)
    await tab.button("Ask again").click()
    await expect(tab.alert).to_contain_text("too large")
    await expect(editor).to_have_value(too_long)

    await tab.button("Cancel").click()
    await tab.button("Regenerate").click()
    await tab.shows("Ray.")
    await tab.reload()
    await tab.shows("Ray.")


@pytest.mark.extended
async def test_the_page_says_which_server_is_down_and_follows_a_relay_that_has_moved(tab, url):
    await tab.say("Before the outage")
    await tab.runs_are("Done")

    async def name_a_dead_relay(route):
        grant = await (await route.fetch()).json()
        await route.fulfill(json=grant | {"relayUrl": f"{url}/no-relay-here"})

    await tab.page.route("**/api/**", lambda route: route.abort())
    await tab.page.reload()
    await expect(tab.alert).to_contain_text("The gateway does not answer.")
    await tab.say("During the outage")
    await expect(tab.scroller).to_contain_text("Not sent yet.")
    await expect(tab.page).to_have_title("Conversation · stepwire")

    await tab.page.route("**/api/token?*", name_a_dead_relay)
    await expect(tab.alert).to_contain_text("Is the relay running?")

    await tab.page.unroute_all(behavior="wait")
    await tab.runs_are("Done", "Done")
    await expect(tab.questions).to_have_text(["Before the outage", "During the outage"])
    await expect(tab.page).to_have_title("Before the outage · stepwire")
    await expect(tab.alert).to_be_hidden()


@pytest.mark.extended
async def test_stop_says_that_it_waits_and_an_outage_shows_only_while_it_lasts(tab, model):
    model.on("Go on and on", ["On", Hang()])
    await tab.say("Go on and on")
    await tab.shows("On")
    outage = {"status": 503, "json": {"error": "Down."}, "headers": {"Retry-After": "3600"}}
    await tab.page.route("**/api/**", lambda route: route.fulfill(**outage))
    await tab.page.context.set_offline(True)
    await expect(tab.connection).to_have_text("Reconnecting")
    await tab.button("Stop").click()
    await expect(tab.page.get_by_text("Your Stop will be sent when")).to_be_visible()
    await tab.page.context.set_offline(False)
    await expect(tab.alert).to_have_text("Down.")

    await tab.page.unroute_all(behavior="wait")
    await tab.page.evaluate("dispatchEvent(new Event('focus'))")

    await expect(tab.alert).to_be_hidden()
