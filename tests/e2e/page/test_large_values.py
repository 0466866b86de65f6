import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import ToolCall
from tests.e2e.page.test_composing import PIXEL

pytestmark = [pytest.mark.extended, pytest.mark.asyncio(loop_scope="session")]


async def test_a_large_picture_and_a_large_result_show_in_another_tab(
    tab, open_tab, model, tmp_path
):
    (file := tmp_path / "result").write_text("start " + "x " * 50_000 + "end")
    model.on("Look closely", ToolCall("wait_for_file", {"path": str(file)}), "Seen.")
    picture = {"name": "big.gif", "mimeType": "image/gif", "buffer": PIXEL + bytes(3_000_000)}
    await tab.page.locator("input[type=file]").set_input_files([picture])
    await tab.say("Look closely")
    await tab.shows("Seen.")

    other = await open_tab(beside=tab)
    shown = other.page.get_by_role("img", name="big.gif")
    await expect(shown).to_have_js_property("naturalWidth", 1)
    card = other.tool("wait_for_file")
    await expect(card).to_contain_text("start x")
    await expect(card).not_to_contain_text("x end")
    await other.button("Show all 101 kB").click()
    await expect(card).to_contain_text("x end")
