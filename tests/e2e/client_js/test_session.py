"""What a user can do, on the relay and on its imitation of hosted Ably."""

import asyncio

import httpx
import pytest

from stepwire.wire.identity import AGENT_ID
from stepwire_temporal.testing.model import Cut, Gate, Hang, HttpError, ToolCall, Usage
from tests.e2e.client_js.driver import ClientError
from tests.support import AGAIN_ON_HOSTED, calls, texts
from tests.unit.fold.channel import Channel

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module", params=[False, AGAIN_ON_HOSTED], ids=["relay", "hosted"])
def hosted(request):
    return request.param


async def test_a_message_shows_at_once_and_every_viewer_gets_the_reply(stack, connect):
    gate = Gate()
    stack.model.on("Hi", ["Hello", gate, " there", Usage(3, 2)])
    client = await connect()

    sent = await client.atOnce(["send", "Hi"])
    assert [each["delivery"] for each in sent["snapshot"]["messages"]] == ["sending"]
    assert sent["snapshot"]["busy"]
    question, _ = (await client.shows("Hi", "Hello"))["messages"]
    await client.remember()
    joiner = await connect(client.name)
    await joiner.shows("Hi", "Hello")
    gate.open()
    state = await client.rests("complete")

    assert texts(state) == ["Hi", "Hello there"]
    assert question["delivery"] == "sent"
    assert await client.unchanged() == [question["key"]]
    assert state["caller"] == {
        "id": "alice",
        "rights": ["read", "send", "approve", "cancel", "delete"],
        "roles": [],
    }
    (invocation,) = state["runs"][0]["invocations"]
    assert sent["results"] == [{"runId": state["runs"][0]["id"], "invocationId": invocation["id"]}]
    (attempt,) = invocation["steps"][0]["attempts"]
    assert invocation["startedAt"] <= attempt["startedAt"] <= invocation["endedAt"]
    assert {2, 3} <= set(attempt["usage"].values())
    joined = await joiner.rests("complete")
    assert (joined["messages"], joined["runs"]) == (state["messages"], state["runs"])


async def test_a_retry_replaces_the_text_of_the_failed_attempt(stack, connect):
    gate = Gate()
    stack.model.on("Retry", ["Wrong", gate, Cut()], "Right")
    client = await connect()
    await client.send("Retry")
    await client.shows("Retry", "Wrong")

    gate.open()
    state = await client.rests("complete")

    assert texts(state) == ["Retry", "Right"]
    (step,) = state["runs"][0]["invocations"][0]["steps"]
    assert [attempt["status"] for attempt in step["attempts"]] == ["superseded", "complete"]


async def test_a_cancel_holds_before_the_session_is_connected(stack, connect):
    stack.model.on("Never mind", Hang())
    client = await connect(wait=False)

    await client.atOnce(["send", "Never mind"], ["cancel"])
    await client.rests("cancelled")
    await client.send("Next")

    assert texts(await client.rests("cancelled", "complete"))[-2:] == ["Next", "OK."]


async def test_another_tab_can_stop_a_run_and_its_steer_goes_unconsumed(stack, connect):
    script = stack.model.on("Story", ["Once upon", Hang()])
    client = await connect()
    await client.send("Story")
    await client.shows("Story", "Once upon")
    await client.steer("Shorter")
    assert (await client.state())["messages"][-1]["steer"] == "pending"

    await (await connect(client.name, wait=False)).cancel()
    state = await client.rests("cancelled")

    await script.requests[0].wait_for_disconnect()
    assert texts(state) == ["Story", "Once upon", "Shorter"]
    assert state["messages"][-1]["steer"] == "unconsumed"


async def test_another_tab_stops_every_message_that_waits_for_its_run(stack, connect):
    client, channel = await connect(), Channel()
    channel.say("first", "One", sender="alice")
    channel.say("second", "Two", sender="alice", parent="first")
    await publish(stack, client.name, channel.live)
    await client.shows("One", "Two")

    await (await connect(client.name, wait=False)).cancel()
    async with httpx.AsyncClient(trust_env=False) as http:
        for key in ("first", "second"):
            body = {"sessionName": client.name, "inputEventId": f"event-{key}"}
            (await http.post(f"{stack.gateway.url}/api/chat", json=body)).raise_for_status()

    assert texts(await client.rests("cancelled", "cancelled")) == ["One", "Two"]


async def test_a_steer_reaches_the_next_model_call(stack, connect):
    gate = Gate()
    stack.model.on("Plan", ["Looking", gate, ToolCall("lookup", {"key": "k"})])
    stack.model.on("In French", "Voilà")
    client = await connect()
    await client.send("Plan")
    await client.shows("Plan", "Looking")

    await client.steer("In French")
    gate.open()
    state = await client.rests("complete")

    assert texts(state) == ["Plan", "Looking", "In French", "Voilà"]
    assert state["messages"][2]["steer"] == "consumed"

    stack.model.on("In French", "Encore", "Enfin")
    for reply in ("Encore", "Enfin"):
        await client.regenerate((await client.state())["messages"][-1]["key"])
        await client.shows("Plan", "Looking", "In French", reply)
        await client.rests("complete", "complete")


