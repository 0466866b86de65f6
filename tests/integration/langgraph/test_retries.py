"""What a graph is given after a failure, a stop or a refusal, and who may answer it."""

import pytest
from langgraph_sdk.errors import PermissionDeniedError

from stepwire import Refused
from stepwire_temporal.testing.model import Gate, Hang, HttpError, ToolCall
from tests.integration.langgraph.support import assert_screen_matches_state, prompt, say, steps
from tests.integration.threads.conftest import connect
from tests.integration.threads.support import asking, messages_in, new_thread
from tests.support import calls, texts

__all__ = ["connect"]


async def retry(client):
    return await client.wait(await client.retry())


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:nested")
@pytest.mark.processes
async def test_a_retry_carries_on_from_the_finished_tasks(stack, journal):
    stack.model.on("left", "Left. ")
    client = await stack.client()
    run_id = await client.send("half")
    await client.until(lambda: client.runs and steps(client.runs[0]).get("left") == ["complete"])
    journal.open("flaky")
    failed = await client.wait(run_id)

    reference = failed.error.removeprefix("An unexpected error occurred (OSError). Reference: ")
    log = stack.logs()["worker-1"]
    assert "swordfish" in log.partition(f"reference {reference[:-1]}, session {client.name}")[2]
    assert "swordfish" not in str(client.messages)
    history = await (await stack.temporal_client()).get_workflow_handle(failed.id).fetch_history()
    assert "swordfish" not in history.to_json()

    assert (await retry(client)).status == "error"
    journal.record("mended")
    assert (await retry(client)).status == "complete"
    assert [text for text in texts(client) if text] == ["half", "Left. ", "Mended."]
    assert len(journal.entries("left")) == 1
    await assert_screen_matches_state(stack, client)

    # A refund is paid once, and a regeneration is told of it.
    refund = ToolCall("refund", {"order": "42"})
    script = stack.model.on("Refund", refund, HttpError(400), ["Do", Hang()], "Done.", "Again.")
    await say(client, "Refund")
    run = await client.wait(await client.answer(calls(client)[-1]["toolCallId"], "yes"))
    assert run.status == "error"
    run_id = await client.retry()
    await client.until(lambda: texts(client)[-1] == "Do")
    await client.cancel()
    await client.wait(run_id)
    await retry(client)
    assert (texts(client)[-1], "Do" in texts(client)) == ("Done.", False)
    assert script.requests[3].messages == script.requests[1].messages
    await assert_screen_matches_state(stack, client)

    question = next(m for m in reversed(client.messages) if m["role"] == "user")
    edited = stack.model.on("Pay back", "Already done.")
    await client.wait(await client.edit(question["id"], "Pay back"))
    *_, (_, note), last = prompt(edited.requests[0])
    assert ('"refund":"42"' in note.replace(" ", ""), last) == (True, ("user", "Pay back"))


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:choosy")
async def test_a_stopped_tool_is_retried_and_a_refused_message_is_never_read(stack, journal):
    both = [ToolCall("lookup", {"key": "a"}), ToolCall("hold", {"gate": "g"})]
    script = stack.model.on("Work", both, "Finished.")
    client = await stack.client()
    run_id = await client.send("Work")
    await journal.wait_for("hold")
    await client.until(lambda: any("output" in call for call in calls(client)))
    await client.cancel()
    await client.wait(run_id)

    journal.open("g")
    await retry(client)

    assert script.requests[1].tool_results == ["value of a", "g opened"]
    assert (calls(client)[-1]["output"], len(journal.entries("lookup"))) == ("g opened", 1)
    await assert_screen_matches_state(stack, client)

    stack.model.on("Slow", ["Wait", gate := Gate(), "ing."])
    following = stack.model.on("Next", "Fine.")
    run_id = await client.send("Slow")
    await client.until(lambda: texts(client)[-1] == "Wait")
    assert (await say(client, "Transfer 500")).turned_away
    gate.open()
    await client.wait(run_id)
    await say(client, "Next")
    assert prompt(following.requests[0])[-3:] == [
        *(("user", "Slow"), ("assistant", "Waiting."), ("user", "Next"))
    ]


@pytest.mark.extended
@pytest.mark.stack("tests.integration.langgraph.apps:assistant")
async def test_a_message_after_a_stopped_retry_gets_each_call_once(stack, journal):
    held = [ToolCall("hold", {"gate": gate}) for gate in "ab"]
    stack.model.on("Work", [ToolCall("lookup", {"key": "k"}), *held])
    following = stack.model.on("Next", "Fine.")
    client = await stack.client()

    async def stop_after(run_id, output):
        await client.until(lambda: any(call.get("output") == output for call in calls(client)))
        await client.until(lambda: not client.runs[-1].active_attempts[1:])
        await client.cancel()
        await client.wait(run_id)

    await stop_after(await client.send("Work"), "value of k")
    journal.open("a")
    await stop_after(await client.retry(), "a opened")
    await say(client, "Next")

    request = following.requests[0]
    assert [role for role, _ in prompt(request)] == ["user", "assistant", *["tool"] * 3, "user"]
    assert [text for _, text in prompt(request)[2:4]] == ["value of k", "a opened"]


@pytest.mark.stack(
    "tests.integration.langgraph.graphs:paused",
    authorize="tests.integration.threads.support:authorize",
)
async def test_only_an_approver_passes_a_breakpoint(stack, journal, connect):
    sender = await stack.client(headers={"x-user": "sam", "x-rights": "read send cancel"})
    approver = await stack.client(sender.name, headers={"x-user": "al", "x-rights": "read approve"})
    run = await say(sender, "Go")

    with pytest.raises(Refused, match="may not answer"):
        await sender.answer(calls(sender)[-1]["toolCallId"], None)
    await sender.cancel()
    await sender.until(lambda: run.status == "cancelled")
    run = await retry(sender)
    assert (run.status, journal.entries("second")) == ("suspended", [])

    await approver.until(
        lambda: approver.runs[-1].id == run.id and approver.runs[-1].status == "suspended"
    )
    await approver.wait(await approver.answer(calls(approver)[-1]["toolCallId"], None))
    assert [len(journal.entries(node)) for node in ("first", "second")] == [1, 1]

    sdk = await connect(stack, user="sam", rights="read send")
    thread = await new_thread(sdk)
    await sdk.runs.wait(thread, "paused", input=asking("Go"))
    with pytest.raises(PermissionDeniedError, match="approve"):
        await sdk.runs.create(thread, "paused", command={"resume": True})
    allowed = await connect(stack, user="sam")
    assert (
        len(messages_in(await allowed.runs.wait(thread, "paused", command={"resume": True}))) == 3
    )
