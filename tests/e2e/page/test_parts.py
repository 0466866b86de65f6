"""What a reply holds besides text and calls: sources, data, images, typed output and summaries."""

import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import ToolCall

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_sources_data_and_typed_output(tab, model):
    ticket = {"title": "<b>Late</b> refund", "urgent": True}
    model.on("File it", ToolCall("look_up"), ToolCall("final_answer", ticket))
    await tab.say("File it")
    await tab.runs_are("Done")

    sources = tab.page.get_by_role("list", name="Sources")
    await expect(sources.get_by_role("listitem")).to_have_text(
        ["Refund policyexample.com", "Terms of sale"]
    )
    await expect(sources.get_by_role("link")).to_have_attribute(
        "href", "https://example.com/refunds"
    )
    for name, values in [
        ("deadline", ["30", "the day of delivery"]),
        ("Output", ["<b>Late</b> refund", "true"]),
    ]:
        card = tab.page.get_by_role("group", name=name, exact=True)
        await expect(card.get_by_role("definition")).to_have_text(values)
    await expect(tab.tool("final_answer")).to_have_count(0)


@pytest.mark.extended
async def test_a_tools_image_is_drawn_whether_the_channel_or_the_ledger_has_it(tab, model):
    model.on("Draw", [ToolCall("draw", {"side": side}) for side in (20, 300)], "Drawn.")
    await tab.say("Draw")
    await tab.runs_are("Done")

    pictures = tab.tool("draw").get_by_role("img", name="image-1.png")
    await expect(pictures.first).to_have_js_property("naturalWidth", 20)
    await expect(pictures.last).to_have_js_property("naturalWidth", 300)
    await expect(tab.replies).not_to_contain_text("base64")


@pytest.mark.extended
async def test_a_mark_shows_where_old_turns_were_summed_up(tab, model):
    model.on("Read it all", *[ToolCall("read_archive")] * 3, "Read.")
    await tab.say("Read it all")
    await tab.shows("Read.")

    mark = tab.page.get_by_role("group").filter(has_text="Earlier messages were summed up")
    await expect(mark).to_have_count(1)
    await mark.locator("summary").click()
    await expect(mark.get_by_text("OK.")).to_be_visible()
