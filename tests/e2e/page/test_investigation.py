import httpx
import pytest
from playwright.async_api import expect

import stepwire
from stepwire_temporal import cost_of
from stepwire_temporal.loop.activities import FINDINGS_REQUEST
from stepwire_temporal.testing.model import Gate, Hang, ToolCall, Usage

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest.mark.extended
async def test_watching_a_child_and_stopping_with_findings(tab, model):
    digging, closing = Gate(), Gate()
    model.on("Investigate", ToolCall("ask_helper", {"task": "Read the logs"}))
    model.on("Read the logs", ["Reading ", digging, "<b>fast</b>", Hang()])
    model.on(FINDINGS_REQUEST + "It is <i>fixed</i>", "The disk.", ["It was the disk.", closing])
    await tab.say("Investigate")
    card = tab.tool("ask_helper")
    await expect(card.locator(".child-progress")).to_contain_text("1 step · model")

    await card.get_by_text("Open ask_helper-1").click()
    words = card.locator(".child-reply .prose")
    await expect(words).to_have_text("Reading")
    digging.open()
    await expect(words).to_have_text("Reading <b>fast</b>")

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
    await expect(card.locator(".status")).to_have_text("Stopped with findings")
    await expect(card).not_to_contain_text("taken effect")
    await expect(tab.page.get_by_text("the reply ended before the model read it")).to_be_visible()


@pytest.mark.extended
async def test_a_child_opens_whole_from_its_card_and_its_steps_have_their_cost(tab, model):
    model.on("Delegate", ToolCall("ask_helper", {"task": "Find the rule"}), ["Found.", Usage(9, 2)])
    calls = [ToolCall("look_up"), ToolCall("jam")]
    model.on("Find the rule", calls, ["It is **30 days**.", Usage(12_000, 300, 2000)])
    await tab.say("Delegate")
    await tab.runs_are("Done")
    await expect(tab.page.locator(".run-summary .usage")).to_contain_text("not counting sub-agents")

    card = tab.tool("ask_helper")
    await card.locator("summary").press("Enter")
    await expect(card.get_by_role("group", name="Tool look_up")).to_contain_text("30 days")
    await expect(card.get_by_role("group", name="Tool jam")).to_contain_text("(KeyError)")
    await expect(card.get_by_role("link", name="Refund policy")).to_be_visible()
    await expect(card.locator(".child-reply strong")).to_have_text("30 days")

    await tab.page.get_by_text("Steps of ask_helper-1").click()
    usage = tab.page.locator(".child .attempt .usage").last
    await expect(usage).to_contain_text("openai/gpt-6-luna")
    await expect(usage).to_contain_text("12,000 in (2,000 cached) · 300 out · $")
    cost = cost_of(stepwire.Usage("openai/gpt-6-luna", 12_000, 300, 2000))
    assert float((await usage.inner_text()).split("$")[1]) == pytest.approx(cost, rel=0.05)


async def test_a_background_child_has_one_state_and_its_report_is_not_the_users(tab, model):
    looking = Gate()
    model.on("Send a scout", ToolCall("scout", {"task": "Look around"}), "Waiting.")
    model.on("Look around", [looking, "All **clear**."])
    card = tab.tool("scout")

    await tab.say("Send a scout")
    await tab.shows("Waiting.")
    await expect(card.locator(".status")).to_have_text(["In the background"])
    await expect(card.get_by_role("definition")).to_have_text(["Look around"])

    looking.open()
    await tab.runs_are("Done")
    await expect(card.locator(".status")).to_have_text(["Done"])
    report = tab.page.get_by_role("article").filter(has_text="All clear.")
    await expect(report.get_by_role("heading")).to_have_text("Report from scout-1")
    await expect(report.locator("strong")).to_have_text("clear")


async def test_only_a_residents_news_is_an_event_even_in_a_callers_name(tab, model, url):
    model.on("Watch the disk", ToolCall("raise_alert", {"text": "Disk 91% full"}), "Watching.")
    parts = [{"type": "text", "text": "Watch the disk"}]
    body = {
        "id": httpx.URL(tab.page.url).params["session"],
        "messages": [{"id": "news-1", "role": "user", "parts": parts}],
    }
    async with httpx.AsyncClient(trust_env=False, timeout=None) as http:
        (await http.post(f"{url}/api/chat", json=body)).raise_for_status()

    await expect(tab.page.locator(".event > *")).to_contain_text(["Event", "Disk 91% full"])
    await expect(tab.questions).to_have_text(["Watch the disk"])
