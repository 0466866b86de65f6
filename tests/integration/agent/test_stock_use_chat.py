"""The stock `useChat` transport, under the AI SDK's own chat class."""

import pytest

from stepwire_temporal.testing.model import HttpError, ToolCall
from tests.support import assert_all_agree, calls, states, texts

pytestmark = pytest.mark.stack("tests.apps.agents:agent")


async def answered(chat, *expected):
    await chat.until(lambda: texts(chat) == list(expected))
    await chat.settled()
    assert chat.status == "ready"


async def test_a_turn_with_a_server_tool(stack, stock):
    stack.model.on("Look", ToolCall("lookup", {"key": "k"}), "Found it.")
    chat = await stock(stack, use_chat=True)

    await chat.send_message("Look")

    await answered(chat, "Look", "Found it.")
    assert [call["output"] for call in calls(chat)] == ["value of k"]


@pytest.mark.parametrize(
    ("approved", "state"), [(True, "output-available"), (False, "output-denied")]
)
async def test_a_turn_with_an_approval(stack, stock, journal, approved, state):
    stack.model.on("Refund", ToolCall("refund", {"order": "42"}), "Settled.")
    chat = await stock(stack, use_chat=True)
    await chat.send_message("Refund")
    await chat.until(lambda: states(chat) == ["approval-requested"] and chat.status == "ready")

    await chat.add_tool_approval_response(calls(chat)[0]["approval"]["id"], approved)

    await answered(chat, "Refund", "Settled.")
    assert states(chat) == [state]
    assert len(journal.entries("refund")) == approved


@pytest.mark.extended
async def test_a_turn_with_a_browser_tool_whose_answer_is_a_fork(stack, stock):
    script = stack.model.on("Where?", ToolCall("locate"), "In Oslo.")
    follow_up = stack.model.on("Thanks", "Welcome.")
    chat = await stock(stack, use_chat=True)
    client = await stack.client(chat.session)
    await chat.send_message("Where?")
    await chat.until(lambda: states(chat) == ["input-available"] and chat.status == "ready")

    await chat.add_tool_output("locate", calls(chat)[0]["toolCallId"], "Oslo")

    await answered(chat, "Where?", "In Oslo.")
    assert script.requests[1].tool_results == ["Oslo"]
    await client.until(lambda: texts(client) == texts(chat))
    await client.wait(await client.send("Thanks"))
    roles = [message["role"] for message in follow_up.requests[0].messages]
    assert roles == ["system", "user", "assistant", "tool", "assistant", "user"]
    await assert_all_agree(stack, client, await stock(stack, chat.session))


@pytest.mark.extended
async def test_only_the_last_failure_reaches_the_chat(stack, stock):
    stack.model.on("Shaky", HttpError(500), "Steady.")
    stack.model.on("Broken", HttpError(400, "No such knob."))
    chat = await stock(stack, use_chat=True)

    await chat.send_message("Shaky")
    await answered(chat, "Shaky", "Steady.")
    await chat.send_message("Broken")

    await chat.until(lambda: chat.status == "error")
