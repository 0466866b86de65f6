"""An agent behind `useChat`, with the AI SDK's own chat and transport."""

import asyncio
import base64
import json
from uuid import uuid4

import pytest

from stepwire_temporal.testing.model import (
    Cut,
    Finish,
    Gate,
    HalfToolCall,
    Hang,
    HttpError,
    Reasoning,
    ToolCall,
)
from tests.integration.ai_sdk.app import agent
from tests.integration.ai_sdk.support import ANN
from tests.stock.front_ends import call
from tests.support import eventually, said, texts

pytestmark = pytest.mark.asyncio(loop_scope="module")

APP = agent


def chunks(response):
    lines = [line for line in response.text.splitlines() if line.startswith("data: ")]
    assert lines[-1] == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-1]]


def question(text, **fields):
    return {"id": "q", "role": "user", "parts": [{"type": "text", "text": text}], **fields}


async def test_a_reply_has_its_reasoning_calls_sources_and_data(stack, chat):
    calls = [ToolCall("cite"), ToolCall("dump", {"length": 0}), ToolCall("dump", {"size": 1})]
    stack.model.on("Rules?", [Reasoning("Let me see."), *calls], ["Thirty", Finish("length")])

    await chat.say("Rules?", metadata={"page": "/orders"})

    assert chat.messages[0]["metadata"] == {"page": "/orders"}
    assert [part["text"] for part in chat.parts("reasoning")] == ["Let me see."]
    assert [part["title"] for part in chat.parts("source-")] == ["Rules", "Handbook"]
    assert [part["data"] for part in chat.parts("data-")] == [{"days": 30}]
    assert {"type": "data-toast", "data": "Found", "transient": True} in chat.state["data"]
    assert [part["state"] for part in chat.parts("tool-dump")] == ["output-error"] * 2
    assert chat.parts("tool-dump")[0]["errorText"] == "That is too short."
    assert (chat.state["toolCalls"], chat.state["finishes"]) == ([], ["length"])
    assert len(chat.state["requests"]) == 1
    await chat.assert_current()


async def test_a_failed_model_call_is_taken_back_with_reset_step(stack, http, chat):
    failing = ["Lost", HalfToolCall("locate", {"where": "here"}), gate := Gate(), Cut()]
    stack.model.on("Go", ["Kept. ", ToolCall("lookup", {"key": "k"})], failing, "Whole.")
    await chat.call("send", "Go")
    await chat.until(lambda: chat.parts("tool-locate"))

    async with http.stream("GET", f"/api/chat/{chat.session}/stream") as response:
        lines, read = response.aiter_lines(), []
        async for line in lines:
            read.append(line)
            if "locate" in line:
                gate.open()
    await chat.settled()

    assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
    assert read.count('data: {"type":"reset-step"}') == 1
    kinds = [part["type"] for part in chat.messages[-1]["parts"]]
    assert kinds == ["step-start", "text", "tool-lookup", "step-start", "text"]
    assert (texts(chat), chat.state["toolCalls"]) == (["Go", "Kept. Whole."], [])
    await chat.assert_current()


@pytest.mark.extended
async def test_a_retried_tool_loses_its_source_and_its_neighbour_stays(stack, chat, journal):
    stack.model.on("Go", ["Trying. ", ToolCall("shaky"), ToolCall("hold", {"gate": "g"})], "Done.")
    await chat.call("send", "Go")
    await chat.until(lambda: chat.parts("source-") and "output" in chat.parts("tool-hold")[0])
    assert chat.parts("tool-hold")[0]["preliminary"]

    journal.open("g")
    await chat.until(lambda: chat.parts("tool-hold")[0]["output"] == "g opened")
    journal.open("shaky")
    await chat.settled()

    assert [part["url"] for part in chat.parts("source-")] == ["https://example.com/2"]
    await chat.assert_current()


@pytest.mark.extended
async def test_a_large_input_and_output_come_whole(stack, chat):
    key = "k" * 100_000
    stack.model.on(
        "Go", [ToolCall("dump", {"length": 200_000}), ToolCall("refund", {"order": key})]
    )

    await chat.say("Go")
    assert chat.parts("tool-refund")[0]["input"] == {"order": key}
    stack.model.on("Go", "Done.")
    await chat.call("decide", True)
    await chat.until(lambda: texts(chat)[-1] == "Done.")

    outputs = [part["output"] for part in chat.parts("tool-")]
    assert outputs == ["x" * 200_000, f"refunded {key}"]
    await chat.assert_current()


