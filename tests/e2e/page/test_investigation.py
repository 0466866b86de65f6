import pytest
from playwright.async_api import expect

from stepwire_temporal.loop.activities import FINDINGS_REQUEST
from stepwire_temporal.testing.model import Gate, Hang, ToolCall

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_watching_a_child_and_stopping_with_findings(tab, model):
    digging, closing = Gate(), Gate()
    model.on("Investigate", ToolCall("ask_helper", {"task": "Read the logs"}))
    model.on("Read the logs", ["Reading ", digging, "<b>fast</b>", Hang()])
    model.on(FINDINGS_REQUEST + "It is <i>fixed</i>", "The disk.", ["It was the disk.", closing])
    await tab.say("Investigate")
    card = tab.tool("ask_helper")
    await expect(card.locator(".child-progress")).to_contain_text("1 step · model")

    await tab.page.get_by_text("Watch ask_helper-1").click()
    words = tab.page.locator(".child-text")
    await expect(words).to_have_text(["Read the logs", "Reading"])
    digging.open()
    await expect(words.last).to_have_text("Reading <b>fast</b>")

    await tab.button("Stop with findings").click()
    await tab.page.get_by_role("textbox", name="Reason to stop").fill("It is <i>fixed</i>")
    await tab.button("Stop and sum up").click()
    await tab.shows("It was the disk.")
    await tab.runs_are("Summing up")
    await tab.box.fill("Too late")
    await tab.button("Steer").click()
    await expect(tab.page.get_by_text("the model reads it at its next step")).to_be_visible()
    closing.open()
    await tab.runs_are("Stopped")

    await tab.reload()
    notice = tab.page.locator(".stop-notice")
    await expect(notice).to_have_text("Told to stop by anonymous: It is <i>fixed</i>")
    await expect(card).to_contain_text("Stopped with findings")
    await expect(tab.page.get_by_text("the reply ended before the model read it")).to_be_visible()


async def test_a_childs_report_is_not_shown_as_the_users(tab, model):
    model.on("Send a scout", ToolCall("scout", {"task": "Look around"}), "Waiting.")
    model.on("Look around", "All clear.")

    await tab.say("Send a scout")
    await tab.runs_are("Done")

    report = tab.page.get_by_role("article").filter(has_text="All clear.")
    await expect(report.get_by_role("heading")).to_have_text("Report")
