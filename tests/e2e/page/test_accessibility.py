import pytest
from playwright.async_api import expect

from stepwire_temporal.testing.model import Cut, Gate, HttpError, Reasoning, Text, ToolCall, Usage
from tests.support import ROOT

pytestmark = pytest.mark.asyncio(loop_scope="session")

AXE = ROOT / "client_js/node_modules/axe-core/axe.min.js"
PHONE = {"viewport": {"width": 320, "height": 640}, "is_mobile": True, "has_touch": True}
RICH = """\
## Title

A [link](http://127.0.0.1/), `code` and aVeryLongWordThatDoesNotFitOnAPhoneHoweverYouHoldIt.

- [x] done
- [ ] [to do](docs/guide.md)

| a | b |
|---|---|
| 1 | 2 |

```python
def refund(order):  # a line that is a good deal wider than the screen of any phone
    return f"{order}", 1
```
"""


async def violations(tab):
    await tab.page.evaluate(AXE.read_text())
    report = await tab.page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")
    return [
        f"{rule['id']}: {node['html']} {node['failureSummary']}"
        for rule in report["violations"]
        for node in rule["nodes"]
    ]


async def fill_with_everything(tab, model):
    model.on("Fail", HttpError(400, "No."))
    calls = [ToolCall("refund", {"order": "A1"}), ToolCall("pick_colour")]
    model.on("Everything", ["x", Cut()], [Reasoning("Hmm."), Text([RICH]), *calls, Usage(9, 9)])
    child = ToolCall("ask_helper", {"task": "Look it all up"})
    calls = [child, ToolCall("jam"), ToolCall("draw", {"side": 40}), ToolCall("look_up")]
    model.on("Parts", calls, ToolCall("final_answer", {"title": "Late", "urgent": True}))
    model.on("Look it all up", ToolCall("look_up"), "Found.")
    await tab.box.fill("Parts")
    await tab.button("Send").click()
    await tab.runs_are("Done")
    await tab.page.get_by_text("Open ask_helper-1").click()
    await expect(tab.page.locator(".child-reply")).to_contain_text("Found.")
    await tab.box.fill("Fail")
    await tab.button("Send").click()
    await tab.runs_are("Done", "Failed")
    await tab.box.fill("Everything")
    await tab.button("Send").click()
    await tab.runs_are("Done", "Failed", "Waiting for you")


async def test_axe_finds_nothing_on_a_desktop_in_light_or_dark(open_tab, model):
    tab = await open_tab(viewport={"width": 1280, "height": 2400}, reduced_motion="reduce")
    assert await violations(tab) == []
    await fill_with_everything(tab, model)
    for scheme in ("light", "dark"):
        await tab.page.emulate_media(color_scheme=scheme)
        assert await violations(tab) == []


@pytest.mark.extended
async def test_a_phone_fits_the_chat_and_opens_the_panels_over_it(open_tab, model):
    tab = await open_tab(**PHONE)
    await fill_with_everything(tab, model)
    for box in (tab.scroller, tab.page.locator("html")):
        assert await box.evaluate("element => element.scrollWidth") <= 320
    assert await violations(tab) == []

    for name in ("Timeline", "Conversations"):
        await tab.button(name).click()
        await expect(tab.page.get_by_role("dialog", name=name)).to_contain_text("Parts")
        assert await violations(tab) == []
        await tab.page.keyboard.press("Escape")
        await expect(tab.button(name)).to_be_focused()
        await expect(tab.button(name)).to_have_attribute("aria-expanded", "false")


async def test_a_screen_reader_hears_a_reply_once_and_less_motion_means_none(tab, model):
    gate = Gate()
    model.on("Speak", [Text("One two three four", 0.03), gate])
    await tab.page.evaluate("""() => {
        window.heard = [];
        const live = "[aria-live], [role=status], [role=alert], [role=log]";
        new MutationObserver((changes) => {
            const regions = changes.map(({ target }) =>
                (target instanceof Element ? target : target.parentElement)?.closest(live));
            for (const region of new Set(regions)) if (region) heard.push(region.textContent);
        }).observe(document.body, { subtree: true, childList: true, characterData: true });
    }""")
    await tab.say("Speak")
    await tab.shows("One two three four")

    assert await tab.page.evaluate("document.getAnimations().length") > 0
    await tab.page.emulate_media(reduced_motion="reduce")
    assert await tab.page.evaluate("document.getAnimations().length") == 0

    gate.open()
    await expect(tab.page.get_by_role("status", name="Progress")).to_contain_text("said")
    assert await tab.page.evaluate("heard") == [
        "The assistant is replying.",
        "The assistant said: One two three four",
    ]


async def test_a_keyboard_alone_can_approve(tab, model):
    model.on("By keyboard", ToolCall("refund", {"order": "K1"}), "Refunded.")
    await tab.page.keyboard.type("By keyboard\n")
    await tab.runs_are("Waiting for you")
    for control in ("Stop with findings", "Approve"):
        await tab.page.keyboard.press("Shift+Tab")
        await expect(tab.button(control)).to_be_focused()
    await tab.page.keyboard.press("Enter")
    await tab.shows("Refunded.")
    await expect(tab.box).to_be_focused()