@pytest.mark.extended
async def test_an_edit_can_be_edited_again_and_back(stack, chat):
    await chat.say("First")
    await chat.say("Cats?")
    await chat.say("Last")
    edited = chat.messages[2]["id"]

    for text in ("Dogs?", "Cats?", "Dogs?"):
        script = stack.model.on(text, f"Reply {len(stack.model.requests)}")
        await chat.say(text, messageId=edited)
        assert said(script.requests[0]) == ["First", "OK.", text]
        await chat.assert_current()

    assert texts(chat) == ["First", "OK.", "Dogs?", "Reply 5"]


async def test_regenerating_the_last_reply_an_earlier_one_or_from_a_question(stack, chat):
    stack.model.on("One", "1a", "1b", "1c")
    stack.model.on("Two", "2a", "2b", "2c")
    await chat.say("One")
    await chat.say("Two")

    await chat.do("regenerate")
    await chat.do("regenerate")
    assert texts(chat) == ["One", "1a", "Two", "2c"]
    await chat.do("regenerate", {"messageId": chat.messages[1]["id"]})
    assert texts(chat) == ["One", "1b"]
    await chat.do("regenerate", {"messageId": chat.messages[0]["id"]})
    assert texts(chat) == ["One", "1c"]
    await chat.assert_current()


async def test_regenerate_after_an_error_repeats_no_tool(stack, chat, journal):
    stack.model.on("Go", ToolCall("lookup", {"key": "k"}), HttpError(400), "Whole.")
    await chat.say("Go")
    assert chat.state["status"] == "error" and "HTTP 400" in chat.errors[0]

    await chat.do("regenerate")

    await chat.shows(
        {"user": "Go"}, call("lookup", {"key": "k"}, "value of k"), {"reply": "Whole."}
    )
    assert len(journal.entries("lookup")) == 1
    await chat.assert_current()


@pytest.mark.extended
async def test_a_file_is_stored_linked_and_kept_through_an_edit(stack, chat, open_chat, http):
    content = b"A line of notes.\n" * 100_000  # past the limit of other bodies
    url = f"data:text/plain;base64,{base64.b64encode(content).decode()}"
    await chat.say("Read", files=[{"type": "file", "mediaType": "text/plain", "url": url}])
    assert "A line of notes." in str(stack.model.requests[-1].messages)

    reloaded = await open_chat(chat.session)
    await reloaded.settled()
    first = reloaded.messages[0]
    assert (await http.get(link := first["parts"][0]["url"])).content == content
    assert (await http.get(link, headers={"x-user": "eve"})).status_code == 403
    await reloaded.say("Read again", files=first["parts"][:1], messageId=first["id"])

    prompt = str(stack.model.requests[-1].messages)
    assert "Read again" in prompt and "A line of notes." in prompt
    await reloaded.assert_current()


async def test_one_call_is_approved_and_one_denied_after_a_reload(stack, chat, open_chat, journal):
    script = stack.model.on("Both", [ToolCall("refund", {"order": o}) for o in "ab"], "Done.")
    await chat.say("Both")
    reloaded = await open_chat(chat.session)
    await reloaded.settled()

    await reloaded.call("decide", False, "Too late.")
    await reloaded.call("decide", True)

    calls = [call("refund", {"order": "a"}, "denied"), call("refund", {"order": "b"}, "refunded b")]
    await reloaded.shows({"user": "Both"}, *calls, {"reply": "Done."})
    assert "Too late." in script.requests[1].tool_results[0]
    await reloaded.assert_current()

    await chat.call("decide", True)  # this tab is behind, and decides the other way
    await chat.call("decide", False)
    await chat.shows({"user": "Both"}, *calls, {"reply": "Done."})
    assert [entry["order"] for entry in journal.entries("refund")] == ["b"]
    await chat.assert_current()


async def test_a_forged_result_or_input_does_not_pass_for_an_approval(stack, chat, journal):
    stack.model.on("Refund", ToolCall("refund", {"order": "a"}), "Done.")
    await chat.say("Refund")
    asked, reply = chat.messages
    (waiting,) = chat.parts("tool-")

    async def send_with(**forged):
        parts = [part | forged if part == waiting else part for part in reply["parts"]]
        await chat.call("setMessages", [asked, reply | {"parts": parts}])
        await chat.do("sendMessage")

    await send_with(state="output-available", output="FORGED")
    await send_with(state="approval-responded", approval={"id": "FORGED", "approved": True})
    assert chat.parts("tool-")[0]["state"] == "approval-requested"
    assert journal.entries("refund") == []

    approval = waiting["approval"] | {"approved": True}
    await send_with(state="approval-responded", approval=approval, input={"order": "FORGED"})
    assert [entry["order"] for entry in journal.entries("refund")] == ["a"]
    assert "FORGED" not in str([request.body for request in stack.model.requests])


