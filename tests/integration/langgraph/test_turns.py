"""Graphs with no fault: what they show, and what they remember."""

import pytest

from stepwire.fold.parts import INTERRUPTED
from stepwire_temporal.testing.model import Finish, ToolCall
from tests.integration.langgraph.support import (
    assert_screen_matches_state,
    checkpoint_rows,
    prompt,
    saved_values,
    say,
    steps,
    stored,
)
from tests.support import assert_all_agree, calls, states, texts


@pytest.mark.stack("tests.integration.langgraph.graphs:assistant")
async def test_a_prebuilt_agent_runs_unmodified(stack, stock):
    both = [ToolCall("lookup", {"key": "a"}), ToolCall("lookup", {"key": "huge"})]
    stack.model.on("Look", ["One moment. ", *both], "Found them.")
    again = stack.model.on("Again", ["No.", Finish("length")])
    client = await stack.client()
    watcher = await stock(stack, client.name)

    run = await say(client, "Look")
    rows = await checkpoint_rows(stack, client)
    cut_off = await say(client, "Again")

    assert run.status == "complete"
    assert (run.finish_reason, cut_off.finish_reason) == ("stop", "length")
    assert texts(client) == ["Look", "One moment. Found them.", "Again", "No."]
    assert [step[0].start.label for step in run.steps.values()] == [
        *("graph", "model", "tools", "tools", "model")
    ]
    assert calls(client)[0]["output"] == "value of a"
    assert await client.load(calls(client)[1]["output"]) == "x" * 100_000
    assert again.requests[0].messages[3]["content"] == "x" * 100_000
    # Only the latest checkpoint is kept whole.
    assert 0 < await checkpoint_rows(stack, client) <= rows
    await assert_screen_matches_state(stack, client)
    await assert_all_agree(stack, client, watcher)

    stack.model.on("Refund", ToolCall("refund", {"order": "42"}), "Done.")
    run = await say(client, "Refund")
    assert (run.status, calls(client)[-1]["input"]) == ("suspended", {"value": {"refund": "42"}})
    await client.wait(await client.answer(calls(client)[-1]["toolCallId"], "yes"))
    assert (run.status, calls(client)[-2]["output"]) == ("complete", "refunded")
    await assert_screen_matches_state(stack, client)

    edited = stack.model.on("Once more", "Yes.", "Yes, again.")
    await client.wait(await client.edit(client.messages[2]["id"], "Once more"))
    await client.wait(await client.regenerate())
    assert texts(client) == ["Look", "One moment. Found them.", "Once more", "Yes, again."]
    assert edited.requests[0].messages == edited.requests[1].messages
    await assert_screen_matches_state(stack, client)

    await client.delete()
    assert not [
        row
        for row in await stored(stack, lambda records: records.in_session(client.name))
        if row.kind.startswith("graph.")
    ]


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:nested")
async def test_subgraphs_show_what_they_write_and_ask_their_questions(stack, journal):
    for word in ("left", "right", "join", "classify", "draft"):
        stack.model.on(word, f"The {word}. ")
    client = await stack.client()

    run = await say(client, "parallel")
    assert texts(client)[-1] in (
        "The left. The right. The join. ",
        "The right. The left. The join. ",
    )
    assert steps(run) == {name: ["complete"] for name in ("graph", "left", "right", "join")}

    run = await say(client, "rephrase")
    assert texts(client)[-1] == "THE DRAFT. "
    assert steps(run)["rephrase"] == ["superseded", "complete"]

    run = await say(client, "together")
    cards = {call["input"]["value"]: call["toolCallId"] for call in calls(client)}
    await client.answer(cards["B?"], "b")
    assert (await client.wait(run.id)).status == "suspended"
    await client.wait(await client.answer(cards["A?"], None))
    assert "A? None." in texts(client)[-1] and "B? b." in texts(client)[-1]
    await assert_screen_matches_state(stack, client)

    run = await say(client, "questions")
    await client.wait(await client.answer(calls(client)[-1]["toolCallId"], error="No."))
    assert (run.status, journal.entries("named")) == ("cancelled", [])

    # A new message passes over an interrupt, and over the tool call that raised it.
    stack.model.on("Refund", ToolCall("refund", {"order": "42"}))
    following = stack.model.on("Never mind", "Fine.")
    run = await say(client, "Refund")
    assert (await say(client, "Never mind")).status == "complete"
    assert (run.status, states(client)[-2:]) == ("cancelled", ["output-error"] * 2)
    assert [role for role, _ in prompt(following.requests[0])[-4:]] == [
        *("user", "assistant", "tool", "user")
    ]
    await assert_screen_matches_state(stack, client)


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.graphs:notes")
async def test_a_threads_store_keeps_its_order_and_times_and_outlasts_a_rewind(stack, journal):
    client = await stack.client()
    for letter in "abcdef":
        await say(client, letter)

    await client.wait(await client.regenerate())

    assert texts(client)[-2:] == ["f", "abcdef"]
    *_, before, after = (entry["times"] for entry in journal.entries("remembered"))
    assert after[:5] == before


@pytest.mark.stack("tests.integration.langgraph.graphs:assistant")
async def test_a_stopped_tool_is_interrupted_and_its_own_agent_stays_private(stack, journal):
    stack.model.on("Go", ToolCall("consult", {"question": "Inner"}))
    stack.model.on("Inner", ["Private. ", ToolCall("hold", {"gate": "never"})])
    following = stack.model.on("Next", "Fine.")
    client = await stack.client()
    run_id = await client.send("Go")
    await journal.wait_for("hold")

    await client.cancel()
    run = await client.wait(run_id)
    await say(client, "Next")

    assert "consult: model" in steps(run)
    assert prompt(following.requests[0]) == [
        ("user", "Go"),
        ("assistant", None),
        ("tool", f"Error: {INTERRUPTED}"),
        ("user", "Next"),
    ]


@pytest.mark.stack("tests.integration.langgraph.graphs:counter")
async def test_each_branch_has_its_own_state(stack):
    client = await stack.client()
    for text in ("One", "Two", "Three"):
        await say(client, text)
    original = client.messages[-1]["id"]

    await client.wait(await client.edit(client.messages[2]["id"], "Second"))
    assert texts(client) == ["One", "Turn 1", "Second", "Turn 2"]
    await assert_screen_matches_state(stack, client)

    await client.wait(await client.regenerate())
    await client.wait(await client.edit(client.messages[0]["id"], "Anew"))
    assert texts(client) == ["Anew", "Turn 1"]

    client.select(original)
    await say(client, "Four")
    assert (await saved_values(stack, client))["turns"] == 4
    await assert_screen_matches_state(stack, client)


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:rewindable")
async def test_with_keep_history_the_threads_store_is_rewound_too(stack, journal):
    client = await stack.client()
    for letter in "abc":
        await say(client, letter)
    await client.wait(await client.regenerate())
    assert texts(client)[-2:] == ["c", "ab"]
