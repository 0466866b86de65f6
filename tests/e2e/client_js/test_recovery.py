"""Lost connections, lost replies and expired tokens."""

import asyncio
import time
from datetime import timedelta

import httpx
import pytest

from stepwire import Caller
from stepwire.channel.tokens import caller_token
from stepwire_temporal.testing.model import Gate, Hang
from tests.e2e.client_js.driver import TIMEOUT, ClientError
from tests.integration.ledger.support import expire
from tests.support import eventually, texts

pytestmark = pytest.mark.asyncio(loop_scope="module")


def short_token(stack, name, caller, seconds=2):
    life = timedelta(seconds=seconds)
    return caller_token(stack.settings.require_channel(), Caller(caller), name, life).to_json()


def is_offline(state):
    return state["connection"] == "reconnecting"


async def test_it_resumes_mid_stream_and_sends_what_was_typed_offline(stack, connect):
    gate = Gate()
    stack.model.on("Count", ["One", gate, " two three"])
    relay = await stack.proxy(stack.relay)
    client = await connect(relayUrl=relay.url)
    await client.send("Count")
    await client.shows("Count", "One")

    await relay.cut(refuse=True)
    await client.until(is_offline)
    sending = asyncio.create_task(client.send("Offline"))
    gate.open()
    await (await connect(client.name)).rests("complete")
    assert (await client.shows("Count", "One", "Offline"))["messages"][-1]["delivery"] == "sending"
    await relay.release()
    await sending

    state = await client.rests("complete", "complete")
    assert texts(state) == ["Count", "One two three", "Offline", "OK."]
    assert state["connection"] == "live"


async def test_it_catches_up_from_history_when_it_cannot_resume(stack, connect):
    gate = Gate()
    stack.model.on("Count", "Zero", ["One", gate, " two three"])
    relay, name = await stack.proxy(stack.relay), stack.session_name()
    other = await connect(name)
    await other.send("Count")
    await other.rests("complete")
    await other.send("Count")
    # A token that expires while the link is down takes a new link, which starts from history.
    token = short_token(stack, name, "guest")
    client = await connect(name, relayUrl=relay.url, firstToken=token)
    before = await client.shows("Count", "Zero", "Count", "One")
    await client.remember()

    await relay.cut(refuse=True)
    gate.open()
    await other.send("Missed")
    expected = await other.rests("complete", "complete", "complete")
    await eventually(lambda: time.time() * 1000 > token["expires"])
    await relay.release()

    state = await client.rests("complete", "complete", "complete")
    assert (state["messages"], state["runs"]) == (expected["messages"], expected["runs"])
    assert await client.unchanged() == [message["key"] for message in before["messages"][:3]]
    assert state["caller"]["id"] == "alice"


@pytest.mark.extended
@pytest.mark.parametrize("fate", ["expired", "erased"])
async def test_it_catches_up_when_the_channel_has_lost_its_history(stack, connect, fate):
    relay, name = await stack.proxy(stack.relay), stack.session_name()
    other = await connect(name)
    await other.send("Seen")
    token = short_token(stack, name, "guest")
    client = await connect(name, relayUrl=relay.url, firstToken=token)
    await client.rests("complete")
    await relay.cut(refuse=True)
    await client.until(is_offline)

    await other.send("Missed")
    await other.rests("complete", "complete")
    async with httpx.AsyncClient(base_url=stack.gateway.url, trust_env=False) as http:
        await until_saved(http, name, runs=2)
    await (expire(stack, name) if fate == "expired" else other.delete())
    await other.send("Since")
    await eventually(lambda: time.time() * 1000 > token["expires"])
    await relay.release()

    kept = ["Seen", "OK.", "Missed", "OK."] if fate == "expired" else []
    assert not (await client.shows(*kept, "Since", "OK."))["incomplete"]


async def test_it_reads_back_through_a_ledger_that_began_on_hosted_ably(stack, connect):
    relay = await stack.proxy(stack.relay)
    await relay.hold()
    client = await connect(wait=False, relayUrl=relay.url)
    await client.disturb("history", "hostedSerial")
    await relay.release()

    state = await client.until(lambda state: state["connection"] == "live")

    assert not state["hasOlder"]


async def until_saved(http, name, runs):
    async with asyncio.timeout(TIMEOUT):
        while True:
            saved = await http.get("/api/history", params={"sessionName": name})
            if [each["name"] for each in saved.json()["messages"]].count("ai-run-end") == runs:
                return


@pytest.mark.extended
async def test_a_token_is_renewed_on_the_open_socket(stack, connect):
    relay, name = await stack.proxy(stack.relay), stack.session_name()
    token = short_token(stack, name, "alice", seconds=4)
    client = await connect(name, relayUrl=relay.url, firstToken=token)
    connections = relay.connections

    await client.until(lambda state: state["requests"] == ["GET", "GET"])
    await eventually(lambda: time.time() * 1000 > token["expires"])
    await client.send("Hi")

    await client.shows("Hi", "OK.")
    assert relay.connections == connections


