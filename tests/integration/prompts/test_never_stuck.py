"""Whatever a conversation holds, the next plain message is answered."""

import asyncio
import base64
import io
import random
import re
from datetime import timedelta
from string import ascii_letters

import pillow_heif
import pytest
from PIL import Image as Picture

from stepwire import Caller, Media
from stepwire.fold.order import text_of
from stepwire.sessions.agent import loading
from stepwire_temporal import Agent, Budget, Image, Model, ModelError, adapter_app, subagent, tool
from stepwire_temporal.models.errors import PromptTooLong, RequestRefused
from stepwire_temporal.prompts.trimming import fit
from stepwire_temporal.testing.model import HttpError, ModelRequest
from tests.support import ROOT, assert_all_agree, eventually, texts

pillow_heif.register_heif_opener()

MANUAL = {}
for source in re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/long-conversations.md").read_text(), re.S
):
    exec(source, MANUAL)
left_out = MANUAL["left_out"]


class Provider(Model):
    """A strict model with a window and a count of its own. `Call NAME N` makes N calls in turn."""

    def __init__(self, window=10**6, bytes_per_token=4, claimed=None):
        self.window, self.bytes_per_token = window, bytes_per_token
        self.context_tokens = claimed or window
        self.refuses = lambda prompt: False
        self.blocks = lambda prompt: False
        self.before_summary = asyncio.sleep
        self.taken, self.refused, self.summed_up = [], [], []
        self.calls = 0

    async def stream(self, request):
        messages = request.messages
        assert ModelRequest({"messages": messages}, {}, 0).history_fault(strict=True) is None
        tokens = int(len("".join(map(text_of, messages))) / self.bytes_per_token)
        if tokens > self.window:
            self.refused.append(messages)
            raise PromptTooLong()
        if self.refuses(str(messages)):
            self.refused.append(messages)
            raise RequestRefused("The model provider refused the request (HTTP 400)")
        if self.blocks(str(messages)):
            yield {"type": "finish", "finishReason": "content-filter"}
            return
        question = next(text_of(m) for m in reversed(messages) if m["role"] == "user")
        if question.startswith("<conversation>"):
            await self.before_summary(0)
            self.summed_up.append(question)
            self.summary_options = request.options
            yield f"Summary {len(self.summed_up)}."
        else:
            self.taken.append(messages)
            yield self._reply(question, request)
        yield {"type": "finish-step", "usage": {"inputTokens": tokens, "outputTokens": 1}}
        yield {"type": "finish"}

    def _reply(self, question, request):
        match question.split():
            case ["Call", name, times] if self.calls < int(times):
                self.calls += 1
                call = {"toolCallId": f"c{self.calls}", "toolName": name}
                task = {"task": "Call dig 9"} if name == "helper" else {}
                return {"type": "tool-input-available", **call, "input": task}
        return "OK."

    @property
    def prompt(self):
        return str(self.taken[-1])


@tool
def dig() -> str:
    """Give a long result."""
    return "soil " * 300


@tool
def chart() -> dict:
    """Give an image."""
    return {"chart": Image(picture("PNG", (3000, 30)))}


def picture(format, size=(32, 32)):
    Picture.new("RGB", size, "red").save(file := io.BytesIO(), format)
    return file.getvalue()


def images(messages):
    items = (i for m in messages if isinstance(m["content"], list) for i in m["content"])
    urls = (item["image_url"]["url"] for item in items if item["type"] == "image_url")
    opened = (Picture.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls)
    return [(each.format, each.size) for each in opened]


def summaries(client):
    parts = (part for message in client.messages for part in message["parts"])
    return [part["data"]["text"] for part in parts if part["type"] == "data-compaction"]


@pytest.fixture
def chat(start_stack):
    async def start(model, **options):
        stack = await start_stack(Agent(model, "Be brief.", [dig, chart], **options))
        return await stack.client()

    return start


async def turn(client, content, status="complete"):
    run = await client.wait(await client.send(content))
    assert run.status == status, run.error
    return run


def essay(topic):
    return f"{topic} " + "word " * 300


