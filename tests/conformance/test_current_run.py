"""Each operation of `current_run()`, as an outsider's own workflow uses it."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
from temporalio import activity

from stepwire import ConfigurationError, FencedState, InvalidInput, Refused, RunCancelled
from stepwire_temporal import current_run
from tests.conformance import outsider
from tests.support import ROOT, calls, texts

pytestmark = pytest.mark.stack("tests.conformance.outsider:scripted", in_process=True)


@pytest.fixture(scope="module")
def manual():
    """The examples of the manual's page, which build on one another."""
    page = (ROOT / "docs" / "workflows.md").read_text()
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), names)
    return SimpleNamespace(**names)


@pytest.fixture
async def client(stack):
    return await stack.client()


@pytest.fixture
def play(client):
    """`await play(*bodies)` is one turn, with an activity for each. It gives their results."""

    async def play(*bodies, ask=None, tool=None, status="complete"):
        outsider.script.update(bodies=bodies, tool=tool, results=(results := []))
        run = await client.wait(await (ask or client.send("Go")))
        assert run.status == status, run.error
        return results

    return play


@pytest.fixture
async def stall():
    """`await stall(work)` fails the attempt, whose code then lives on with its steps open.

    That is how a slow worker looks to the retry. It sets `stall.run` and `stall.result`.
    """
    released, tasks = asyncio.Event(), []

    async def live_on(work, has_worked):
        async with current_run() as stall.run, stall.run.step():
            stall.result = await work(stall.run)
            has_worked.set()
            while not released.is_set():
                with suppress(asyncio.CancelledError):
                    await released.wait()

    async def stall(work):
        tasks.append(asyncio.create_task(live_on(work, has_worked := asyncio.Event())))
        await has_worked.wait()
        raise TimeoutError

    yield stall
    released.set()
    await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def own_step():
    async with current_run() as run, run.step(label="own"):
        yield run


def statuses(run):
    return {tries[0].start.label: [each.status for each in tries] for tries in run.steps.values()}


async def outcome_of(work):
    """The result of `work`, or the type of its error."""
    try:
        return await work
    except Exception as error:
        return type(error)


@pytest.mark.extended
async def test_it_reads_its_branch_before_opening_a_step(client, play, manual):
    for text in ("One", "Two"):
        await play(manual.recap, ask=client.send(text))
    await play(manual.recap, ask=client.edit(client.messages[2]["id"], "Deux"))
    await play(manual.recap, ask=client.send("Trois"))
    assert texts(client)[-1] == "So far you asked: ['One', 'Deux']"

    async def read():
        async with current_run() as run:
            session, first = run.session, run.session.branch(run.record)[0]
            return {
                "name": (session.name, run.session_name),
                "branch": [each.id for each in session.branch(first)],
                "first": session.run(first.id) is first and session.run("unknown"),
                "reply": [
                    (part["text"], step_id in first.steps, position < session.position)
                    for part, step_id, position in session.turns(run.record)[first].parts
                    if part["type"] == "text"
                ],
                "prompt": await session.prompt([session.question(run.record)]),
            }

    file = await client.upload(b"Four", "text/plain", "four.txt")
    assert await play(read, ask=client.send([file])) == [
        {
            "name": (client.name, client.name),
            "branch": [run.id for run in client.runs],
            "first": None,
            "reply": [("So far you asked: []", True, True)],
            "prompt": [{"role": "user", "content": "Attached file four.txt (text/plain):\nFour"}],
        }
    ]


async def test_keyed_steps_run_side_by_side_and_belong_to_their_activity(
    stack, client, play, manual
):
    await play(manual.compare, manual.compare)

    assert sorted(texts(client)[-1].split()[::3]) == ["Oslo", "Oslo", "Rome", "Rome"]
    await stack.assert_agreement(client)


async def test_a_step_of_the_whole_run_is_written_once(client, play):
    async def greet():
        async with current_run() as run, run.step(step_id="greeting") as step:
            await step.send("Hello.")
        return step.finished

    assert await play(greet, greet) == [False, True]
    assert texts(client) == ["Go", "Hello."]


