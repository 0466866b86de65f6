"""AG-UI's unmodified `HttpAgent`, which checks each event's schema and order as it reads."""

import asyncio
import base64
import json
import re
from uuid import uuid4

import httpx
import pytest

from stepwire_temporal.gateway.protocols.ag_ui import messages
from stepwire_temporal.testing.model import (
    Cut,
    Gate,
    HalfToolCall,
    Hang,
    HttpError,
    Reasoning,
    ToolCall,
)
from tests.integration.ag_ui.support import ANN, resolved, user
from tests.stock.front_ends import call, transcript_of
from tests.support import said

pytestmark = pytest.mark.stack(
    "tests.integration.ag_ui.app:agent", authorize="tests.integration.ag_ui.app:authorize"
)

PAINT = {"name": "paint", "description": "Paint the page.", "parameters": {"type": "object"}}


@pytest.fixture
async def post(stack):
    async with httpx.AsyncClient(base_url=stack.gateway.url, headers=ANN, timeout=30) as http:
        yield lambda body, path="", **more: http.post(f"/api/ag-ui{path}", json=body, **more)


async def test_the_stream_alone_builds_what_the_snapshot_holds(stack, open_tab):
    first = [Reasoning("Let me see."), "Looking it up. ", ToolCall("lookup", {"key": "k"})]
    stack.model.on("Hi", first, "Found it.")
    tab = await open_tab()

    last = await tab.finish("send", "Hi")

    def plain(messages):
        return [message | {"toolCalls": len(message.get("toolCalls", ()))} for message in messages]

    assert tab.roles == ["user", "reasoning", "assistant", "tool", "assistant"]
    assert plain(tab.state["streamed"]) == plain(tab.state["messages"])
    assert json.loads("".join(e["delta"] for e in tab.events("TOOL_CALL_ARGS"))) == {"key": "k"}
    assert (last["runId"], last["outcome"]) == (tab.state["request"]["runId"], {"type": "success"})


async def test_a_failed_attempt_goes_with_its_reasoning_and_its_half_a_call(stack, open_tab):
    failing = [Reasoning("Wrong."), "Lost", HalfToolCall("lookup", {"key": "k"}), cut := Gate()]
    stack.model.on("Hi", [*failing, Cut()], ["Right", rest := Gate(), "."])
    tab = await open_tab()
    await tab.call("send", "Hi")
    await tab.until(lambda: tab.events("TOOL_CALL_ARGS"))

    cut.open()
    await tab.shows({"user": "Hi"}, {"reply": "Right"})
    assert tab.roles == ["user", "assistant"]
    rest.open()

    await tab.settled()
    assert (tab.transcript[-1], tab.errors) == ({"reply": "Right."}, [])


async def test_a_repeat_joins_and_a_new_run_id_regenerates(stack, open_tab, post):
    script = stack.model.on("Hi", ["Once ", gate := Gate(), "only."], "Again.")
    tab = await open_tab()
    await tab.call("send", "Hi")
    await tab.shows({"user": "Hi"}, {"reply": "Once "})
    twin, request = await open_tab(tab.session), tab.state["request"]

    await twin.call("run", {}, request["messages"])
    await twin.shows({"user": "Hi"}, {"reply": "Once "})
    gate.open()
    await asyncio.gather(tab.settled(), twin.settled())
    late = await post(request)

    assert twin.state["messages"] == tab.state["messages"]
    assert ("only." in late.text, len(script.requests)) == (True, 1)

    await tab.finish("run", {}, [], 1)
    await post(tab.state["request"])
    assert (tab.transcript, len(script.requests)) == ([{"user": "Hi"}, {"reply": "Again."}], 2)


@pytest.mark.extended
async def test_a_repeated_edit_and_a_stale_request_start_nothing(stack, open_tab, post):
    cats, dogs = stack.model.on("Cats?", "Meow."), stack.model.on("Dogs?", "Woof.")
    tab = await open_tab()
    await tab.finish("send", "Cats?")
    original = tab.state["request"]
    await tab.finish("edit", "Cats?", "Dogs?")

    for request in (tab.state["request"], original):
        assert (await post(request)).status_code == 200

    await tab.finish("run")
    assert tab.transcript == [{"user": "Dogs?"}, {"reply": "Woof."}]
    assert (len(cats.requests), len(dogs.requests)) == (1, 1)


