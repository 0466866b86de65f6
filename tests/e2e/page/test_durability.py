"""What the page shows when tabs, networks and models come and go."""

import re

import httpx
import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import Cut, Gate, Hang, HttpError, ToolCall, Usage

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


@pytest.mark.extended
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
    await expect(tab.attempts).to_contain_text(["failed", "1,200 in · 7 out"])
    await expect(tab.attempts.locator("s")).to_have_text(["model attempt 1"])

    link = await tab.page.get_by_role("link", name="Workflow").get_attribute("href")
    await expect(tab.attempts.first.get_by_role("link")).to_have_attribute("href", link)
    async with httpx.AsyncClient(trust_env=False) as http:
        workflow = await http.get(link.replace("/namespaces/", "/api/v1/namespaces/"))
    assert workflow.status_code == 200
    assert link.endswith(workflow.json()["workflowExecutionInfo"]["execution"]["workflowId"])


@pytest.mark.extended
async def test_an_outage_shows_why_and_until_when(tab, model):
    model.on("Limited", HttpError(429, headers={"Retry-After": "200"}))
    await tab.say("Limited")
    await tab.runs_are(re.compile(r"Retrying at \d+:\d\d"))
    reason = tab.scroller.get_by_text("rate limit was reached")
    await expect(reason).to_be_visible()

    await tab.button("Stop").click()
    await tab.runs_are("Stopped")
    await expect(reason).to_be_hidden()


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


@pytest.mark.extended
async def test_a_run_that_fails_before_any_output_says_why_and_can_be_asked_again(tab, model):
    model.on("Break", HttpError(400, "No such model."), "Mended.")
    await tab.say("Break")
    await tab.runs_are("Failed")
    await expect(tab.scroller).to_contain_text("HTTP 400")

    await tab.button("Regenerate").click()
    await tab.shows("Mended.")
    await tab.runs_are("Done")


@pytest.mark.extended
async def test_trying_again_keeps_the_steps_that_finished(tab, open_tab, model):
    refund = ToolCall("refund", {"order": "A1"})
    script = model.on("Pay back", refund, HttpError(400), ["Half a", Hang()], "Refunded.")
    await tab.say("Pay back")
    await tab.button("Approve").click()
    await tab.runs_are("Failed")
    other = await open_tab(beside=tab)
    await expect(other.page.locator(".run-footer button").first).to_have_text("Try again")

    await other.button("Try again").click()
    await tab.shows("Half a")
    await tab.button("Stop").click()
    await tab.button("Continue").click()

    for each in (tab, other):
        await each.shows("Refunded.")
        await each.runs_are("Done")
        await expect(each.tool("refund")).to_contain_text("refunded A1")
        await expect(each.scroller).not_to_contain_text("HTTP 400")
    assert [request.tool_results for request in script.requests[1:]] == [["refunded A1"]] * 3


async def turn_down(tab, status, headers=None):
    refusal = {"status": status, "json": {"error": "Your plan has run out."}, "headers": headers}
    await tab.page.route("**/api/chat", lambda route: route.fulfill(**refusal), times=1)


@pytest.mark.extended
async def test_every_tab_sees_that_a_refused_message_was_not_taken(tab, open_tab, model):
    script = model.on("Transfer 500", "Sent.")
    other = await open_tab(beside=tab)
    await tab.page.clock.install()
    await turn_down(tab, 429, {"Retry-After": "20"})

    await tab.say("Transfer 500")

    await expect(tab.alert).to_contain_text("Not taken. Your plan has run out. You can try again")
    await expect(other.scroller).to_contain_text("Not taken: the server refused it.")
    await expect(tab.button("Try again")).to_be_disabled()
    await tab.page.clock.fast_forward(20_000)
    await tab.button("Try again").click()
    for each in (tab, other):
        await each.shows("Sent.")
        await expect(each.alert).to_be_hidden()
        await expect(each.button("Send again")).to_be_hidden()
    assert str(script.requests[0].messages).count("Transfer 500") == 1


@pytest.mark.extended
async def test_discard_withdraws_a_message_for_every_tab(tab, open_tab, model):
    script = model.on("Never mind", "Fine.")
    other = await open_tab(beside=tab)
    await turn_down(tab, 503, {"Retry-After": "3600"})
    await tab.say("Transfer 900")
    await expect(tab.alert).to_contain_text("Not delivered.")

    await tab.button("Discard").click()

    for each in (tab, other):
        await expect(each.scroller).to_contain_text("Not taken: it was discarded.")
    await other.say("Never mind")
    await tab.shows("Fine.")
    assert "Transfer 900" not in str(script.requests[0].messages)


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
