"""Cold processes read only the end of a long session, and the rest when something needs it."""

from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import chain

import httpx
import pytest

from stepwire import Caller
from stepwire.fold import window
from stepwire.ledger.turns import Turns
from stepwire.sessions.feeds import idle_feeds, windowed_feed
from stepwire.sessions.feeds.runtime import Runtime, ambient_runtime
from stepwire_temporal import Agent, Reject, Sessions
from stepwire_temporal.runs.usage import UsageLog, tokens_used
from tests.integration.ledger.support import until_saved, write_turns
from tests.integration.prompts.test_never_stuck import Provider, dig, essay, summaries, turn
from tests.support import eventually, texts

TURNS = 30


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(window, "_TURNS_PER_SNAPSHOT", 2)


@pytest.fixture
def texts_read(monkeypatch):
    """The data of each message that any process reads from the ledger."""
    found, read = [], Turns.read

    def watched(*arguments, **options):
        page = read(*arguments, **options)
        found.extend(message.data for message in page.messages)
        return page

    monkeypatch.setattr(Turns, "read", watched)
    return found


async def restart(stack, client):
    await until_saved(stack, client)
    for process in (stack.worker, stack.gateway):
        await process.stop()
        await process.start()


@pytest.mark.extended
async def test_a_cold_stack_needs_the_first_turns_only_for_what_names_them(start_stack, texts_read):
    model = Provider()
    agent = Agent(model, "Be brief.", [dig], prompt_tokens=2000)
    stack = await start_stack(agent)
    name = stack.session_name()
    call = {"toolCallId": "c1", "toolName": "dig"}
    called = [{"type": "tool-input-available", "input": {}} | call]
    await write_turns(stack.settings, name, 1, extra=called)
    await write_turns(stack.settings, name, TURNS, first=1, padding=" word" * 100)
    client = await stack.client(name)
    first_run = client.runs[0]
    await turn(client, essay("Rivers"))
    await turn(client, "Go on.")
    assert summaries(client)
    warm_prompt = model.taken[-1]

    await restart(stack, client)
    texts_read.clear()
    run = await turn(client, "Call dig 1")

    assert model.taken[-2][: len(warm_prompt)] == warm_prompt
    assert len(run.transcript.calls) == 1 and "c1" not in run.transcript.calls
    assert "Go on." in texts_read and "Question 5" not in texts_read
    async with httpx.AsyncClient(base_url=stack.gateway.url) as http:
        repeat = await http.post("/api/chat", json={"sessionName": name, "inputEventId": "event-0"})
    assert repeat.json()["runId"] == first_run.id
    async with Sessions(agent) as sessions:
        [listed] = (await sessions.list(owner="ada")).sessions
    assert listed.title == "Question 0"

    await restart(stack, client)
    await client.wait(await client.edit("question-2", "Another question"))

    asked = [message["content"] for message in model.taken[-1] if message["role"] == "user"]
    assert asked == ["Question 0", "Question 1", "Another question"]


@pytest.mark.extended
async def test_older_turns_are_screened_before_a_prompt_takes_them_in(start_stack):
    model, screened = Provider(), []

    def moderate(run, message):
        screened.append(message.text)
        if message.text == "Question 11":
            raise Reject("No.")

    stack = await start_stack(Agent(model, on_input=moderate))
    name = stack.session_name()
    await write_turns(stack.settings, name, 10)
    await turn(client := await stack.client(name), "Go on.")
    assert screened == ["Go on."]  # the others were answered before the app had the hook

    await write_turns(stack.settings, name, 10, first=10)
    await eventually(lambda: texts(client)[-1] == "Answer 19")
    await restart(stack, client)
    await turn(client, "And now?")

    asked = {message["content"] for message in model.taken[-1]}
    assert [n for n in range(20) if f"Question {n}" not in asked] == [11]


@pytest.mark.extended
async def test_a_refusal_that_reaches_back_past_a_summary_holds_on_a_cold_worker(start_stack):
    model = Provider()
    stack = await start_stack(Agent(model, prompt_tokens=2000))
    name = stack.session_name()
    await write_turns(stack.settings, name, TURNS, padding=" word" * 100)
    client = await stack.client(name)
    for text in ("Apples", "Bees"):
        await turn(client, text)

    model.refuses = lambda prompt: "Summary" in prompt
    for text in ("Cats", "Dogs"):
        await restart(stack, client)
        await turn(client, text)
    refusals, warm_prompt = len(model.refused), model.taken[-1]
    await restart(stack, client)
    await turn(client, "Eels")

    assert len(model.refused) == refusals > 0
    assert model.taken[-1][: len(warm_prompt)] == warm_prompt


