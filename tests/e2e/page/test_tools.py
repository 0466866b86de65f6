import json

import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import ToolCall

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_card_shows_progress_and_then_the_result(tab, model, tmp_path):
    file = tmp_path / "result"
    file.touch()
    model.on("Wait", ToolCall("wait_for_file", {"path": str(file)}), "Got it.")
    await tab.say("Wait")
    card = tab.tool("wait_for_file")
    await expect(card.get_by_role("definition")).to_have_text([str(file), "half way"])
    await expect(card).to_contain_text("Running")

    file.write_text("all done")
    await expect(card.get_by_role("definition")).to_have_text([str(file), "all done"])
    await expect(card).to_contain_text("Done")
    await expect(tab.attempts.locator(".step-name")).to_have_text(
        ["model", "wait_for_file", "model"]
    )


async def test_an_approval_and_a_denial_after_a_reload(tab, model):
    calls = [ToolCall("refund", {"order": order}) for order in ("A1", "B\u202e2")]
    script = model.on("Refund", calls, "Settled.")
    await tab.say("Refund")
    await tab.runs_are("Waiting for you")

    await tab.reload()
    first, second = tab.tool("refund").first, tab.tool("refund").last
    await expect(second).to_contain_text(r"B\u202e2")
    await first.get_by_role("button", name="Approve").click()
    await expect(first).to_contain_text("Approved")
    await second.get_by_role("textbox").fill("Too late")
    await second.get_by_role("textbox").press("Enter")

    await tab.shows("Settled.")
    await expect(first).to_contain_text("refunded A1")
    await expect(second).to_contain_text("Denied")
    await expect(second).to_contain_text("Too late")
    assert "Too late" in script.requests[1].tool_results[1]
    await expect(tab.page.get_by_role("link", name="Workflow")).to_have_count(2)


@pytest.mark.extended
async def test_a_call_for_a_role_offers_others_no_choice_and_outlasts_a_message(tab, model):
    model.on("Write it off", ToolCall("write_off"))
    await tab.say("Write it off")
    await tab.runs_are("Waiting for approval")

    await tab.say("How long?")

    await tab.runs_are("Waiting for approval", "Done")
    await expect(tab.tool("write_off")).to_contain_text("Needs approval: manager")
    await expect(tab.button("Approve")).to_have_count(0)


async def test_an_approval_shows_the_arguments_that_run(tab, model):
    arguments = {"account": 1234567890123456789, "notify": "off", "notes": "ok\U000e0041\u200b "}
    script = model.on("Pay", ToolCall("transfer", arguments), "Paid.")
    await tab.say("Pay")
    await expect(tab.tool("transfer").get_by_role("definition")).to_have_text(
        ["1234567890123456789", "false", r'"ok\udb40\udc41\u200b "']
    )

    await tab.button("Approve").click()
    await tab.shows("Paid.")
    await expect(tab.tool("transfer").locator(".outcome")).to_contain_text("1234567890123456789")
    ran_with = json.loads(script.requests[1].tool_results[0])
    assert ran_with == [arguments["account"], None, False, arguments["notes"]]


@pytest.mark.extended
async def test_a_large_input_cannot_be_approved_on_its_preview(tab, model):
    arguments = {"notes": "x " * 30_000, "account": 1234567890123456789}
    model.on("Pay at length", ToolCall("transfer", arguments))
    await tab.page.route("**/api/files/*", lambda route: route.fulfill(status=403, json={}))
    await tab.say("Pay at length")
    await expect(tab.alert).to_be_visible()
    await expect(tab.button("Approve")).to_be_disabled()

    await tab.page.unroute("**/api/files/*")
    await tab.reload()
    await expect(tab.button("Approve")).to_be_enabled()
    await expect(tab.tool("transfer")).to_contain_text("1234567890123456789")


@pytest.mark.extended
async def test_two_tabs_answer_the_time_zone_once(open_tab, model):
    script = model.on("Zone", ToolCall("browser_time_zone"), "Noted.")
    tab = await open_tab(timezone_id="Pacific/Auckland")
    other = await open_tab(beside=tab)
    await tab.say("Zone")
    for each in (tab, other):
        await each.shows("Noted.")
        await each.runs_are("Done")
        await expect(each.alert).to_be_hidden()
    assert [request.tool_results for request in script.requests] == [[], ["Pacific/Auckland"]]


@pytest.mark.extended
async def test_any_other_browser_tool_gets_a_form(tab, model):
    script = model.on("Colour", ToolCall("pick_colour"), "Lovely.")
    await tab.say("Colour")
    await tab.tool("pick_colour").get_by_role("textbox").fill('{"hue": 170}')
    await tab.button("Send answer").click()
    await tab.shows("Lovely.")
    assert json.loads(script.requests[1].tool_results[0]) == {"hue": 170}