async def test_of_two_answers_one_counts_and_the_other_is_told(stack, connect):
    stack.model.on("Refund", ToolCall("refund", {"order": "7"}, id="call"), "Settled.")
    one = await connect()
    await one.send("Refund")
    two = await connect(one.name, headers={"x-user": "bob"})
    await one.rests("suspended")
    (run,) = (await two.rests("suspended"))["runs"]
    assert run["pendingCalls"] == [{"toolCallId": "call", "needs": "approval"}]

    approval, denial = await asyncio.gather(
        one.approve("call"), two.deny("call", "Too much"), return_exceptions=True
    )

    (lost,) = [each for each in (approval, denial) if isinstance(each, ClientError)]
    assert "refused: This tool call was already decided" in str(lost)
    for client in (one, two):
        state = await client.rests("complete")
        assert calls(state)[0]["state"] == ("output-available", "output-denied")[lost is approval]
        assert len(state["runs"][0]["invocations"]) == 2


async def test_a_run_goes_on_once_all_of_its_calls_are_answered(stack, connect):
    places = [ToolCall("locate", id="a"), ToolCall("locate", id="b")]
    script = stack.model.on(
        "Where?", [*places, ToolCall("refund", {"order": "7"}, id="c")], "Oslo."
    )
    client = await connect()
    await client.send("Where?")
    await client.rests("suspended")

    await client.answer("a", {"output": {"city": "Oslo"}})
    await client.answer("b", {"error": "No signal"})
    assert len((await client.rests("suspended"))["runs"][0]["pendingCalls"]) == 1
    await client.deny("c", "Too much")
    await client.rests("complete")

    place, failure, denial = script.requests[-1].tool_results
    assert (place, failure) == ('{"city":"Oslo"}', "Error: No signal")
    assert "Too much" in denial


async def test_edits_and_regenerations_make_branches(stack, connect):
    stack.model.on("First", "One", "Two")
    client = await connect()
    await client.send("First")
    question, reply = (await client.rests("complete"))["messages"]

    await client.regenerate(reply["key"])
    await client.shows("First", "Two")
    state = await client.rests("complete")
    assert state["messages"][1]["branch"] == {"index": 1, "count": 2}
    edit = await client.atOnce(["edit", question["key"], "Second"])
    assert texts(edit["snapshot"]) == ["Second"]
    edited, _ = (await client.shows("Second", "OK."))["messages"]

    await client.selectBranch(edited["key"], 0)
    await client.shows("First", "Two")
    await client.selectBranch(state["runs"][0]["id"], 0)
    await client.send("Third")
    await (await connect(client.name)).shows("First", "One", "Third", "OK.")


async def test_a_run_that_failed_with_no_output_can_be_regenerated(stack, connect):
    stack.model.on("Fail", HttpError(400, "No such model."), "Better.")
    client = await connect()
    await client.send("Fail")
    (run,) = (await client.rests("error"))["runs"]
    assert "HTTP 400" in run["error"]

    await client.regenerate(run["id"])

    assert texts(await client.rests("complete")) == ["Fail", "Better."]


async def test_files_and_broken_characters_reach_the_model(stack, connect):
    client = await connect()

    await client.sendFile("Read \ud83d", "notes.txt", "text/plain", "blåbær")
    state = await client.rests("complete")

    assert state["messages"][0]["parts"][0]["filename"] == "notes.txt"
    assert "blåbær" in stack.model.requests[-1].prompt
    assert stack.model.requests[-1].prompt.endswith("Read \ufffd")


async def test_bad_calls_are_refused_at_once_and_leave_nothing(connect):
    client = await connect()
    refusals = [
        ("limit is 64 KiB", client.send, "é" * 33_000),
        ("limit is 16 MiB", client.sendFile, "", "big.txt", "text/plain", "x", 17_000_000),
        ("limit is 64 KiB", client.sendFile, "x" * 60_000, "a.txt", "text/plain", "x" * 8000),
        ("empty", client.send, " \n"),
        ("nothing to steer", client.steer, "Faster"),
        ("No tool call", client.approve, "unknown"),
        ("No message", client.edit, "unknown", "Hi"),
        ("No message or run", client.retry, "unknown"),
        ("no run to retry", client.retry),
        ("has failed", client.discard, "unknown"),
    ]
    for words, method, *arguments in refusals:
        with pytest.raises(ClientError, match=f"invalid: .*{words}"):
            await method(*arguments)

    state = await client.state()
    assert (state["messages"], state["busy"], state["requests"]) == ([], False, ["GET"])
    await client.send("x" * 64_000)
    await client.rests("complete")