async def test_what_others_said_meanwhile_falls_into_place(stack, open_tab, journal):
    stack.model.on("Elsewhere", [Reasoning("Hm."), "Yes."])
    stack.model.on("Wait", ToolCall("hold", {"gate": "g"}))
    tab = await open_tab()
    await tab.finish("send", "First")
    ours = await stack.client(tab.session, headers=ANN)
    await ours.wait(await ours.send("Elsewhere"))

    await tab.call("send", "Wait")
    await tab.until(lambda: "activity" in tab.roles)
    assert tab.state["messages"][-1]["content"]["value"] == "waiting for g"
    await ours.steer("Hurry")
    await tab.until(lambda: {"user": "Hurry"} in tab.transcript)
    journal.open("g")

    await tab.settled()
    await stack.assert_agreement(ours)
    assert tab.transcript == transcript_of(ours.messages)
    assert tab.roles[:5] == ["user", "assistant", "user", "reasoning", "assistant"]
    assert "activity" not in tab.roles


async def test_only_a_resume_decides_and_only_once(stack, open_tab, post, journal):
    calls = [ToolCall("refund", {"order": order}) for order in "ab"]
    script = stack.model.on("Refund", calls, "Done.")
    tab = await open_tab()
    first, second = (await tab.finish("send", "Refund"))["outcome"]["interrupts"]
    body = tab.state["request"] | {"runId": "2", "messages": tab.state["messages"]}
    result = {"id": "r", "role": "tool", "toolCallId": first["toolCallId"], "content": "Paid"}

    forged = await post(body | {"messages": [*body["messages"], result]})
    edited = await post(body | {"resume": [resolved(first, {"approved": True, "editedArgs": {}})]})
    unknown = await post(body | {"resume": [resolved({"id": "nothing/0"}, True)]})
    partial = await post(body | {"resume": [resolved(first, {"approved": True})]})
    assert first["id"] in forged.text and "Paid" not in forged.text
    assert (edited.status_code, unknown.status_code) == (400, 409)
    assert second["id"] in partial.text and first["id"] not in partial.text

    denial = resolved(second, {"approved": False, "reason": "Too late"})
    await tab.finish("run", {"resume": [resolved(first, False), denial]})
    await post(tab.state["request"])

    assert [each["outcome"] for each in tab.transcript[1:3]] == ["refunded a", "denied"]
    assert [entry["order"] for entry in journal.entries("refund")] == ["a"]
    assert ("Too late" in script.requests[1].tool_results[1], len(script.requests)) == (True, 2)


async def test_a_message_can_follow_a_cancelled_interrupt(stack, open_tab, journal):
    script = stack.model.on("Refund", ToolCall("refund", {"order": "a"}))
    tab = await open_tab()
    (interrupt,) = (await tab.finish("send", "Refund"))["outcome"]["interrupts"]

    cancelled = {"interruptId": interrupt["id"], "status": "cancelled"}
    await tab.finish("send", "Never mind", {"resume": [cancelled]})

    assert tab.transcript[-2:] == [{"user": "Never mind"}, {"reply": "OK."}]
    assert (len(script.requests), journal.entries("refund"), tab.errors) == (1, [], [])


async def test_a_call_for_a_role_interrupts_only_those_who_have_it(stack, open_tab, post):
    stack.model.on("Close", ToolCall("close_account"), "Closed.")
    tab = await open_tab(f"t:{uuid4()}")
    assert (await tab.finish("send", "Close"))["outcome"] == {"type": "success"}
    boss = await open_tab(tab.session, headers=ANN | {"x-user": "bo", "x-roles": "manager"})
    (interrupt,) = (await boss.finish("run"))["outcome"]["interrupts"]

    refused = await post(boss.state["request"] | {"resume": [resolved(interrupt, True)]})
    await boss.finish("decide", True)

    assert (refused.status_code, boss.transcript[-1]) == (403, {"reply": "Closed."})


