"""What the page shows when tabs, networks and models come and go."""

import httpx
import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import Cut, Gate, Hang, HttpError, Usage

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_reload_and_a_second_tab_join_in_mid_stream(tab, open_tab, model):
    gate = Gate()
    script = model.on("Count", ["One, two, ", gate, "three."])
    await tab.say("Count")
    await tab.shows("One, two,")

    await tab.reload()
    other = await open_tab(beside=tab)
    for each in (tab, other):
        await each.shows("One, two,")
        await each.runs_are("Working")

    gate.open()
    await other.say("Thanks")
    for each in (tab, other):
        await each.shows("One, two, three.", "OK.")
        await expect(each.questions).to_have_text(["Count", "Thanks"])
        await each.runs_are("Done", "Done")
    assert len(script.requests) == 1


async def test_offline_and_back(tab, open_tab, model):
    gate = Gate()
    model.on("Tunnel", ["Before, ", gate, "and after."])
    await tab.say("Tunnel")
    await tab.shows("Before,")
    online = await open_tab()
    await online.visit(tab.page.url)

    await tab.page.context.set_offline(True)
    await expect(tab.connection).to_have_text("Reconnecting")
    gate.open()
    await online.runs_are("Done")
    await tab.say("Typed offline")
    await expect(tab.questions).to_have_text(["Tunnel", "Typed offline"])
    await tab.shows("Before,")

    await tab.page.context.set_offline(False)
    await expect(tab.connection).to_have_text("Live")
    for each in (tab, online):
        await each.shows("Before, and after.", "OK.")


async def test_a_retry_replaces_the_text_and_the_timeline_keeps_both_attempts(tab, model):
    failing, finishing = Gate(), Gate()
    model.on("Retry", ["Doomed words", failing, Cut()], ["Good words", finishing, Usage(1200, 7)])
    await tab.say("Retry")
    await tab.shows("Doomed words")
    failing.open()
    await tab.shows("Good words")
    finishing.open()
    await tab.runs_are("Done")

    await tab.reload()
    await tab.shows("Good words")
    await expect(tab.attempts).to_contain_text(["superseded", "1,200 in · 7 out"])
    await expect(tab.attempts.locator("s")).to_have_text(["model attempt 1"])

    link = await tab.page.get_by_role("link", name="Workflow").get_attribute("href")
    await expect(tab.attempts.first.get_by_role("link")).to_have_attribute("href", link)
    async with httpx.AsyncClient(trust_env=False) as http:
        workflow = await http.get(link.replace("/namespaces/", "/api/v1/namespaces/"))
    assert workflow.status_code == 200
    assert link.endswith(workflow.json()["workflowExecutionInfo"]["execution"]["workflowId"])


async def test_stop_from_the_other_tab(tab, open_tab, model):
    script = model.on("Ramble", ["On and on", Hang()])
    other = await open_tab(beside=tab)
    await tab.say("Ramble")
    await other.shows("On and on")

    await other.button("Stop").click()
    await script.requests[0].wait_for_disconnect()
    for each in (tab, other):
        await each.runs_are("Stopped")
        await each.shows("On and on")
        await expect(each.button("Stop")).to_be_hidden()
    await expect(other.box).to_be_focused()


async def test_a_run_that_fails_before_any_output_says_why_and_can_be_asked_again(tab, model):
    model.on("Break", HttpError(400, "No such model."), "Mended.")
    await tab.say("Break")
    await tab.runs_are("Failed")
    await expect(tab.scroller).to_contain_text("HTTP 400")

    await tab.button("Regenerate").click()
    await tab.shows("Mended.")
    await tab.runs_are("Done")


async def test_a_message_that_the_gateway_turns_down_can_be_sent_again(tab):
    refusal = {"error": "Your plan has run out."}
    await tab.page.route("**/api/chat", lambda route: route.fulfill(status=403, json=refusal))
    await tab.say("Hello")
    await expect(tab.alert).to_have_text("Not delivered. Your plan has run out.")

    await tab.page.unroute("**/api/chat")
    await tab.button("Try again").click()
    await tab.shows("OK.")
    await expect(tab.questions).to_have_text(["Hello"])
    await expect(tab.alert).to_be_hidden()


async def test_a_message_on_its_way_survives_leaving_the_conversation(tab, model):
    script = model.on("Parting words", "Heard.")
    await tab.page.context.set_offline(True)
    await expect(tab.connection).to_have_text("Reconnecting")
    await tab.say("Parting words")
    await tab.button("New conversation").click()
    await tab.page.context.set_offline(False)

    await script.wait_for_request()
    await tab.page.go_back()
    await tab.shows("Heard.")


async def test_a_deleted_conversation_leaves_no_title_behind(tab, url):
    await tab.say("My secret")
    await tab.runs_are("Done")
    name = await tab.page.evaluate("Object.keys(localStorage)[0].split('/').at(-1)")

    async with httpx.AsyncClient(trust_env=False) as http:
        deleted = await http.delete(f"{url}/api/session", params={"sessionName": name})

    assert deleted.is_success
    await expect(tab.page).to_have_title("New conversation · stepwire")
    assert "My secret" not in await tab.page.evaluate("JSON.stringify(localStorage)")