async def test_a_caller_is_held_to_its_rights(connect):
    reader = await connect(headers={"x-user": "reader"})
    with pytest.raises(ClientError, match=r"denied|refused"):
        await reader.send("Hi")
    state = await reader.state()
    assert state["caller"]["rights"] == ["read"]
    assert [each["delivery"] for each in state["messages"]] == ["failed"]
    await reader.discard(state["messages"][0]["key"])
    await reader.shows()

    stranger = await connect(wait=False, headers={"x-user": "stranger"})
    with pytest.raises(ClientError, match="denied: You have no access"):
        await stranger.ready()
    assert (await stranger.state())["connection"] == "failed"


@pytest.mark.parametrize("hosted", [True], ids=["hosted"], indirect=True)
async def test_a_namespace_with_no_serials_names_the_rule_that_it_lacks(connect, hosted):
    sender = await connect("plain:chat")
    with pytest.raises(ClientError, match=r"invalid: .*mutableMessages"):
        await sender.send("Hi")
    joiner = await connect(sender.name, wait=False)
    with pytest.raises(ClientError, match=r"invalid: .*mutableMessages"):
        await joiner.ready()

    for client in (sender, joiner):
        assert (await client.state())["connection"] == "failed"


async def publish(stack, name, deliveries):
    """Write to a channel with the key, which may speak as anyone."""
    fields = ("name", "clientId", "data", "encoding", "extras")
    async with httpx.AsyncClient(auth=tuple(stack.env["STEPWIRE_KEY"].split(":"))) as http:
        messages = [{field: raw[field] for field in fields if field in raw} for raw in deliveries]
        response = await http.post(f"{stack.relay.url}/channels/{name}/messages", json=messages)
        assert response.is_success, response.text


async def long_session(stack, hosted, turns=40):
    """A session of more than a page. Hosted Ably's rate limit lets it through as one batch."""
    name, channel = stack.session_name(), Channel()
    for turn in range(turns):
        channel.say(f"q{turn}", f"Q{turn}", parent=f"a{turn - 1}" if turn else None)
        channel.say(f"q{turn}", "?", parent=f"a{turn - 1}" if turn else None)
        channel.agent("run-start", f"r{turn}", parent=f"q{turn}")
        channel.agent("step-start", f"r{turn}", step_id="s")
        channel.output(f"r{turn}", f"a{turn}", {"kind": "file"}, "data:,")
        channel.agent("run-end", f"r{turn}")
    size = len(channel.live) if hosted else 60
    for start in range(0, len(channel.live), size):
        await publish(stack, name, channel.live[start : start + size])
    return name


async def test_older_history_loads_on_demand(stack, connect, hosted):
    client = await connect(await long_session(stack, hosted))
    first = await client.state()
    assert first["hasOlder"]
    assert 25 < len(first["runs"]) < 40
    await client.remember()

    await client.loadOlder()
    state = await client.until(lambda state: not state["hasOlder"])

    assert texts(state)[::2] == [f"Q{turn}?" for turn in range(40)]
    assert await client.unchanged() == [message["key"] for message in first["messages"]]


@pytest.mark.parametrize("hosted", [False], ids=["relay"], indirect=True)
async def test_an_edit_of_a_message_that_is_not_loaded_loads_it(stack, connect, hosted):
    name = await long_session(stack, hosted)
    bystander, editor = await connect(name), await connect(name)
    await editor.loadOlder()

    await editor.edit("q1", "Instead")

    for viewer in (bystander, await connect(name)):
        state = await viewer.shows("Q0?", "", "Instead", "OK.")
        assert state["messages"][2]["branch"] == {"index": 1, "count": 2}


async def test_transient_data_is_heard_and_bad_messages_break_nothing(stack, connect, hosted):
    client, channel = await connect(), Channel()
    channel.agent("run-start", "r")
    channel.output("r", "a", {"kind": "data-ping", "transient": "true"}, "now")
    channel.agent("run-end", "r")
    for raw in channel.live:
        await publish(stack, client.name, [raw])
    await client.rests("complete")

    channel = Channel()
    channel.publish("ai-output", AGENT_ID, {"run-id": 7}, data="AAEC")["encoding"] = "base64"
    if hosted:  # the relay would turn these away
        channel.input("x", {"kind": "shout"})
        channel.output("r", "a", {"kind": "file"}, "forged", sender="mallory~rs")
    await publish(stack, client.name, channel.live)
    await client.send("Still there?")

    state = await client.shows("Still there?", "OK.")
    assert state["data"] == [{"type": "data-ping", "data": "now"}]