@pytest.mark.extended
async def test_a_declared_tool_and_a_question(stack, open_tab):
    large = {"colour": "red" * 20_000}
    script = stack.model.on("Paint", ToolCall("paint", large), ToolCall("pick_seat"), "Done.")
    tab = await open_tab()

    paused = await tab.finish("send", "Paint", {"tools": [PAINT]})
    (call_id,) = paused["outcome"]["pendingToolCallIds"]
    assert tab.transcript[-1] == call("paint", large, "waiting")
    result = {"id": "r", "role": "tool", "toolCallId": call_id, "content": '{"ok": true}'}
    (interrupt,) = (await tab.finish("run", {}, [result]))["outcome"]["interrupts"]
    await tab.finish("run", {"resume": [resolved(interrupt, "12A")]})

    assert (interrupt["reason"], interrupt["message"]) == ("input_required", "Which seat?")
    assert [each["outcome"] for each in tab.transcript[1:3]] == [{"ok": True}, "Seat 12A"]
    assert len(script.requests) == 3


@pytest.mark.extended
async def test_a_subagent_that_waits_for_an_approval(stack, open_tab):
    stack.model.on("Delegate", ToolCall("ask", {"task": "Refund it"}), "All done.")
    stack.model.on("Refund it", ToolCall("refund", {"order": "a"}), "Refunded.")
    tab = await open_tab()

    await tab.finish("send", "Delegate")
    started, paused = tab.events("SUBAGENT")
    await tab.finish("decide", True)
    child = await open_tab(started["subagentRunId"])
    await child.finish("run")

    assert started["parentToolCallId"] == tab.state["messages"][1]["toolCalls"][0]["id"]
    assert paused["outcome"] == {"type": "suspended"}
    assert [e["type"] for e in tab.events("SUBAGENT")] == ["SUBAGENT_STARTED", "SUBAGENT_FINISHED"]
    assert (tab.transcript[-1], tab.errors) == ({"reply": "All done."}, [])
    assert child.transcript[-1] == {"reply": "Refunded."}


@pytest.mark.extended
async def test_files_context_and_two_messages_at_once(stack, open_tab):
    content = base64.b64encode(b"A long line.\n" * 5000).decode()
    source = {"type": "data", "value": content, "mimeType": "text/plain"}
    file = {"type": "document", "source": source, "metadata": {"filename": "a.txt"}}
    context = [{"description": "page", "value": "/orders"}]
    tab = await open_tab()

    await tab.finish("run", {"context": context}, [user("Read"), user([file])])

    text, shown = tab.state["messages"][0]["content"]
    async with httpx.AsyncClient(base_url=stack.gateway.url, headers=ANN) as http:
        assert (await http.get(shown["source"]["value"])).content == base64.b64decode(content)
    assert (text["text"], shown["metadata"]) == ("Read", {"filename": "a.txt"})
    assert "A long line." in said(request := stack.model.requests[-1])[0]
    assert "/orders" in request.messages[0]["content"]


async def test_a_failure_and_a_refusal_are_errors_of_the_run(stack, open_tab):
    stack.model.on("Break", HttpError(400))
    tab = await open_tab()

    failed, refused = await tab.finish("send", "Break"), await tab.finish("send", "password")

    assert (failed["type"], refused["message"]) == ("RUN_ERROR", "No passwords.")
    assert tab.state["messages"][-1]["metadata"]["notTaken"] == "refused"


@pytest.mark.extended
async def test_a_failed_run_is_carried_on_once_for_each_request(stack, open_tab, post, journal):
    moves = [ToolCall("refund", {"order": "a"}), HttpError(400), HttpError(400), "Done."]
    script = stack.model.on("Refund", *moves)
    tab = await open_tab(stock=False)
    await tab.finish("send", "Refund")
    assert (await tab.finish("decide", True))["type"] == "RUN_ERROR"
    await post(tab.state["request"])

    assert (await tab.finish("run"))["type"] == "RUN_ERROR"
    await post(tab.state["request"])
    assert len(script.requests) == 3
    await tab.finish("run")

    assert tab.transcript[1:] == [call("refund", {"order": "a"}, "refunded a"), {"reply": "Done."}]
    assert len(journal.entries("refund")) == 1


