import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import Hang

pytestmark = [pytest.mark.extended, pytest.mark.asyncio(loop_scope="session")]


async def test_an_app_without_controls_offers_only_queue_and_stop(tab, model):
    async def without_controls(route):
        grant = await (await route.fetch()).json()
        assert grant["capabilities"] == {"steer": True, "stop": True}
        await route.fulfill(json=grant | {"capabilities": {"steer": False, "stop": False}})

    model.on("Ramble", ["Well", Hang()])
    await tab.page.route("**/api/token*", without_controls)
    await tab.reload()
    await tab.say("Ramble")
    await tab.shows("Well")

    await tab.box.fill("More")

    await expect(tab.button("Queue")).to_be_enabled()
    await expect(tab.button("Steer")).to_be_hidden()
    await expect(tab.button("Stop with findings")).to_be_hidden()
    await tab.button("Stop").click()
    await tab.runs_are("Stopped")
