"""The driver's own calls, each once."""

import pytest

from stepwire_temporal.testing.model import Gate, Hang, ToolCall

pytestmark = pytest.mark.stack("tests.e2e.cli.app:agent")


def text_parts(client):
    parts = [part for message in client.messages for part in message["parts"]]
    return [part["text"] for part in parts if part["type"] == "text"]


def last_call(client):
    return [part for part in client.messages[-1]["parts"] if "toolCallId" in part][-1]


async def test_the_session_client(stack, stock):
    client = await stock(stack)
    stack.model.on("Hi", "One.", "Two.")
    await client.wait(await client.send("Hi"))
    await client.wait(await client.regenerate(client.messages[1]["id"]))
    assert text_parts(client) == ["Hi", "Two."]
    await client.wait(await client.edit(client.messages[0]["id"], "Hello"))
    assert text_parts(client) == ["Hello", "OK."]

    for call, respond, state in [
        (ToolCall("refund", {"order": "A"}), client.approve, "output-available"),
        (ToolCall("refund", {"order": "B"}), lambda id: client.deny(id, "No"), "output-denied"),
        (ToolCall("time_zone"), lambda id: client.answer(id, "UTC"), "output-available"),
    ]:
        stack.model.on("Call", call, "Called.")
        run_id = await client.send("Call")
        await client.wait(run_id, "suspended")
        await respond(last_call(client)["toolCallId"])
        await client.wait(run_id, "complete")
        assert last_call(client)["state"] == state

    gate = Gate()
    stack.model.on("Start", ["Begun", gate])
    stack.model.on("Turn", ["Turned", Hang()])
    run_id = await client.send("Start")
    await gate.reached()
    await client.steer("Turn")
    await client.until(lambda: "Turn" in text_parts(client))
    await client.cancel()
    assert (await client.wait(run_id))["status"] == "cancelled"

    late = await stock(stack, client.session)
    assert late.messages == client.messages
    await stack.assert_agreement(client.session)


async def test_the_use_chat_transport(stack, stock):
    chat = await stock(stack, use_chat=True)
    stack.model.on("Refund", ToolCall("refund", {"order": "A"}), "Refunded.")
    await chat.send_message("Refund")
    await chat.settled()
    await chat.add_tool_approval_response(last_call(chat)["approval"]["id"], True)
    await chat.until(lambda: "Refunded." in text_parts(chat))
    await chat.settled()

    stack.model.on("Zone", ToolCall("time_zone"), "Noted.")
    await chat.send_message("Zone")
    await chat.settled()
    await chat.add_tool_output("time_zone", chat.tool_calls[-1]["toolCallId"], "UTC")
    await chat.until(lambda: "Noted." in text_parts(chat))
    await chat.settled()

    endless = stack.model.on("Go on", ["Once", Hang()])
    await chat.send_message("Go on")
    await chat.until(lambda: "Once" in text_parts(chat))
    await chat.stop()
    await endless.requests[0].wait_for_disconnect()
    await chat.settled()
    assert list(chat.runs.values())[-1]["status"] == "cancelled"
    assert chat.errors == []
