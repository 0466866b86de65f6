"""The `useChat` transport, under the AI SDK's own `Chat` class."""

import pytest
import pytest_asyncio

from stepwire_temporal.testing.model import Cut, Gate, Hang, HttpError, Reasoning, ToolCall
from tests.support import calls, texts

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(loop_scope="module")
async def client(connect):
    opened = await connect()
    await opened.openChat()
    return opened


async def chat_shows(client, *expected, status="ready"):
    state = await client.until(
        lambda state: (texts(state["chat"]), state["chat"]["status"]) == (list(expected), status)
    )
    return state["chat"]


async def test_a_superseded_attempt_is_dropped_while_still_streaming(stack, client):
    failure, finish = Gate(), Gate()
    stack.model.on(
        "Look",
        [Reasoning("Hm"), "Checking. ", ToolCall("lookup", {"key": "k"})],
        ["Wrong", failure, Cut()],
        ["Right", finish, " answer"],
    )
    await client.tellChat("sendMessage", {"text": "Look"})
    await chat_shows(client, "Look", "Checking. Wrong", status="streaming")

    failure.open()
    await chat_shows(client, "Look", "Checking. Right", status="streaming")
    finish.open()
    chat = await chat_shows(client, "Look", "Checking. Right answer")

    state = await client.state()
    assert state["chunks"].count("reset-step") == 1
    assert state["toolCalls"] == []
    assert calls(chat)[0]["output"] == "value of k"
    for ours, theirs in zip(state["messages"], chat["messages"], strict=True):
        assert ours["id"] == theirs["id"]
        assert [part["type"] for part in ours["parts"]] == [
            part["type"] for part in theirs["parts"]
        ]


async def test_stop_works_between_model_calls(stack, client, shared_journal):
    script = stack.model.on("Wait", ToolCall("hold", {"gate": "never"}))
    await client.tellChat("sendMessage", {"text": "Wait"})
    await client.until(lambda state: any("output" in call for call in calls(state["chat"])))

    await client.tellChat("stop")

    assert (await client.rests("cancelled"))["chat"]["status"] == "ready"
    await shared_journal.wait_for("hold cancelled")
    assert len(script.requests) == 1


async def test_stop_works_before_the_run_has_started(stack, client):
    stack.model.on("Early", Hang())
    await stack.worker.freeze()
    try:
        await client.tellChat("sendMessage", {"text": "Early"})
        await client.shows("Early")
        await client.tellChat("stop")
        await client.until(lambda state: state["requests"].count("POST") == 2)
    finally:
        await stack.worker.thaw()

    await client.rests("cancelled")


@pytest.mark.parametrize(("approved", "ending"), [(True, "available"), (False, "denied")])
async def test_an_approval_after_a_reload_continues_the_message(
    stack, client, connect, approved, ending
):
    stack.model.on("Refund", ToolCall("refund", {"order": "7"}), "Settled.")
    await client.tellChat("sendMessage", {"text": "Refund"})
    (call,) = calls(await chat_shows(client, "Refund", ""))
    reloaded = await connect(client.name)
    await reloaded.openChat()
    answer = {"id": call["approval"]["id"], "approved": approved}

    await reloaded.tellChat("addToolApprovalResponse", answer)

    (call,) = calls(await chat_shows(reloaded, "Refund", "Settled."))
    assert call["state"] == f"output-{ending}"
    await client.rests("complete")
    await client.tellChat("addToolApprovalResponse", answer | {"approved": not approved})
    chat = await chat_shows(client, "Refund", "", status="error")
    assert "already decided" in chat["error"]["message"]


async def test_a_browser_tool_is_answered_in_place(stack, client):
    script = stack.model.on("Where?", ToolCall("locate"), "In Oslo.")
    await client.tellChat("sendMessage", {"text": "Where?"})
    await chat_shows(client, "Where?", "")
    (call,) = (await client.state())["toolCalls"]

    result = {"tool": "locate", "toolCallId": call["toolCallId"], "output": "Oslo"}
    await client.tellChat("addToolOutput", result)

    await chat_shows(client, "Where?", "In Oslo.")
    assert script.requests[-1].tool_results == ["Oslo"]
    assert len((await client.rests("complete"))["toolCalls"]) == 1


@pytest.mark.extended
async def test_a_failure_is_shown_and_regenerate_and_edit_follow(stack, client):
    stack.model.on("Try", HttpError(400, "No such model."), "One", "Two")
    await client.tellChat("sendMessage", {"text": "Try"})
    chat = await chat_shows(client, "Try", status="error")
    assert "HTTP 400" in chat["error"]["message"]

    await client.tellChat("regenerate")
    question, reply = (await chat_shows(client, "Try", "One"))["messages"]
    await client.tellChat("regenerate", {"messageId": reply["id"]})
    await chat_shows(client, "Try", "Two")
    await client.tellChat("sendMessage", {"text": "Edited", "messageId": question["id"]})

    await chat_shows(client, "Edited", "OK.")
    await client.shows("Edited", "OK.")


@pytest.mark.extended
async def test_regenerate_after_an_error_repeats_no_tool(stack, client, shared_journal):
    script = stack.model.on("Pay", ToolCall("refund", {"order": "once"}), HttpError(400), "Paid.")
    await client.tellChat("sendMessage", {"text": "Pay"})
    (call,) = calls(await chat_shows(client, "Pay", ""))
    answer = {"id": call["approval"]["id"], "approved": True}
    await client.tellChat("addToolApprovalResponse", answer)
    await chat_shows(client, "Pay", "", status="error")

    await client.tellChat("regenerate")

    (call,) = calls(await chat_shows(client, "Pay", "Paid."))
    assert call["output"] == "refunded once"
    assert script.requests[-1].tool_results == ["refunded once"]
    assert [entry["order"] for entry in shared_journal.entries("refund")].count("once") == 1


async def test_regenerate_after_a_refusal_sends_the_message_once(stack, client):
    script = stack.model.on("Transfer", "Sent.")
    await client.setHeaders({"x-turn-down": "chat 1 429 1"})
    await client.tellChat("sendMessage", {"text": "Transfer"})
    await chat_shows(client, "Transfer", status="error")

    await client.tellChat("regenerate")

    await chat_shows(client, "Transfer", "Sent.")
    assert str(script.requests[0].messages).count("Transfer") == 1


async def test_a_stream_is_resumed_and_only_stop_stops_it(stack, client, connect):
    gate = Gate()
    stack.model.on("Story", ["Once", gate, " upon", Hang()])
    await client.tellChat("sendMessage", {"text": "Story"})
    await client.shows("Story", "Once")
    reloaded = await connect(client.name)
    await reloaded.openChat()

    for _ in range(2):  # as React's strict mode does
        await reloaded.tellChat("resumeStream")
        await chat_shows(reloaded, "Story", "Once", status="streaming")
    gate.open()
    await chat_shows(reloaded, "Story", "Once upon", status="streaming")
    assert (await reloaded.state())["requests"] == ["GET"]
    await reloaded.tellChat("stop")

    await client.rests("cancelled")
    await chat_shows(client, "Story", "Once upon")


async def test_a_messages_metadata_reaches_the_session(stack, client):
    await client.tellChat("sendMessage", {"text": "Hi", "metadata": {"page": "/orders"}})
    await chat_shows(client, "Hi", "OK.")

    assert (await stack.client(client.name)).messages[0]["metadata"] == {"page": "/orders"}