async def test_a_caller_who_is_refused_a_new_token_has_failed(stack, connect):
    relay, name = await stack.proxy(stack.relay), stack.session_name()
    await relay.hold()
    token = short_token(stack, name, "alice")
    client = await connect(name, wait=False, relayUrl=relay.url, firstToken=token)
    await client.setHeaders({"x-user": "stranger"})
    await relay.release()

    state = await client.until(lambda state: state["connection"] == "failed")

    assert (state["error"]["kind"], state["requests"]) == ("denied", ["GET", "GET"])


@pytest.mark.extended
@pytest.mark.parametrize("is_stored", [True, False], ids=["answer lost", "publish lost"])
async def test_a_publish_with_no_answer_takes_effect_once(stack, connect, is_stored):
    relay = await stack.proxy(stack.relay)
    client = await connect(relayUrl=relay.url)
    other = await connect(client.name)
    await client.disturb("token", "fail")  # a new socket needs no new token
    await relay.hold(replies_only=is_stored)
    sending = asyncio.create_task(client.send("Once"))
    await (other if is_stored else client).shows("Once")

    await relay.cut()
    await relay.release()
    await sending

    for each in (client, other):
        assert texts(await each.rests("complete")) == ["Once", "OK."]


async def test_a_post_whose_reply_is_lost_starts_one_run(stack, connect):
    script = stack.model.on("Once", "Only once.")
    client = await connect(lostReplies=2)

    receipt = await client.send("Once")
    state = await client.rests("complete")

    assert state["requests"].count("POST") == 3
    assert [run["id"] for run in state["runs"]] == [receipt["runId"]]
    assert len(script.requests) == 1


@pytest.mark.extended
async def test_when_every_try_fails_a_message_is_kept_unless_its_run_began(connect):
    unposted, unloaded, unheard = await connect(), await connect(), await connect(lostReplies=7)
    await unposted.disturb("chat", "fail")
    await unloaded.disturb("files", "fail")

    *failures, receipt = await asyncio.gather(
        unposted.send("Hi"),
        unloaded.sendFile("Hi", "long.txt", "text/plain", "x", 10_000),
        unheard.send("Hi"),
        return_exceptions=True,
    )

    assert receipt["runId"] == (await unheard.rests("complete"))["runs"][0]["id"]
    for client, route, failure in zip(
        [unposted, unloaded], ["chat", "files"], failures, strict=True
    ):
        assert "unreachable: The server could not be reached (No route" in str(failure)
        (message,) = (await client.rests())["messages"]
        assert message["delivery"] == "failed"
        await client.disturb(route)
        await client.retry(message["key"])
        state = await client.rests("complete")
        assert texts(state) == ["Hi", "OK."]
    assert state["messages"][0]["parts"][0]["filename"] == "long.txt"


async def test_a_slow_upload_holds_up_neither_its_text_nor_a_stop(stack, connect):
    script = stack.model.on("Story", ["Once upon", Hang()])
    client = await connect()
    run_id = (await client.send("Story"))["runId"]
    await client.shows("Story", "Once upon")
    await client.disturb("files", "hold")

    sending = asyncio.create_task(client.sendFile("Read", "long.txt", "text/plain", "x", 10_000))
    await client.shows("Story", "Once upon", "Read")
    await client.cancel(run_id)
    await script.requests[0].wait_for_disconnect()
    await client.disturb("files")
    await sending

    state = await client.rests("cancelled", "complete")
    assert [part["type"] for part in state["messages"][2]["parts"]] == ["file", "text"]


async def test_a_message_erased_before_its_run_began_is_forgotten(connect):
    client = await connect()
    await client.disturb("chat", "swallow")
    await client.send("Hi")
    assert (await client.state())["busy"]

    await client.delete()

    assert texts(await client.rests()) == []


async def test_a_message_that_the_gateway_turned_away_can_be_sent_again(stack, connect):
    client = await connect()
    await client.setHeaders({"x-user": "stranger"})
    with pytest.raises(ClientError, match="denied"):
        await client.send("Hi")
    state = await client.state()
    (message,) = state["messages"]
    assert (message["delivery"], message["error"]["kind"]) == ("failed", "denied")
    assert not state["busy"]

    await client.setHeaders({})
    await client.retry(message["key"])

    state = await client.rests("complete")
    assert texts(state) == ["Hi", "OK."]
    assert state["messages"][0]["delivery"] == "sent"


async def test_it_waits_for_a_gateway_that_is_not_yet_up(stack, connect):
    gateway = await stack.proxy(stack.gateway)
    await gateway.cut(refuse=True)
    client = await connect(wait=False, gateway=gateway.url + "/")
    state = await client.until(lambda state: "error" in state)
    assert (state["connection"], state["error"]["kind"]) == ("connecting", "unreachable")

    await gateway.release()
    await client.ready()

    assert "error" not in await client.until(lambda state: state["connection"] == "live")


async def test_closing_rejects_what_is_still_waiting(stack, connect):
    relay = await stack.proxy(stack.relay)
    client = await connect(relayUrl=relay.url)
    await relay.cut(refuse=True)
    await client.until(is_offline)
    sending = asyncio.create_task(client.send("Hi"))
    await client.shows("Hi")

    await client.close()

    with pytest.raises(ClientError, match="closed"):
        await sending
    assert (await client.state())["connection"] == "closed"