async def test_an_answer_settles_no_other_branchs_call_of_the_same_id(stack, open_tab, post):
    calls = [ToolCall("refund", {"order": "a"}, id="call1"), ToolCall("locate", id="call2")]
    for text in ("First", "Second"):
        stack.model.on(text, calls, "Done.")
    tab = await open_tab()
    (interrupt,) = (await tab.finish("send", "First"))["outcome"]["interrupts"]
    result = {"id": "r", "role": "tool", "toolCallId": "call2", "content": "Oslo"}
    await tab.finish("run", {"resume": [resolved(interrupt, True)]}, [result])
    stale = tab.state["request"]
    await tab.finish("edit", "First", "Second")

    await post(stale)

    await (reloaded := await open_tab(tab.session)).finish("run")
    assert [each["outcome"] for each in reloaded.transcript[1:]] == ["waiting", "waiting"]


async def test_a_repeated_result_joins_its_run(stack, open_tab, post):
    script = stack.model.on("Where?", ToolCall("locate"), HttpError(400))
    tab = await open_tab()
    (call_id,) = (await tab.finish("send", "Where?"))["outcome"]["pendingToolCallIds"]
    result = {"id": "r", "role": "tool", "toolCallId": call_id, "content": "Oslo"}
    await tab.finish("run", {}, [result])

    again = await post(tab.state["request"])

    assert ("RUN_ERROR" in again.text, len(script.requests)) == (True, 2)


async def test_requests_that_race_start_one_run(stack, post):
    script = stack.model.on("Race", "Won.")
    body = {"threadId": str(uuid4()), "runId": "1", "messages": [user("Race")]}

    responses = await asyncio.gather(*(post(body) for _ in range(3)))

    assert ["Won." in each.text for each in responses] == [True] * 3
    assert len(script.requests) == 1


async def test_a_source_a_background_tool_and_a_messages_metadata(stack, open_tab):
    stack.model.on("Survey", [ToolCall("cite"), ToolCall("survey")], "Started.", "Done.")
    tab = await open_tab()

    asked = user("Survey") | {"metadata": {"page": "/map", "notTaken": "refused"}}
    last = await tab.finish("run", {}, [asked])

    shown = {m["activityType"]: m["content"] for m in tab.state["messages"] if "activityType" in m}
    assert shown["source-url"]["url"] == "https://example.com/policy"
    assert shown["data-child"]["data"]["status"] == "complete"
    assert [e["type"] for e in tab.events("SUBAGENT")] == ["SUBAGENT_STARTED", "SUBAGENT_FINISHED"]
    assert tab.state["messages"][0]["metadata"] == {"page": "/map"}
    assert (last["outcome"], tab.errors) == ({"type": "success"}, [])


async def test_a_token_costs_the_same_however_long_the_reply(stack):
    gates = [Gate(), Gate()]
    stack.model.on("Long", ["A", gates[0], "b", "Long. " * 5000, gates[1], "c"])
    body = {"threadId": str(uuid4()), "runId": "1", "messages": [user("Long")]}
    lines, longest_id = [], 0

    async with (
        httpx.AsyncClient(base_url=stack.gateway.url, headers=ANN, timeout=30) as http,
        http.stream("POST", "/api/ag-ui", json=body) as response,
    ):
        async for line in response.aiter_lines():
            if line.startswith("id: "):
                longest_id = max(longest_id, len(line))
            elif line.startswith("data: "):
                lines.append(json.loads(line.removeprefix("data: ")))
                text = "".join(each.get("delta", "") for each in lines)
                if len(text) in (1, 30_002):
                    gates[len(text) > 1].open()

    kinds = [each["type"] for each in lines]
    during = lines[kinds.index("TEXT_MESSAGE_START") + 1 : kinds.index("TEXT_MESSAGE_END")]
    assert {each["type"] for each in during} == {"TEXT_MESSAGE_CONTENT"}
    assert (during[0]["delta"], during[-1]["delta"]) == ("A", "c")
    assert longest_id < 250


async def test_a_conversation_too_long_for_a_snapshot_goes_on(stack, open_tab, monkeypatch):
    monkeypatch.setattr(messages, "MAX_SNAPSHOT_BYTES", 1000)
    stack.model.on("Look", ToolCall("lookup", {"key": "k" * 600}), "Found.")
    script = stack.model.on("More", "Yes.")
    tab = await open_tab()

    await tab.finish("send", "Look")
    await tab.finish("send", "More")

    assert tab.transcript == [{"reply": "Found."}, {"user": "More"}, {"reply": "Yes."}]
    assert (tab.roles[0], said(script.requests[0])[0]) == ("assistant", "Look")


