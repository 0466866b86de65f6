"""The server's conversations and approvals, beside the chat. All tests' are in those lists."""

import re
from datetime import datetime, timedelta
from uuid import uuid4

import httpx
import pytest
from playwright.async_api import expect

from stepwire import ClientSession
from stepwire_temporal.testing.model import Hang, ToolCall
from tests.e2e.page.test_accessibility import violations

pytestmark = pytest.mark.asyncio(loop_scope="session")


def entry(tab, title):
    return tab.page.get_by_role("navigation").get_by_role("listitem").filter(has_text=title)


async def choose(tab, action, title):
    await entry(tab, title).hover()
    await tab.button(f"{action} “{title}”").dblclick()


@pytest.mark.extended
async def test_another_device_lists_renames_and_deletes_them(tab, open_tab, model):
    model.on("Pears", ["Ripening", Hang()])
    await tab.say("<i>Apples</i>")
    await tab.runs_are("Done")
    await tab.box.fill("Half a thought")
    await tab.button("New conversation").click()
    await expect(tab.box).to_be_empty()
    await tab.say("Pears")
    await tab.shows("Ripening")

    device = await open_tab()
    titles = device.page.get_by_role("navigation").locator(".entry-title")
    await expect(titles.nth(0)).to_have_text("Pears")
    await expect(titles.nth(1)).to_have_text("<i>Apples</i>")
    await expect(entry(device, "Pears")).to_contain_text(re.compile(r"\d:\d\d.*Working"))

    await choose(device, "Rename", "<i>Apples</i>")
    await device.page.get_by_role("textbox", name="Title").fill("Orchard")
    await device.page.keyboard.press("Enter")
    await expect(entry(device, "Orchard").get_by_role("link")).to_be_focused()

    await choose(tab, "Delete", "Pears")
    await tab.button("Delete").click()
    await expect(tab.page.get_by_role("dialog")).to_contain_text("Stop it before deleting")
    assert await violations(tab) == []
    await tab.button("Cancel").click()
    await tab.button("Stop").click()
    await tab.runs_are("Stopped")
    await tab.box.fill("A secret")
    await choose(tab, "Delete", "Pears")
    await tab.button("Delete").click()
    for gone in (tab.page.get_by_role("dialog"), entry(tab, "Pears")):
        await expect(gone).to_be_hidden()
    await expect(tab.page).to_have_title("New conversation · stepwire")
    assert "A secret" not in await tab.page.evaluate("JSON.stringify(localStorage)")

    await entry(tab, "Orchard").get_by_role("link").click()
    await expect(tab.questions).to_have_text(["<i>Apples</i>"])
    await expect(tab.page).to_have_title("Orchard · stepwire")
    await expect(tab.box).to_have_value("Half a thought")

    await device.page.clock.set_fixed_time(datetime.now() + timedelta(days=1))
    await device.reload()
    await expect(entry(device, "Orchard")).to_contain_text("Yesterday")
    await expect(entry(device, "Pears")).to_be_hidden()


async def test_the_last_releases_list_loses_no_conversation_and_keeps_no_deleted_title(tab, url):
    await tab.say("My secret")
    await tab.runs_are("Done")
    name, joined = httpx.URL(tab.page.url).params["session"], f"team:{uuid4().hex}"
    async with ClientSession(joined, gateway=url, headers={"cookie": "user=bo"}) as client:
        await client.wait(await client.send("Begun by Bo"))
    for session, title in [(name, "My secret"), (joined, "Begun by Bo")]:
        await tab.page.evaluate(
            "([key, entry]) => localStorage.setItem(key, JSON.stringify(entry))",
            [f"stepwire/v1/conversation/{session}", {"title": title, "addedAt": 1700000000000}],
        )
    await tab.reload()
    await expect(entry(tab, "My secret")).to_have_text([re.compile(r"\d:\d\d")])

    async with httpx.AsyncClient(trust_env=False) as http:
        deleted = await http.delete(f"{url}/api/session", params={"sessionName": name})

    assert deleted.is_success
    await expect(tab.page).to_have_title("New conversation · stepwire")
    await expect(entry(tab, "My secret")).to_be_hidden()
    assert "My secret" not in await tab.page.evaluate("JSON.stringify(localStorage)")

    await tab.reload()
    await entry(tab, "Begun by Bo").get_by_role("link").click()
    await expect(tab.questions).to_have_text(["Begun by Bo"])
    await tab.button("Remove “Begun by Bo” from this list").click()
    await tab.button("Remove").click()
    await expect(entry(tab, "Begun by Bo")).to_be_hidden()
    assert "Begun by Bo" not in await tab.page.evaluate("JSON.stringify(localStorage)")
    await expect(tab.questions).to_have_text(["Begun by Bo"])