async def test_a_step_that_has_ended_has_its_usage(play):
    async def count():
        async with own_step() as run, run.step("counted") as step:
            await step.pipe(["Sunny.", {"type": "finish-step", "usage": {"outputTokens": 3}}])
        return step.usage["outputTokens"]

    assert await play(count) == [3]


async def test_starting_a_step_again_withdraws_it(stack, client, play):
    async def revise():
        async with own_step() as run:
            await (await run.start_step("answer")).send("A first draft.")
            step = await run.start_step("answer")
            await step.send("The final text.")
            await step.end()

    await play(revise)

    assert texts(client) == ["Go", "The final text."]
    assert statuses(client.runs[0])["answer"] == ["superseded", "complete"]
    await stack.assert_agreement(client)


async def test_a_retry_repeats_only_the_steps_that_had_not_ended(client, play):
    async def body():
        attempt = activity.info().attempt
        async with own_step() as run:
            async with run.step("done") as done:
                await done.send(f"Done in {attempt}. ")
            await (await run.start_step("open")).send(f"Open in {attempt}.")
            if attempt == 1:
                raise TimeoutError

    await play(body)

    assert texts(client) == ["Go", "Done in 1. Open in 2."]
    assert statuses(client.runs[0]) == {
        "own": ["superseded", "complete"],
        "done": ["complete"],
        "open": ["superseded", "complete"],
    }


@pytest.mark.extended
async def test_a_retry_finishes_the_step_that_was_saved(client, play, manual, monkeypatch):
    save, saves = FencedState.save, []

    async def save_and_hang(self, changes):
        await save(self, changes)
        saves.append(changes)
        saved.set()
        await asyncio.Future()

    async def body():
        if activity.info().attempt == 1:
            hung.append(asyncio.create_task(manual.quote()))
            await saved.wait()
            raise TimeoutError
        await manual.quote()

    saved, hung = asyncio.Event(), []
    monkeypatch.setattr(FencedState, "save", save_and_hang)
    await play(body)
    await asyncio.gather(*hung, return_exceptions=True)

    assert (texts(client), len(saves)) == (["Go", "That comes to 40 euros."], 1)
    assert statuses(client.runs[0])["quote"] == ["complete"]


@pytest.mark.extended
async def test_only_a_step_that_was_left_open_can_be_finished(client, play):
    ids = []

    async def body():
        async with own_step() as run:
            if ids:
                finished = [await run.finish_step(step_id) for step_id in [*ids, "unknown"]]
                own = await run.start_step("failed")
                return finished, await outcome_of(run.finish_step(own.id))
            left, failed = await run.start_step("left"), await run.start_step("failed")
            await left.pipe(["Kept."])
            await failed.pipe(["Lost."])
            left.abandon()
            ids.extend([left.id, failed.id])
            raise TimeoutError

    assert await play(body) == [([True, False, False], Refused)]
    assert texts(client) == ["Go", "Kept."]


async def test_a_stale_attempts_writes_are_refused(stack, client, play, stall):
    async def begin(run):
        state = await run.state("mine")
        await state.save({("t", "k"): "first"})
        await (step := await run.start_step("answer")).send("Stale. ")
        return state, step

    async def body():
        if activity.info().attempt == 1:
            await stall(begin)
        stale_state, stale_step = stall.result
        async with own_step() as run:
            state = await run.state("mine")
            await (step := await run.start_step("answer")).send("Fresh.")
            await stall.run.refresh()
            late = [
                stale_step.send("Late. "),
                stale_state.save({("t", "k"): "late"}),
                stall.run.state("mine"),
                stall.run.state("other"),
                stall.run.start_step("answer"),
                stall.run.start_step("another"),
                stall.run.finish_step(step.id),
            ]
            return [await outcome_of(write) for write in late], await state.get("t", "k")

    assert await play(body) == [([Refused] * 7, "first")]
    assert texts(client) == ["Go", "Fresh."]
    await stack.assert_agreement(client)