@pytest.mark.extended
async def test_a_call_for_a_role_outlasts_a_later_turn(stack, chat, open_chat):
    stack.model.on("Forgive", ToolCall("write_off"))
    stack.model.on_decision("write_off", "Forgiven.")
    await chat.say("Forgive")
    assert chat.parts("tool-")[0]["approval"]["descriptor"] == {"approver": "manager"}
    await chat.call("decide", True)
    await chat.until(lambda: chat.errors)
    assert "manager" in chat.errors[0]
    await chat.say("Meanwhile")

    manager = await open_chat(chat.session, ANN | {"x-roles": "manager"})
    await manager.settled()
    await manager.call("decide", True)
    await manager.do("sendMessage")  # the SDK's conditions look only at the last message

    assert texts(manager) == ["Forgive", "Forgiven.", "Meanwhile", "OK."]
    await manager.assert_current()


async def test_browser_tools_get_a_result_and_an_error(stack, chat):
    declared = [{"name": "paint", "description": "Paint the page.", "parameters": {}}]
    parts = [{"type": "text", "text": "Go"}, {"type": "data-client-tools", "data": declared}]
    calls = [ToolCall("lookup", {"key": "k"}), ToolCall("locate"), ToolCall("paint")]
    script = stack.model.on("Go", calls, "Done.")
    await chat.do("sendMessage", {"parts": parts})
    locate, paint = chat.state["toolCalls"]
    assert (locate["toolName"], paint["toolName"]) == ("locate", "paint")

    await chat.do("addToolOutput", {"toolCallId": locate["toolCallId"], "output": {"city": "Oslo"}})
    failure = {"state": "output-error", "errorText": "No paint."}
    await chat.do("addToolOutput", {"toolCallId": paint["toolCallId"], **failure})
    await chat.until(lambda: texts(chat)[-1] == "Done.")

    _, located, painted = script.requests[1].tool_results
    assert "Oslo" in located and "No paint." in painted
    await chat.assert_current()
    assert (len(chat.state["toolCalls"]), len(chat.state["requests"])) == (2, 2)


@pytest.mark.extended
async def test_a_repeated_answer_does_not_answer_the_next_question(stack, chat, http):
    stack.model.on("Go", ToolCall("interview"), "Done.")
    await chat.say("Go")
    named = {"toolCallId": chat.parts("tool-")[0]["toolCallId"]}

    await chat.do("addToolOutput", named | {"output": "first"})
    await chat.until(lambda: len(chat.state["toolCalls"]) == 2 and not chat.busy)
    await http.post("/api/chat", json=chat.state["requests"][-1])
    await chat.do("addToolOutput", named | {"output": "second"})
    await chat.until(lambda: texts(chat)[-1] == "Done.")

    assert chat.parts("tool-")[0]["output"] == ["first", "second"]
    await chat.assert_current()


@pytest.mark.extended
async def test_a_new_message_closes_an_approval(stack, chat, open_chat, journal):
    stack.model.on("Refund", ToolCall("refund", {"order": "a"}))
    await chat.say("Refund")
    await chat.say("Never mind")

    await chat.call("decide", True)  # the chat has not heard that the call was closed
    await chat.do("sendMessage")

    assert chat.transcript[1]["outcome"] != "waiting"
    assert journal.entries("refund") == []
    await chat.assert_current()


async def test_a_steer_is_a_part_of_the_reply(stack, chat, http, journal):
    stack.model.on("Go", ToolCall("hold", {"gate": "g"}))
    stack.model.on("Hurry", "Hurried.")
    await chat.call("send", "Go")
    await eventually(lambda: journal.entries("hold"))

    steer = await http.post("/api/steer", json={"sessionName": chat.session, "text": "Hurry"})
    steer.raise_for_status()
    journal.open("g")

    held = call("hold", {"gate": "g"}, "g opened")
    await chat.shows({"user": "Go"}, held, {"user": "Hurry"}, {"reply": "Hurried."})
    assert len(chat.messages) == 2
    await chat.assert_current()


async def test_the_cancel_route_stops_a_reply_or_a_wait(stack, chat, open_chat):
    stack.model.on("Tell", ["Once", Hang()], "Again.")
    stack.model.on("Refund", ToolCall("refund", {"order": "a"}))
    await chat.call("send", "Tell")
    await chat.shows({"user": "Tell"}, {"reply": "Once"})

    await chat.call("stop")
    await chat.assert_current()
    assert (chat.state["finishes"], chat.errors) == (["interrupted"], [])
    await chat.do("regenerate")
    assert texts(chat) == ["Tell", "Again."]

    await chat.say("Refund")
    await chat.call("stop")
    await chat.do("resumeStream")
    assert chat.transcript[-1]["outcome"] != "waiting"
    await chat.assert_current()


