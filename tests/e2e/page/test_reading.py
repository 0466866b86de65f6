"""Markdown, and reading it while it grows."""

from uuid import uuid4

import pytest
from playwright.async_api import expect

from stepwire import ClientSession
from stepwire_temporal.testing.model import Gate, Reasoning, Text

pytestmark = pytest.mark.asyncio(loop_scope="session")

HOSTILE = """\
<script>document.title = 'owned'</script>

<img src="/leak" onerror="document.title = 'owned'"> <iframe src="/leak"></iframe>

![secret]({url}/leak?secret=1) ![inline](data:image/svg+xml,<svg/>)

[one](javascript:alert(1)) [two](JaVa&#x53;cript:alert(1)) [three](data:text/html,x)
[four](/api/token) <javascript:alert(1)> [five][ref] [fine]({url}/fine "x\\" onclick=\\"y")

[ref]: vbscript:x

```"><img src=/leak>
</code></pre><script>alert(1)</script>
```

```constructor
x
```
"""

# Each block is one that later text reshapes, or joins to the one before it.
SHIFTY = """\
A heading
---------

1. tight

2. or loose\r
\r
| left | right |
|:-----|------:|
| 1 &lt; 2 | `a` |

> quoted
lazily

```python
def f():

    return "**not bold**"
```

مرحبا بالعالم

Last.
"""


GITHUB = """\
- [x] Read [the guide](docs/guide.md)
- [ ] Keep `<br>` and [x] as they are

| a | b | c | d | e | f | g | Notes |
|---|---|---|---|---|---|---|---|
| one<br>two |{}| A sentence that needs more room than one word has |
""".format("|".join(["an_identifier_that_is_long"] * 6))


async def test_task_lists_line_breaks_relative_links_and_wide_tables(tab, model):
    model.on("As on GitHub", Text([GITHUB]))
    await tab.say("As on GitHub")
    await tab.runs_are("Done")

    items, cells = tab.replies.get_by_role("listitem"), tab.replies.get_by_role("cell")
    await expect(items).to_have_text(
        ["Read the guide (docs/guide.md)", "Keep <br> and [x] as they are"]
    )
    await expect(items.first.get_by_role("img")).to_have_accessible_name("Done")
    await expect(items.last.get_by_role("img")).to_have_accessible_name("To do")
    await expect(tab.replies.get_by_role("link")).to_have_count(0)
    assert await cells.first.inner_text() == "one\ntwo"
    assert (await cells.last.bounding_box())["width"] > 200
    assert await tab.scroller.evaluate("element => element.scrollWidth == element.clientWidth")


async def test_hostile_markdown_stays_text(tab, model, url):
    requests = []
    tab.page.on("request", lambda request: requests.append(request.url))
    model.on("Hostile", Text([HOSTILE.format(url=url)]))
    await tab.say("Hostile")
    await tab.runs_are("Done")

    await expect(tab.replies).to_contain_text("<script>document.title = 'owned'</script>")
    await expect(tab.replies).to_contain_text("</code></pre><script>alert(1)</script>")
    await expect(tab.replies.locator("script, img, iframe, [onerror], [onclick]")).to_have_count(0)
    links = await tab.replies.locator("a").evaluate_all("all => all.map(a => [a.href, a.rel])")
    assert links == [[f"{url}/leak?secret=1", "noreferrer"], [f"{url}/fine", "noreferrer"]]
    await expect(tab.page).to_have_title("Hostile · stepwire")
    assert not [request for request in requests if "leak" in request]