@pytest.mark.extended
async def test_the_ledger_itself_refuses_an_earlier_holder_of_the_state(play):
    held = []

    async def take():
        async with current_run() as run:  # with no step, nothing tells it of the takeover
            held.append(await run.state("mine"))
            saves = [state.save({("t", "k"): number}) for number, state in enumerate(held)]
            refusals = [await outcome_of(save) for save in reversed(saves)]
            return refusals, await run.session.state("mine").get("t", "k")

    await play(take)
    assert await play(take) == [([None, Refused], 1)]


async def test_state_lasts_across_runs_and_changes_all_at_once(client, play, manual):
    async def change():
        async with current_run() as run:
            state = await run.state("mine")
            await state.save({("a", "z"): {"n": 1}, ("b", "gone"): 2})
            await state.save({("a", "y"): [], ("b", "gone"): None})
            wrong = [{"a": 1}, {("claim", ""): 1}, {("a", "\0"): 1}, {("a", "z"): object()}]
            refusals = [await outcome_of(state.save({("a", "y"): 3} | each)) for each in wrong]
            others = await run.session.state("theirs").read("a")
            return refusals, list((await state.read("a", "b")).items()), others

    await play(manual.count_turns)
    await play(manual.count_turns)
    assert texts(client)[1::2] == ["This is turn 1.", "This is turn 2."]
    kept = [(("a", "z"), {"n": 1}), (("a", "y"), [])]
    assert await play(change) == [([InvalidInput] * 4, kept, {})]


@pytest.mark.extended
async def test_notes_outlast_a_retry_and_stay_out_of_the_prompt(client, play):
    many = [f"note {number}" for number in range(45)]

    async def check_access():
        async with current_run() as run:
            await run.note(f"allowed {run.caller} into {run.session_name}", source="access")

    async def body():
        async with current_run() as run, run.step() as step:
            if activity.info().attempt == 1:
                await run.note(*many)
                raise TimeoutError
            return step.messages

    _, prompt = await play(check_access, body)

    run = client.runs[0]
    assert prompt == [{"role": "user", "content": "Go"}]
    assert run.notes[0].endswith(f"into {client.name}")
    assert (run.notes[1:], len(run.work_steps)) == (many, 1)
    assert next(iter(run.steps)).startswith("access:")


@pytest.mark.extended
async def test_a_tool_that_fails_for_good_gives_its_call_an_error(client, play, manual):
    async def call_twice():
        async with current_run() as run, run.step() as step:
            call = {"type": "tool-input-available", "toolName": "divide"}
            return await step.pipe(
                [call | {"toolCallId": f"c{n}", "input": {"by": n}} for n in (0, 4)]
            )

    await play(call_twice, tool=manual.divide)

    failed, done = calls(client)
    assert "ZeroDivisionError" in failed["errorText"]
    assert done["output"] == 25


async def test_only_an_activity_that_asks_works_on_after_a_stop(client, play):
    async def stop():
        async with current_run(after_stop=True) as run, run.step(step_id="stepwire-stop"):
            pass

    async def work():
        async with current_run() as run:
            return await outcome_of(run.step().__aenter__())

    async def sum_up():
        async with current_run(after_stop=True) as run, run.step() as step:
            await step.send("Here is what I found so far.")

    assert await play(stop, work, sum_up, status="cancelled") == [None, RunCancelled, None]
    assert texts(client) == ["Go", "Here is what I found so far."]


async def test_mistakes_are_named(play):
    async def body():
        async with current_run() as run:
            with pytest.raises(ConfigurationError, match=r"inside the block of `run.step\(\)`"):
                await run.start_step("early")
            async with run.step():
                with pytest.raises(ConfigurationError, match="either a key or a step_id"):
                    await run.start_step("a", step_id="b")
            with pytest.raises(ConfigurationError, match="namespace must be a word in lower case"):
                await run.state("graph.records")
            with pytest.raises(ConfigurationError, match="stepwire's own"):
                await run.state("thread")
            with pytest.raises(InvalidInput, match="A note is text"):
                await run.note(7)
            return "checked"

    assert await play(body) == ["checked"]