@pytest.mark.extended
async def test_a_summary_is_made_once_and_follows_branches(chat):
    model, billed = Provider(), {}

    def bill(run, usage):
        billed[usage.key] = usage.input_tokens

    client = await chat(model, prompt_tokens=2000, on_usage=bill)
    for topic in ("Apples", "Bees", "Cats"):
        await turn(client, essay(topic))

    run = await turn(client, essay("Dogs"))

    (request,) = model.summed_up
    assert "Apples" in request and "Cats" in request and "Dogs" not in request
    assert "Summary 1." in model.prompt and "Apples" not in model.prompt
    assert (summaries(client), left_out(client)) == (["Summary 1."], [])
    ends = {tries[0].start.label: tries[0].end for tries in run.steps.values()}
    assert ends["compaction"].usage["inputTokens"] == len(request) // 4
    await eventually(lambda: len(billed) == 5)
    assert len(request) // 4 in billed.values()

    await client.wait(await client.regenerate(run.id))
    await turn(client, "Thanks.")
    assert len(model.summed_up) == 1 and "Summary 1." in model.prompt

    for topic in ("Eels", "Figs", "Gnus"):
        await turn(client, essay(topic))
    assert "Summary 1." in model.summed_up[1] and "Apples" not in model.summed_up[1]
    assert "Summary 2." in model.prompt and "Summary 1." not in model.prompt

    await client.wait(await client.edit(client.messages[2]["id"], "Wasps"))
    assert "Apples" in model.prompt and "Summary" not in model.prompt

    await client.delete()
    await turn(client, "Afresh")
    assert [message["content"] for message in model.taken[-1]] == ["Be brief.", "Afresh"]


async def test_a_summary_can_be_stopped_and_can_fail(chat):
    model, began = Provider(), asyncio.Event()
    client = await chat(model, prompt_tokens=1200)
    for topic in ("Apples", "Bees"):
        await turn(client, essay(topic))

    async def hang(_):
        began.set()
        await asyncio.Event().wait()

    model.before_summary = hang
    run_id = await client.send(essay("Cats"))
    await began.wait()
    await client.cancel(run_id)
    run = await client.wait(run_id)
    assert [tries[-1].status for tries in run.steps.values()] == ["cancelled"] * 2

    async def fail(_):
        raise ModelError("Overloaded")

    model.before_summary = fail
    run = await turn(client, "Call dig 1")
    labels = [tries[0].start.label for tries in run.steps.values()]
    assert labels == ["model", "compaction", "dig", "model"]
    assert "Earlier messages were left out" in model.prompt
    assert left_out(client) == [
        "Part of the conversation was left out: it is too long for the model."
    ]

    model.before_summary = asyncio.sleep
    await turn(client, "Thanks.")
    assert summaries(client) and "left out" not in model.prompt


@pytest.mark.extended
async def test_only_a_silent_summary_is_given_up_on(chat):
    class Slow(Provider):
        async def stream(self, request):
            async for chunk in super().stream(request):
                for _ in range(12 if chunk == "Summary 1." else 0):
                    await asyncio.sleep(0.1)  # in all, longer than the limit
                    yield "."
                yield chunk

    model = Slow()
    options = {"prompt_tokens": 1400, "silence_timeout": timedelta(seconds=1)}
    client = await chat(model, model_options={"max_tokens": 5, "stop": ["."]}, **options)
    for topic in ("Apples", "Bees"):
        await turn(client, essay(topic))

    model.before_summary = lambda _: asyncio.Event().wait()
    trimmed = await turn(client, essay("Cats"))
    model.before_summary = asyncio.sleep
    compacted = await turn(client, "Thanks.")

    def statuses(run):
        return [attempt.status for tries in run.steps.values() for attempt in tries]

    assert statuses(trimmed) == ["superseded", "complete", "failed"]
    assert statuses(compacted) == ["complete"] * 2
    assert model.summary_options == {"max_tokens": 232}