@pytest.mark.extended
async def test_older_conversations_are_a_click_away_and_the_open_one_is_always_listed(tab, url):
    names = [uuid4().hex for _ in range(3)]
    for name, text in zip(names, ["Oldest", "Middle", "Newest"], strict=True):
        async with ClientSession(name, gateway=url) as client:
            await client.wait(await client.send(text))

    async def one_to_a_page(route):
        await route.continue_(url=f"{route.request.url}&limit=1")

    await tab.page.route("**/api/sessions?*", one_to_a_page)
    await tab.visit(f"{url}/?session={names[0]}")
    titles = tab.page.get_by_role("navigation").locator(".entry-title")
    await expect(titles).to_have_text(["Newest", "Oldest"])
    await tab.button("Show more").click()
    await expect(titles).to_have_text(["Newest", "Middle", "Oldest"])


async def test_the_inbox_leads_to_a_call_that_waits_in_another_conversation(open_tab, model, url):
    model.on("Refund the teapot", ToolCall("refund", {"order": "T4"}), "Refunded.")
    async with ClientSession(uuid4().hex, gateway=url) as client:
        await client.wait(await client.send("Refund the teapot"))
    phone = await open_tab(viewport={"width": 320, "height": 640}, is_mobile=True, has_touch=True)
    await expect(phone.page.get_by_text("waiting for you in other conversations")).to_be_attached()

    await phone.button("Conversations").click()
    inbox = phone.page.get_by_role("region", name="Approvals")
    call = inbox.get_by_role("link", name=re.compile("^refund .*Refund the teapot"))
    await call.click()
    await expect(phone.tool("refund")).to_contain_text("T4")
    await phone.button("Approve").click()
    await phone.shows("Refunded.")

    await phone.button("Conversations").click()
    await expect(entry(phone, "Refund the teapot")).to_be_visible()
    await expect(call).to_be_hidden()


async def test_a_conversation_too_long_to_draw_at_once_is_whole_and_keeps_its_place(tab, url):
    name, asked = uuid4().hex, [f"Turn {number}" for number in range(25)]
    async with ClientSession(name, gateway=url) as client:
        for text in asked:
            await client.wait(await client.send(text))
    await tab.visit(f"{url}/?session={name}")
    await expect(tab.questions.last).to_be_in_viewport()
    older = tab.button("Load earlier messages")
    await older.scroll_into_view_if_needed()
    oldest = await tab.questions.first.element_handle()
    place = (await oldest.bounding_box())["y"]

    await older.click()

    await expect(tab.questions).to_have_text(asked)
    await expect(tab.page.locator(".run h3")).to_have_text(asked[::-1])
    await expect(tab.scroller).to_be_focused()
    await tab.next_frames()
    assert (await oldest.bounding_box())["y"] == pytest.approx(place, abs=1)

    await tab.button("Edit message").nth(11).click()
    await tab.page.get_by_label("Edited message").fill("Another turn")
    await tab.button("Ask again").click()
    await expect(tab.questions).to_have_text([*asked[:11], "Another turn"])
    await tab.button("Previous version").click()
    await expect(tab.questions).to_have_text(asked)
    await expect(tab.button("Previous version")).to_be_in_viewport()
    await tab.button("Latest").click()
    await expect(tab.questions.last).to_be_in_viewport()
