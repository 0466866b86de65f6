"""Sub-agents and background tools."""

import asyncio

import pytest

from stepwire.wire.codec import encode
from stepwire.wire.events import Answer
from stepwire.wire.identity import child_run_id
from stepwire_temporal.loop.children import supervisor_id
from stepwire_temporal.testing.model import Gate, Hang, ToolCall, Usage
from tests.integration.investigations.support import (
    APP,
    REFUND,
    cards,
    ended,
    give,
    hold,
    on_stop,
    post,
    report,
    said_by_users,
)
from tests.support import calls, history_events, texts

pytestmark = pytest.mark.stack(f"{APP}:agent")

LOOKUP = ToolCall("lookup", {"key": "k"})


async def statuses_of_children(stack, client):
    async def status(card):
        child = await stack.client(card["session"])
        return (await child.wait(child_run_id(child.name))).status

    return await asyncio.gather(*map(status, cards(client)))


@pytest.mark.extended
async def test_outcomes_that_a_cancelled_run_never_read_reach_the_next_run_once(stack, journal):
    started = [give("start", "Dig"), give("start", "Sift")]
    stack.model.on("Go", started, ["Thinking", Hang()])
    stack.model.on("Dig", hold("dig"), "Gold.")
    stack.model.on("Sift", hold("never"))
    client = await stack.client()
    run_id = await client.send("Go")
    await client.until(lambda: "Thinking" in texts(client))
    journal.open("dig")
    await client.until(lambda: cards(client)[0]["status"] == "complete")
    await client.cancel()
    await ended(client, run_id)
    reports = [report("start-1", "Gold."), report("start-2", "It was cancelled.")]
    heard, later = stack.model.on(reports[-1], "Rich."), stack.model.on("Thanks", "Welcome.")

    await client.wait(await client.send("Well?"))
    await client.wait(await client.regenerate())
    await client.wait(await client.send("Thanks"))

    assert [said_by_users(each) for each in heard.requests] == [["Go", "Well?", *reports]] * 2
    assert said_by_users(later.requests[0]) == ["Go", "Well?", *reports, "Thanks"]
    await stack.assert_agreement(client)


@pytest.mark.extended
async def test_a_message_sent_before_the_reply_began_gets_the_cancelled_runs_report(stack):
    gate = Gate()
    stack.model.on("Go", [gate, give("start", "Dig")], ["Thinking", Hang()])
    stack.model.on("Dig", hold("never"))
    heard = stack.model.on(report("start-1", "It was cancelled."), "Pity.")
    client = await stack.client()
    first = await client.send("Go")
    await gate.reached()
    second = await client.send("And?")
    gate.open()
    await client.until(lambda: "Thinking" in texts(client))

    await client.cancel(first)
    await client.wait(second)

    assert len(heard.requests) == 1


@pytest.mark.extended
async def test_the_reply_to_a_report_can_be_regenerated_again_and_again(stack, journal):
    stack.model.on("Go", give("start", "Dig"), "Waiting.")
    stack.model.on("Dig", hold("dig"), "Gold.")
    stack.model.on(report("start-1", "Gold."), "First.", "Second.", "Third.")
    client = await stack.client()
    run_id = await client.send("Go")
    await client.until(lambda: "Waiting." in texts(client))
    journal.open("dig")
    await client.wait(run_id)

    for _ in range(2):
        await client.wait(await client.regenerate(client.messages[-1]["id"]))

    assert texts(client) == ["Go", "Waiting.", report("start-1", "Gold."), "Third."]


@pytest.mark.extended
async def test_a_report_counts_as_given_after_a_fork_has_renamed_it(stack, journal):
    stack.model.on("Go", give("start", "Dig"), "Waiting.")
    stack.model.on("Dig", hold("dig"), "Gold.")
    last = stack.model.on(report("start-1", "Gold."), ToolCall("locate"), "In Oslo.")
    client = await stack.client()
    run_id = await client.send("Go")
    await client.until(lambda: "Waiting." in texts(client))
    journal.open("dig")
    run = await client.wait(run_id)

    # As the stock useChat answers a browser tool.
    call_id = calls(client)[-1]["toolCallId"]
    fork = encode(
        Answer(
            event_id="answer",
            message_id="fork",
            run_id=run_id,
            call_id=call_id,
            decision="result",
            value="Oslo",
            fork=True,
        )
    )
    fork.data["forkSeed"] = {"messages": [{"codecMessageId": f"copy-{d.key}"} for d in run.drafts]}
    await client._feed.send([fork])
    await post(stack, "chat", sessionName=client.name, inputEventId="answer")
    await client.until(lambda: run.end)

    assert run.drafts[1].key.startswith("copy-child-")
    assert run.status == "complete"
    assert said_by_users(last.requests[-1]) == ["Go", report("start-1", "Gold.")]