@pytest.mark.extended
async def test_a_long_run_keeps_its_question_and_pays_for_its_summaries(start_stack):
    child, parent = Provider(), Provider()
    digger = Agent(child, tools=[dig], prompt_tokens=1500)
    helper = subagent(digger, name="helper", description="Digs.", budget=Budget(tokens=3000))
    client = await (await start_stack(Agent(parent, tools=[helper]))).client()

    await turn(client, "Call helper 1")

    def tokens(prompts):
        return sum(len("".join(map(text_of, messages))) // 4 for messages in prompts)

    *working, findings = child.taken
    assert "told to stop" in findings[-1]["content"]
    assert "Summary" in working[-1][0]["content"] and working[-1][2]["content"] == "Call dig 9"
    assert tokens(working) < 3000 < tokens(working) + len("".join(child.summed_up)) // 4


@pytest.mark.extended
async def test_a_call_that_waits_is_kept_out_of_the_summary(start_stack):
    @tool(approval=True, approver="manager")
    def refund() -> str:
        """Pay money back."""
        return "Refunded."

    def authorize(request, session):
        return Caller("bo", roles=["manager"])

    model = Provider()
    agent = Agent(model, tools=[refund], prompt_tokens=1500, authorize=authorize)
    client = await (await start_stack(agent)).client()
    run = await turn(client, "Call refund 1", "suspended")
    for topic in ("Apples", "Bees", "Cats"):
        await turn(client, essay(topic))
    assert "Summary 1." in model.prompt and "Waiting: " in model.prompt

    await client.approve("c1")
    await client.until(lambda: run.end)

    results = [each["content"] for each in model.taken[-1] if each["role"] == "tool"]
    assert (run.status, results, len(model.summed_up)) == ("complete", ["Refunded."], 1)


@pytest.mark.extended
async def test_four_tables_of_figures(chat):
    model = Provider(window=128_000, bytes_per_token=1.2)
    client, rng = await chat(model), random.Random(1)

    for _ in range(4):
        await turn(client, ",".join(f"{rng.uniform(0, 10_000):.2f}" for _ in range(5700)))
    await turn(client, "Thanks.")

    assert (model.refused, summaries(client)) == ([], ["Summary 1."])


async def test_a_window_is_learned_from_a_refusal_that_gives_no_counts(chat):
    model = Provider(window=1000, claimed=128_000)
    client = await chat(model)

    for topic in ("Apples", "Bees", "Cats", "Dogs", "Eels"):
        await turn(client, essay(topic))

    assert len(model.refused) == 1
    assert summaries(client) and "Eels" in model.prompt


@pytest.mark.extended
async def test_the_providers_counts_prevent_a_refusal(chat):
    model = Provider(window=5000, bytes_per_token=1)
    client = await chat(model)

    for topic in ("Apples", "Bees", "Cats", "Dogs"):
        await turn(client, essay(topic) * 2)

    assert (model.refused, bool(summaries(client))) == ([], True)


async def test_instructions_that_can_never_fit_fail_at_once(start_stack):
    model = Provider(window=100)
    client = await (await start_stack(Agent(model, "Be brief. " * 100))).client()

    run = await turn(client, "Hi", "error")

    assert "too long" in run.error and len(model.refused) == 1


async def test_files_are_converted_once_and_what_is_left_out_is_told_once(chat, monkeypatch):
    converted = []
    convert = loading.convert
    monkeypatch.setattr(loading, "convert", lambda *given: converted.append(1) or convert(*given))
    model = Provider()
    model.media = Media(images=2)
    client = await chat(model)
    files = {
        "menu.csv": ("Crème brûlée;4 €".encode("cp1252"), "application/vnd.ms-excel"),
        "query.sql": ("SELECT 'é';".encode("utf-16"), "application/octet-stream"),
        "photo.heic": (picture("HEIF"), "image/heic"),
        "really-a.jpg": (picture("JPEG", (9, 9)), "image/png"),
        "data.bin": (bytes(range(256)), "text/plain"),
    }

    await turn(client, [await client.upload(*file, name) for name, file in files.items()])
    await turn(client, "Thanks.")

    told = "data.bin was left out: it is not text, an image or a PDF."
    assert "Crème brûlée;4 €" in model.prompt and "SELECT 'é';" in text_of(model.taken[-1][1])
    assert images(model.taken[-1]) == [("JPEG", (32, 32)), ("JPEG", (9, 9))]
    assert "data.bin is left out" in model.prompt and "image/png" not in model.prompt
    assert (left_out(client), len(converted)) == ([told], 5)

    await turn(client, "Call chart 1")

    assert images(model.taken[-1]) == [("JPEG", (9, 9)), ("PNG", (2000, 20))]
    assert left_out(client)[1:] == [
        "photo.heic was left out: a prompt holds only the newest 2 images."
    ]


@pytest.mark.extended
async def test_refused_content_is_left_out_from_then_on(chat):
    model = Provider()
    client = await chat(model)
    await turn(client, [await client.upload(picture("PNG"), "image/png", "good.png")])

    model.refuses = lambda prompt: "image/gif" in prompt or "Poison" in prompt
    await turn(client, [await client.upload(picture("GIF"), "image/gif", "bad.gif")])
    assert left_out(client) == ["bad.gif was left out: the model's provider refused it."]

    await turn(client, "Poison", "error")
    await turn(client, "Next")
    assert "Some earlier messages were left out" in left_out(client)[-1]

    refusals = len(model.refused)
    await turn(client, "Later")
    assert len(model.refused) == refusals
    assert images(model.taken[-1]) == [("PNG", (32, 32))]
    assert "bad.gif is left out" in model.prompt and "Next" in model.prompt

    model.refuses = lambda prompt: "soil" in prompt
    await turn(client, "Call dig 1", "error")
    await turn(client, "Well?")
    assert "these tools ran, and that was not undone: dig." in model.prompt

    model.blocks = lambda prompt: "Taboo" in prompt
    assert (await turn(client, "Taboo")).finish_reason == "content-filter"
    await turn(client, "Sorry")
    assert texts(client)[-2:] == ["Sorry", "OK."] and "Later" in model.prompt


@pytest.mark.extended
async def test_a_file_has_one_notice_though_the_reason_changes(chat):
    model = Provider()
    model.media = Media(types=())
    client = await chat(model)
    await turn(client, [await client.upload(picture("PNG"), "image/png", "a.png")])

    model.media = Media(images=0)
    await turn(client, "And now?")

    assert "only the newest 0 images" in model.prompt
    assert left_out(client) == ["a.png was left out: the model takes no images."]


@pytest.mark.extended
async def test_an_answered_turn_that_is_refused_for_no_given_reason(chat):
    model = Provider()
    client = await chat(model)
    for text in ("Apples", "Bees"):
        await turn(client, text)

    model.refuses = lambda prompt: "Bees" in prompt  # as after a change of policy
    for text in ("Cats", "Dogs"):
        await turn(client, text)
    refusals = len(model.refused)
    await turn(client, "Eels")

    assert len(model.refused) == refusals and "Bees" not in model.prompt
    assert all(text in model.prompt for text in ("Apples", "Cats", "Dogs"))


@pytest.mark.extended
@pytest.mark.parametrize("faults", [1, 3])
async def test_a_passing_refusal_costs_no_history(chat, faults):
    model = Provider()
    client = await chat(model)
    for text in ("Apples", "Bees"):
        await turn(client, text)

    model.refuses = lambda prompt: len(model.refused) < faults
    await turn(client, "Cats")
    assert ("Apples" in model.prompt, len(left_out(client))) == (faults == 1, int(faults > 1))
    await turn(client, "Dogs")

    assert all(text in model.prompt for text in ("Apples", "Bees", "Cats"))


@pytest.mark.extended
async def test_the_examples_of_the_manual(start_stack):
    client = await (await start_stack(adapter_app(MANUAL["Chat"](), name="chat"))).client()
    await turn(client, [await client.upload(b"%PDF-1.7", "application/pdf", "a.pdf")])
    recent = MANUAL["recent"]
    prompt = [{"role": "user", "content": f"{letter} " * 1500} for letter in ascii_letters]

    trimmed = await fit(prompt, recent.prompt_tokens, recent.trim)

    assert texts(client)[-1] == "I was given 2 messages."
    assert left_out(client) == ["a.pdf was left out: the model takes no PDFs."]
    kept = [each["content"][0] for each in trimmed if each["role"] == "user"]
    assert kept == ["a", *ascii_letters[-20:]]


@pytest.mark.stack("tests.apps.agents:agent")
async def test_every_viewer_follows_a_summary_and_an_overflow(stack, stock):
    stack.model.strict = True
    client = await stack.client()
    watcher = await stock(stack, client.name)
    for topic in ("Apples", "Bees", "Cats", "Dogs"):
        await turn(client, essay(topic))
    said = "The maximum context length is 1600 tokens. Your messages resulted in 2000 tokens."
    overflow = HttpError(400, said, code="context_length_exceeded")
    script = stack.model.on("Thanks.", overflow, "Welcome.")

    await turn(client, "Thanks.")

    assert summaries(client) == [stack.model.requests[-1].messages[1]["content"].partition("\n")[2]]
    assert len(script.requests) == 2 and texts(client)[-1] == "Welcome."
    await assert_all_agree(stack, client, watcher)


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.graphs:assistant")
async def test_a_graph_gets_converted_files_too(stack):
    client = await stack.client()
    files = {"photo.heic": picture("HEIF"), "data.bin": bytes(range(256))}

    await turn(client, [await client.upload(each, "image/heic", n) for n, each in files.items()])

    assert images(stack.model.requests[-1].messages) == [("JPEG", (32, 32))]
    assert left_out(client) == ["data.bin was left out: it is not text, an image or a PDF."]