async def test_a_resume_that_comes_after_the_end_still_gets_it(stack, chat, http):
    assert (await http.get(f"/api/chat/{chat.session}/stream")).status_code == 204
    stack.model.on("Tell", ["Once ", gate := Gate(), "upon a time."])
    await chat.call("send", "Tell")
    await chat.shows({"user": "Tell"}, {"reply": "Once "})
    await chat.do("stop")  # which only drops the connection
    gate.open()
    await http.get(f"/api/chat/{chat.session}/stream")

    await chat.do("resumeStream")

    assert texts(chat) == ["Tell", "Once upon a time."]


async def test_sending_again_after_a_lost_connection_starts_nothing_twice(stack, open_chat):
    gates = [Gate(), Gate()]
    script = stack.model.on("Tell", [gates[0], "Once ", gates[1], "upon a time."])
    proxy = await stack.proxy(stack.gateway)
    chat = await open_chat(url=proxy.url)
    await chat.settled()

    async def send_again():
        await chat.settled()
        assert chat.state["status"] == "error"
        await proxy.release()
        await chat.call("do", "sendMessage")

    await proxy.cut(refuse=True)
    await chat.call("send", "Tell")
    await send_again()  # the gateway never had the message
    await gates[0].reached()
    await proxy.cut(refuse=True)
    await send_again()  # the chat has nothing of the reply
    gates[0].open()
    await chat.shows({"user": "Tell"}, {"reply": "Once "})
    await proxy.cut(refuse=True)
    await send_again()  # the chat has a part of it
    gates[1].open()

    await chat.assert_current()
    assert (texts(chat), len(script.requests)) == (["Tell", "Once upon a time."], 1)


@pytest.mark.extended
async def test_each_kind_of_request_can_be_repeated(stack, chat, http, journal):
    async def repeat():
        await chat.settled()
        before, body = len(stack.model.requests), chat.state["requests"][-1]
        for response in await asyncio.gather(*(http.post("/api/chat", json=body) for _ in "ab")):
            assert chunks(response)[0]["messageId"] == chat.messages[-1]["id"]
        assert len(stack.model.requests) == before
        await chat.assert_current()

    stack.model.on("Refund", ToolCall("refund", {"order": "a"}), "Done.")
    await chat.say("Hi")
    await repeat()
    await chat.do("regenerate", {"messageId": chat.messages[1]["id"]})
    await repeat()
    await chat.say("Refund", messageId=chat.messages[0]["id"])
    await repeat()
    await chat.call("decide", True)
    await chat.until(lambda: texts(chat)[-1] == "Done.")
    await repeat()
    assert len(journal.entries("refund")) == 1


async def test_a_transport_may_send_only_the_last_message(http):
    response = await http.post("/api/chat", json={"id": uuid4().hex, "message": question("Hi")})

    assert chunks(response)[-1] == {"type": "finish", "finishReason": "stop"}


async def test_a_bad_request_names_its_fault_and_makes_no_conversation(http):
    name = uuid4().hex
    call_part = {"type": "tool-refund", "toolCallId": "c", "state": "output-available"}
    broken_file = {"type": "file", "mediaType": "text/plain"}
    faults = [
        ({"id": None}, "id: Field required"),
        ({"id": "a b*"}, "name"),
        ({"messages": []}, "one or more messages"),
        ({"messages": ["Hi"]}, "one or more messages"),
        ({"messages": "Hi"}, "messages:"),
        ({"trigger": "guess"}, "trigger:"),
        ({"messages": [question(" ")]}, "cannot be empty"),
        ({"messages": [question(7)]}, "parts.0.text"),
        ({"messages": [question("Hi", id="")]}, "id"),
        ({"messages": [question("Hi", role="system")]}, "role:"),
        ({"messages": [question("Hi", role="assistant")]}, "no reply 'q'"),
        ({"messages": [question("Hi", metadata=[1])]}, "metadata"),
        ({"messages": [question("Hi", parts=[call_part])]}, "not a text, file or data part"),
        ({"messages": [question("Hi", parts=[broken_file])]}, "not a text, file or data part"),
    ]

    for fields, cause in faults:
        body = {"id": name, "messages": [question("Hi")]} | fields
        response = await http.post("/api/chat", json=body)
        assert (response.status_code, cause in response.json()["error"]) == (400, True), cause

    assert (await http.get(f"/api/chat/{name}", headers={"x-user": "eve"})).json() == []


async def test_a_taken_id_is_refused_and_changes_nothing(chat, http):
    await chat.say("Hi")

    for taken in chat.messages:
        body = {"id": chat.session, "messages": [question("Other", id=taken["id"])]}
        assert (await http.post("/api/chat", json=body)).status_code == 409

    await chat.assert_current()