async def test_a_parent_steers_one_child_and_stops_another(stack, journal):
    gate = Gate()
    steer = ToolCall("steer_child", {"child": "start-1", "message": "Go deeper"})
    stop = ToolCall("stop_child", {"child": "start-2", "reason": "No need"})
    unknown = ToolCall("stop_child", {"child": "nobody", "reason": "No need"})
    started = [give("start", "Dig"), give("start", "Sift")]
    stack.model.on("Go", started, [gate, steer, stop, unknown], "Waiting.")
    stack.model.on("Dig", hold("dig"))
    stack.model.on("Sift", hold("never"))
    stack.model.on("Go deeper", "Oil.")
    on_stop(stack, "No need", "Only sand.")
    client = await stack.client()
    run_id = await client.send("Go")
    await journal.wait_for("hold", 2)
    gate.open()

    stopped = report("start-2", "It was stopped. No need\n\nOnly sand.")
    await client.until(lambda: stopped in texts(client))
    journal.open("dig")
    await client.wait(run_id)

    assert report("start-1", "Oil.") in texts(client)
    assert [card["status"] for card in cards(client)] == ["complete", "stopped"]
    assert calls(client)[-1]["errorText"].endswith("This run has: start-1, start-2.")


async def test_a_steer_for_a_background_tool_is_refused(stack, journal):
    gate = Gate()
    steer = ToolCall("steer_child", {"child": "scan-1", "message": "Go deeper"})
    stack.model.on("Go", ToolCall("scan", {"gate": "scan"}), [gate, steer], "Waiting.")
    client = await stack.client()
    run_id = await client.send("Go")
    await journal.wait_for("hold")
    gate.open()

    await client.until(lambda: "Waiting." in texts(client))
    journal.open("scan")
    await client.wait(run_id)

    assert calls(client)[-1]["errorText"].endswith("has no model to read a steer.")


@pytest.mark.extended
async def test_budgets_stop_children_with_findings_and_fan_out_is_bounded(stack):
    budgets = {"few_steps": "steps", "few_tokens": "tokens", "little_time": "time"}
    tasks = [give(tool, part) for tool, part in budgets.items()]
    parent = stack.model.on("Go", [*tasks, give("ask", "A fourth")], "Thanks.")
    steps = stack.model.on("steps", LOOKUP)
    tokens = stack.model.on("tokens", [LOOKUP, Usage(30, 10)])
    stack.model.on("time", hold("never"))
    for part in budgets.values():
        on_stop(stack, f"Its budget of {part} is spent.", f"Out of {part}.")
    client = await stack.client()

    await client.wait(await client.send("Go"))

    *results, fourth = parent.requests[1].tool_results
    assert [result.splitlines()[-1] for result in results] == [
        f"Out of {part}." for part in budgets.values()
    ]
    assert (len(steps.requests), len(tokens.requests)) == (2, 3)
    assert fourth.startswith("Error: Too many children")


async def test_no_ending_of_a_parent_leaves_an_orphan(stack):
    temporal = await stack.temporal_client()

    async def end(how, *moves):
        digging = stack.model.on(f"Dig for {how}", ["Digging", Hang()])
        stack.model.on(how, give("start", f"Dig for {how}"), *moves)
        client = await stack.client()
        run_id = await client.send(how)
        request = await digging.wait_for_request()
        if how == "suspended":
            await client.wait(run_id)
        else:
            await client.until(lambda: "Waiting." in texts(client))
        handle = temporal.get_workflow_handle(run_id)
        await (handle.terminate() if how == "terminated" else client.cancel())
        await request.wait_for_disconnect()
        assert await statuses_of_children(stack, client) == ["cancelled"]
        supervisor = await history_events(stack, supervisor_id(cards(client)[0]["session"]))
        assert supervisor[-1] == "WORKFLOW_EXECUTION_COMPLETED"

    await asyncio.gather(
        end("terminated", "Waiting."), end("idle", "Waiting."), end("suspended", REFUND)
    )


@pytest.mark.extended
async def test_a_parent_hears_of_a_child_or_a_supervisor_that_is_terminated(stack, journal):
    parent = stack.model.on("Go", [give("ask", "Dig"), give("ask", "Dig")], "Oh dear.")
    stack.model.on("Dig", hold("never"))
    temporal, client = await stack.temporal_client(), await stack.client()
    run_id = await client.send("Go")
    await journal.wait_for("hold", 2)
    first, second = (card["session"] for card in cards(client))

    await temporal.get_workflow_handle(child_run_id(first)).terminate()
    await temporal.get_workflow_handle(supervisor_id(second)).terminate()
    await client.wait(run_id)

    of_child, of_supervisor = parent.requests[1].tool_results
    assert of_child == "Error: It failed: The workflow was terminated."
    # A supervisor's end cancels its child, and the parent may hear of either first.
    assert of_supervisor in ("Error: It failed: Its workflow is gone.", "It was cancelled.")
    assert await statuses_of_children(stack, client) == ["error", "cancelled"]


@pytest.mark.extended
@pytest.mark.processes
async def test_tools_and_children_run_on_the_task_queue_that_they_name(stack, journal):
    far = [ToolCall("far_lookup", {"key": "tool"}), give("ask_far", "Dig")]
    stack.model.on("Go", [*far, ToolCall("lookup", {"key": "near"})], "Done.")
    stack.model.on("Dig", ToolCall("lookup", {"key": "child"}), "Gold.")
    client = await stack.client()
    run_id = await client.send("Go")
    await journal.wait_for("lookup")

    stack.task_queue = f"routed-{journal.directory.name}"
    await stack.add_worker()
    await client.wait(run_id)

    pids = {entry["key"]: entry["pid"] for entry in journal.entries("lookup")}
    assert pids["tool"] == pids["child"] != pids["near"]
