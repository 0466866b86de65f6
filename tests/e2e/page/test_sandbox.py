import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import ToolCall

pytestmark = [pytest.mark.extended, pytest.mark.asyncio(loop_scope="session")]


async def test_the_timeline_shows_what_the_sandbox_allowed_and_denied(tab, model):
    model.on("Sleep", ToolCall("shell", {"command": "sleep 100"}), "It was too slow.")
    await tab.say("Sleep")
    await tab.runs_are("Done")

    await expect(tab.page.locator(".decision.allowed")).to_contain_text("allowed a command for")
    await expect(tab.page.locator(".decision.denied")).to_have_text(
        "Sandbox denied going on: limits.seconds is 0.2"
    )
    await expect(tab.attempts.locator(".step-name")).to_have_text(["model", "shell", "model"])