async def test_bad_requests(post):
    body = {"threadId": str(uuid4()), "runId": "1", "messages": [user("Hi")]}
    reader, eve = {"x-rights": "read"}, {"x-user": "eve"}

    async def refusal(body, path="", **headers):
        response = await post(body, path, headers=headers)
        return f"{response.status_code} {response.json()['error']}"

    assert await refusal({"threadId": "t"}) == "400 runId: Field required."
    assert "400 A message cannot be empty" in await refusal(body | {"messages": [user(" ")]})
    assert "400 tools.0.name" in await refusal(body | {"tools": [PAINT | {"name": "a b"}]})
    assert "400 Last-Event-ID" in await refusal(body, **{"last-event-id": "7"})
    assert "404" in await refusal(body, **{"last-event-id": '{"invocation": "none"}'})
    assert "403 You do not have the right to send" in await refusal(body, **reader)
    place = json.loads(re.findall("^id: (.*)", (await post(body)).text, re.MULTILINE)[0])
    wrong = {"last-event-id": json.dumps(place | {"cursor": "x"})}
    assert "400 'x' is not a cursor" in await refusal(body, **wrong)
    assert "right to cancel" in await refusal(body, "/cancel", **reader)
    for path in ("", "/connect", "/cancel"):
        assert await refusal(body, path, **eve) == "403 You have no access to this session."


@pytest.mark.extended
async def test_the_subclass_carries_on_through_a_retry_that_it_missed(stack, open_tab):
    failing = [Reasoning("Wrong."), "Lost", cut := Gate(), Cut()]
    stack.model.on("Hi", failing, ["One ", two := Gate(), "two ", Hang()])
    proxy = await stack.proxy(stack.gateway)
    tab = await open_tab(url=proxy.url, stock=False)
    await tab.call("send", "Hi")
    await tab.shows({"user": "Hi"}, {"reply": "Lost"})

    await proxy.cut(refuse=True)
    cut.open()
    await two.reached()
    await proxy.release()
    await tab.shows({"user": "Hi"}, {"reply": "One "})
    assert tab.roles == ["user", "assistant"]
    await proxy.cut(refuse=True)
    two.open()
    await proxy.release()
    await tab.shows({"user": "Hi"}, {"reply": "One two "})
    last = await tab.finish("stop")

    assert "".join(each["delta"] for each in tab.events("TEXT_MESSAGE_CONTENT")) == "LostOne two "
    assert (last["outcome"], len(tab.events("RUN_")), tab.errors) == ({"type": "cancelled"}, 2, [])


@pytest.mark.extended
async def test_the_subclass_follows_a_run_that_another_tab_resumed(stack, open_tab):
    first = ["Wait. ", asks := Gate(), ToolCall("refund", {"order": "a"})]
    stack.model.on("Refund", first, ["Done", rest := Gate(), "."])
    proxy = await stack.proxy(stack.gateway)
    tab = await open_tab(url=proxy.url, stock=False)
    await tab.call("send", "Refund")
    await tab.shows({"user": "Refund"}, {"reply": "Wait. "})

    await proxy.cut(refuse=True)
    asks.open()
    await (other := await open_tab(tab.session)).finish("run")
    await other.call("decide", True)
    await rest.reached()
    await proxy.release()
    await tab.until(lambda: tab.transcript[-1] == {"reply": "Done"})
    rest.open()

    await asyncio.gather(tab.settled(), other.settled())
    assert (tab.transcript[-1], tab.errors) == ({"reply": "Done."}, [])
    assert tab.state["messages"] == other.state["messages"]


async def test_a_stop_that_is_refused_fails_the_run(stack, open_tab):
    stack.model.on("Hi", ["Once", gate := Gate()])
    tab = await open_tab(stock=False, headers=ANN | {"x-rights": "read send"})
    await tab.call("send", "Hi")
    await tab.shows({"user": "Hi"}, {"reply": "Once"})

    await tab.finish("stop")
    gate.open()

    assert "right to cancel" in tab.errors[0]