@pytest.mark.extended
async def test_markdown_that_streamed_equals_markdown_that_was_loaded(tab, model):
    gate = Gate()
    late_definition = "\nSee [the guide].\n\nOne.\n\nTwo.\n\n[the guide]: http://127.0.0.1/guide"
    model.on("Shifty", [Reasoning("Hmm."), Text(list(SHIFTY), 0.012), gate, late_definition])
    await tab.say("Shifty")
    await expect(tab.replies).to_contain_text("Last.")
    streamed = await tab.replies.inner_html()
    await tab.reload()
    await expect(tab.replies).to_contain_text("Last.")
    assert await tab.replies.inner_html() == streamed

    reply = tab.replies
    await expect(reply.get_by_role("heading", level=3)).to_have_text("A heading")
    await expect(reply.get_by_role("list")).to_have_count(1)
    await expect(reply.get_by_role("cell")).to_have_text(["1 < 2", "a"])
    await expect(reply.get_by_role("cell").last).to_have_css("text-align", "right")
    await expect(reply.locator("pre .hljs-string")).to_have_text('"**not bold**"')
    await expect(reply.get_by_text("مرحبا")).to_have_css("direction", "rtl")
    await reply.get_by_text("Reasoning").click()
    await expect(reply.get_by_text("Hmm.")).to_be_visible()

    gate.open()
    await expect(reply.get_by_role("link")).to_have_text("the guide")


@pytest.mark.extended
async def test_a_long_answer_is_one_document(open_tab, model):
    code = "".join(f"line {number} {'=' * 90}\n" for number in range(1500))
    lines = f"```\n{code}```\n".splitlines(keepends=True)
    model.on("Long", Text(["".join(lines[at : at + 50]) for at in range(0, len(lines), 50)]))
    tab = await open_tab(permissions=["clipboard-read", "clipboard-write"])
    await tab.say("Long")
    await tab.runs_are("Done")
    await tab.button("Copy code").click()
    await expect(tab.button("Copied")).to_be_visible()
    assert await tab.page.evaluate("navigator.clipboard.readText()") == code


@pytest.mark.extended
async def test_streaming_leaves_the_readers_place_and_selection_alone(tab, model):
    first, second, third = Gate(), Gate(), Gate()
    filler = "A paragraph.\n\n" * 40
    pieces = [f"{filler}Select me", f" and more.\n\n{filler}B", f"\n\n{filler}C", f"\n\n{filler}D"]
    moves = [Text([piece]) for piece in pieces]
    model.on("Scroll", [moves[0], first, moves[1], second, moves[2], third, moves[3]])

    def line(text):
        return tab.replies.get_by_text(text, exact=True)

    async def position_after(gate, text):
        gate.open()
        await expect(line(text)).to_be_attached()
        await tab.next_frames()
        return await tab.scroller.evaluate("element => element.scrollTop")

    await tab.say("Scroll")
    await expect(line("Select me")).to_be_in_viewport()
    await line("Select me").dblclick(position={"x": 10, "y": 10})
    place = await tab.scroller.evaluate("element => element.scrollTop")
    assert await position_after(first, "B") == place
    assert await tab.page.evaluate("getSelection().toString()") == "Select"

    await tab.page.evaluate("getSelection().empty()")
    await tab.scroller.evaluate("element => element.scrollTo(0, 100)")
    assert await position_after(second, "C") == 100

    await tab.button("Latest").click()
    third.open()
    await expect(line("D")).to_be_in_viewport()
    await expect(tab.button("Latest")).to_be_hidden()


@pytest.mark.extended
async def test_earlier_messages_load_above_the_readers_place(tab, model, url):
    model.on("Chatter", [move for _ in range(12) for move in (Reasoning("Hm."), Text("So."))])
    name = uuid4().hex
    async with ClientSession(name, gateway=url) as client:
        for prompt in ["The beginning", *["Chatter"] * 8]:
            await client.wait(await client.send(prompt))
    await tab.visit(f"{url}/?session={name}")
    older = tab.button("Load earlier messages")
    await older.scroll_into_view_if_needed()
    await expect(tab.questions.first).to_have_text("Chatter")
    oldest = await tab.questions.first.element_handle()
    before = await oldest.bounding_box()

    await older.click()
    await expect(tab.questions.first).to_have_text("The beginning")
    await tab.next_frames()
    assert (await oldest.bounding_box())["y"] == pytest.approx(before["y"], abs=1)
