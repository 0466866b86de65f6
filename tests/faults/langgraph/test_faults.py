"""Whatever happens to the processes, the screen and the graph's state agree."""

import pytest

from stepwire_temporal.testing.model import Gate, Hang, ToolCall
from tests.integration.langgraph.support import (
    accept_any_call_ids,
    assert_screen_matches_state,
    prompt,
    say,
    steps,
)
from tests.support import assert_all_agree, calls, texts


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:steps", workers=0)
@pytest.mark.parametrize(
    ("moment", "text", "attempts"),
    [("before", "Redone. ", ["superseded", "complete"]), ("after", "Done. ", ["complete"])],
)
async def test_a_kill_on_either_side_of_a_save(stack, journal, moment, text, attempts):
    stack.model.on("first", "Done. ", "Redone. ")
    stack.model.on("second", "The end.")
    await stack.add_worker(env={"TEST_DIE_AT_SAVE": moment})
    client = await stack.client()
    run_id = await client.send("Go")
    await journal.wait_for("first")
    await stack.add_worker()

    run = await client.wait(run_id)

    assert texts(client) == ["Go", f"{text}The end."]
    assert steps(run) == {
        "graph": ["superseded", "complete"],
        "first": attempts,
        "second": ["complete"],
    }
    await assert_screen_matches_state(stack, client)


@pytest.mark.stack("tests.integration.langgraph.apps:nested")
async def test_a_kill_among_parallel_nodes_of_a_subgraph_redoes_only_the_unfinished(
    stack, stock, journal
):
    stack.model.on("left", "Left. ")
    stack.model.on("right", ["Wrong", Hang()], "Right. ")
    stack.model.on("join", "Joined.")
    client = await stack.client()
    run_id = await client.send("parallel")
    await client.until(
        lambda: "Wrong" in texts(client)[-1] and steps(client.runs[0]).get("left") == ["complete"]
    )

    await stack.worker.restart()
    await client.wait(run_id)

    assert texts(client) == ["parallel", "Left. Right. Joined."]
    assert [len(journal.entries(node)) for node in ("left", "right", "join")] == [1, 2, 1]
    await assert_screen_matches_state(stack, client)
    await assert_all_agree(stack, client, await stock(stack, client.name))


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:steps", workers=0)
async def test_a_worker_that_has_lost_temporal_gives_way_to_the_retry(stack, journal):
    first = stack.model.on("first", ["Stale ", Hang()], ["Fresh", gate := Gate(), ". "])
    stack.model.on("second", "The end.")
    line = await stack.proxy(f"http://{stack.temporal.address}")
    await stack.add_worker(env={"TEMPORAL_ADDRESS": line.url.removeprefix("http://")})
    client = await stack.client()
    run_id = await client.send("Go")
    await client.until(lambda: "Stale" in texts(client)[-1])

    await line.cut(refuse=True)
    await stack.add_worker()
    await first.requests[0].wait_for_disconnect()
    gate.open()
    await client.wait(run_id)

    assert texts(client) == ["Go", "Fresh. The end."]
    assert (len(first.requests), len(journal.entries("second"))) == (2, 1)
    await assert_screen_matches_state(stack, client)


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:nested")
async def test_two_interrupts_in_one_node_survive_every_process_restarting(stack, journal):
    client = await stack.client()
    run = await say(client, "questions")
    await client.answer(calls(client)[0]["toolCallId"], "Ada")
    await journal.wait_for("named")

    await stack.worker.restart()  # the answer is delivered a second time
    journal.open("named")
    await client.wait(run.id)
    assert [call["input"]["value"] for call in calls(client)] == ["Name?", "Age?"]

    processes = (stack.temporal, stack.relay, stack.gateway, stack.worker)
    for process in processes:
        await process.kill()
    for process in processes:
        await process.start()
    await client.wait(await client.answer(calls(client)[1]["toolCallId"], 36))

    assert texts(client) == ["questions", "Ada is 36."]
    await assert_screen_matches_state(stack, client)


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:assistant")
async def test_stop_keeps_what_was_shown_for_the_next_turn(stack, journal):
    story = stack.model.on("Tell", ["Once upon", Hang()])
    stack.model.on("Work", [ToolCall("lookup", {"key": "a"}), ToolCall("hold", {"gate": "g"})])
    following = stack.model.on("Go on", "Done.")
    client = await stack.client()

    told = await client.send("Tell")
    await client.until(lambda: texts(client)[-1] == "Once upon")
    await client.cancel()
    await story.requests[0].wait_for_disconnect()
    assert (await client.wait(told)).status == "cancelled"

    worked = await client.send("Work")
    await journal.wait_for("hold")
    await client.until(lambda: any("output" in call for call in calls(client)))
    await client.cancel()
    await journal.wait_for("hold cancelled")
    assert (await client.wait(worked)).status == "cancelled"

    await stack.worker.kill()
    unheard = await client.send("Hello?")
    await client.cancel()
    await client.wait(unheard)
    await stack.worker.start()

    assert (await say(client, "Go on")).status == "complete"
    assert prompt(following.requests[0]) == [
        ("user", "Tell"),
        ("assistant", "Once upon"),
        ("user", "Work"),
        ("assistant", None),
        ("tool", "value of a"),
        ("tool", f"Error: {calls(client)[1]['errorText']}"),
        ("user", "Hello?"),
        ("user", "Go on"),
    ]
    await assert_screen_matches_state(stack, client)


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:nested")
async def test_a_failed_or_stopped_subgraph_keeps_its_finished_work(stack, journal):
    stack.model.on("first", "So far so good.")
    in_a_thread = stack.model.on("blocking", ["On and ", gate := Gate(), "on ", Hang()])
    client = await stack.client()

    run = await say(client, "fail")
    assert run.status == "error"
    assert run.error.startswith("An unexpected error occurred (RuntimeError). Reference: ")
    assert [len(journal.entries(node)) for node in ("first", "fail")] == [1, 3]

    run_id = await client.send("blocking")
    await client.until(lambda: texts(client)[-1] == "On and ")
    await client.cancel()
    await client.wait(run_id)
    gate.open()  # a thread can be stopped only when its next token comes
    await in_a_thread.requests[0].wait_for_disconnect()

    await say(client, "Next")
    assert texts(client) == ["fail", "So far so good.", "blocking", "On and ", "Next", "OK."]
    await assert_screen_matches_state(stack, client)


@pytest.mark.stack("tests.integration.langgraph.apps:nested")
@pytest.mark.extended
async def test_a_steer_is_read_once_and_equal_ids_stay_apart_across_kills(
    stack, journal, monkeypatch
):
    accept_any_call_ids(monkeypatch)
    stack.model.on("Work", [ToolCall("hold", {"gate": gate}, id="x") for gate in "ab"])
    steered = stack.model.on("In French", ["Wrong", Hang()], "Oui.")
    client = await stack.client()
    run_id = await client.send("Work")
    await journal.wait_for("hold", 2)
    await client.steer("In French")

    await stack.worker.restart()
    journal.open("b")
    await client.until(lambda: any("output" in call for call in calls(client)))
    journal.open("a")
    await client.until(lambda: texts(client)[-1] == "Wrong")
    await stack.worker.restart()
    run = await client.wait(run_id)

    assert [call["output"] for call in calls(client)] == ["a opened", "b opened"]
    assert (texts(client), run.unread_steers) == (["Work", "", "In French", "Oui."], [])
    assert steered.requests[1].messages == steered.requests[0].messages
    await assert_screen_matches_state(stack, client)