async def test_trim_and_jobs_still_have_every_turn(start_stack):
    model, given = Provider(), []

    def trim(messages, limit):
        given.append(messages)
        return messages[-1:]

    agent = Agent(model, prompt_tokens=50, trim=trim)
    stack = await start_stack(agent)
    agent = replace(agent, task_queue=stack.task_queue)
    name, ada = stack.session_name(), Caller("ada")
    await write_turns(stack.settings, name, TURNS)

    async with Sessions(agent) as sessions:
        run_id = await sessions.send(name, "Question 0", caller=ada, message_id="question-0")
        assert texts(await sessions.wait(name, run_id)) == ["Answer 0"]
    async with Sessions(agent) as sessions:
        await sessions.wait(name, await sessions.send(name, "And now?", caller=ada))
        assert len((await sessions.export(name, ada))["messages"]) == 2 * TURNS + 2

    assert [len(messages) for messages in given] == [2 * TURNS + 1]


@pytest.fixture
async def runtime(start_stack, monkeypatch):
    monkeypatch.setattr(idle_feeds, "_SWEEP_SECONDS", 0.02)
    runtime = Runtime((await start_stack()).settings)
    yield runtime
    await runtime.close()


async def test_idle_feeds_are_bounded_by_bytes_though_they_grow_while_idle(runtime, monkeypatch):
    monkeypatch.setattr(idle_feeds, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(idle_feeds, "_MAX_BYTES", 150_000)
    names = ["oldest", "older", "newest"]
    for name in names:
        async with runtime.feed(name):
            pass
    assert [feed.name for feed in runtime.feeds] == names

    for name in names:
        await write_turns(runtime.settings, name, 1, padding="x" * 40_000)

    await eventually(lambda: [feed.name for feed in runtime.feeds] == names[1:])


@pytest.mark.extended
async def test_a_feed_that_has_outgrown_its_use_gives_way_to_a_short_one(runtime, monkeypatch):
    monkeypatch.setattr(windowed_feed, "_SPARE_BYTES", 100_000)
    async with runtime.feed("chat", about=()) as feed:
        await write_turns(runtime.settings, "chat", TURNS)
        await feed.refresh()
        assert len(feed.conversation.runs) == TURNS

    await eventually(lambda: not runtime.feeds)

    async with runtime.feed("chat", about=()) as feed:
        assert len(feed.conversation.runs) < 6


async def cold_session(start_stack, agent):
    """A long session whose end is all that the worker needs, since the rest is summed up."""
    stack = await start_stack(agent)
    name = stack.session_name()
    await write_turns(stack.settings, name, TURNS, padding=" word" * 100)
    client = await stack.client(name)
    for text in ("Apples", "Bees"):
        await turn(client, text)
    await restart(stack, client)
    return stack, client


@pytest.mark.extended
async def test_a_steer_that_comes_as_a_filter_blocks_the_reply_is_still_answered(start_stack):
    class Filtered(Provider):
        async def stream(self, request):
            if "Taboo" in str(request.messages) and "Sorry" not in str(request.messages):
                await client.steer("Sorry")
                async with ambient_runtime.get().feed(client.name, about=()) as feed:
                    await feed.refresh()
                yield {"type": "start-step"}
                yield {"type": "finish", "finishReason": "content-filter"}
            else:
                async for chunk in super().stream(request):
                    yield chunk

    model = Filtered()
    _, client = await cold_session(start_stack, Agent(model, prompt_tokens=2000))

    await turn(client, "Taboo")

    assert "Sorry" in str(model.taken[-1])


@pytest.mark.extended
async def test_a_call_that_counted_nothing_is_estimated_from_the_last(start_stack, texts_read):
    stack, client = await cold_session(start_stack, Agent(Provider(), prompt_tokens=2000))
    before, run = client.runs[-1], await turn(client, "Cats")
    await until_saved(stack, client)
    texts_read.clear()

    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback((cold := Runtime(stack.settings)).close)
        feed = await cleanup.enter_async_context(cold.feed(client.name, about=()))
        record = feed.conversation.runs_by_id[run.id]
        [[attempt]] = record.steps.values()
        attempt.end = None  # as if its worker had died
        usage = await UsageLog(feed, record).estimate_silent(attempt, was_killed=True)

    counted = tokens_used(chain(*before.steps.values()))
    assert counted < usage.input_tokens < counted + 20
    assert "Question 5" not in texts_read
