import pytest

from stepwire.relay.protocol import Op
from stepwire.wire.identity import AGENT_ID
from tests.integration.relay.support import BROWSER, append, play_turn, question, run_event, token


async def test_a_stream_reaches_both_formats_and_history(any_relay, channel):
    async with any_relay.client() as writer, any_relay.client(format="msgpack") as reader:
        await reader.attach(channel)
        [serial] = await writer.publish(channel, {"name": "text", "data": ""})
        words = [f"{n}·" for n in range(150)]
        for word in words:
            await writer.submit(channel, append(serial, word))
        versions = [(await writer.reply())[0] for _ in words]
        delivered = [await reader.message() for _ in range(151)]

    assert [each["data"] for each in delivered] == ["", *words]
    assert [each["version"]["serial"] for each in delivered] == sorted({serial, *versions})
    [stored] = await any_relay.history(channel)
    assert (stored["action"], stored["name"], stored["data"]) == (1, "text", "".join(words))
    assert stored["version"]["serial"] == versions[-1]


async def test_a_late_joiner_first_gets_the_whole_text(any_relay, channel):
    async with any_relay.client() as writer, any_relay.client() as reader:
        [serial] = await writer.publish(channel, {"data": ""})
        await writer.publish(channel, append(serial, "one "))
        await reader.attach(channel)
        await writer.publish(channel, append(serial, "two "))
        await writer.publish(channel, append(serial, "three"))
        delivered = [await reader.message() for _ in range(2)]
    assert [(m["action"], m["data"]) for m in delivered] == [(1, "one two "), (5, "three")]


async def test_many_interleaved_streams_keep_their_text(any_relay, channel):
    async with any_relay.client() as writer:
        serials = await writer.publish(channel, *[{"data": ""}] * 20)
        for letter in "abcdefgh":
            for serial in serials:
                await writer.submit(channel, append(serial, letter))
        for _ in range(160):
            await writer.reply()
    assert await any_relay.data(channel) == ["abcdefgh"] * 20


async def test_update_and_delete_replace_only_the_given_fields(any_relay, channel):
    async with any_relay.client() as client:
        original = {"name": "n", "data": "[1]", "encoding": "json", "extras": {"a": 1}}
        first, second = await client.publish(channel, original, original)
        await client.publish(channel, {"action": 1, "serial": first, "data": "plain"})
        await client.publish(channel, {"action": 2, "serial": second})
        assert (await client.refusal(channel, append(second, "x"))).code == 40000
        assert (await client.refusal(channel, append("unknown", "x"))).code == 40400
    updated, deleted = await any_relay.history(channel)
    assert (updated["name"], updated["data"], updated["extras"]) == ("n", "plain", {"a": 1})
    assert "encoding" not in updated
    assert deleted["action"] == 2


async def test_bytes_are_raw_in_msgpack_and_base64_in_json(relay, channel):
    async with relay.client(format="msgpack") as client:
        await client.attach(channel)
        [serial] = await client.publish(channel, {"data": b"\xff"})
        await client.publish(channel, append(serial, b"\x00"))
        assert [(await client.message())["data"] for _ in range(2)] == [b"\xff", b"\x00"]
        assert (await client.refusal(channel, append(serial, "text"))).code == 40013
    [stored] = await relay.history(channel)
    assert (stored["data"], stored["encoding"]) == ("/wA=", "base64")


async def test_echo_can_be_turned_off(relay, channel):
    async with relay.client(echo="false") as quiet, relay.client() as other:
        await quiet.attach(channel)
        await quiet.publish(channel, {"data": "own"})
        await other.publish(channel, {"data": "other"})
        assert (await quiet.message())["data"] == "other"


async def test_replies_keep_the_order_of_the_frames(relay, channel):
    async with relay.client() as client:
        await client.submit(channel, {"data": "slow: it is stored"})
        await client.submit("[bad", {"data": "quick: it is refused"})
        await client.send(action=Op.PRESENCE, channel=channel, msgSerial=2)
        replies = [await client.read() for _ in range(3)]
    assert [(r["action"], r["msgSerial"]) for r in replies] == [(1, 0), (2, 1), (2, 2)]


async def test_a_repeated_id_gets_its_first_serial_before_the_rules_see_it(any_relay, channel):
    async with any_relay.client(token("alice")) as alice, any_relay.client(token("bob")) as bob:
        batch = [question(1, id="base:0"), question(1, id="base:1")]
        serials = await alice.publish(channel, *batch)
        assert await bob.publish(channel, question(2, id="base:0")) != serials[:1]
        assert await alice.publish(channel, *batch) == serials
        assert (await alice.refusal(channel, question(1, id="new:0"))).code == 40900
    assert len(await any_relay.history(channel)) == 3


async def test_the_rules_refuse_a_whole_batch(any_relay, channel):
    browser = token("alice", {channel: BROWSER})
    batch = [question(1), run_event("ai-run-start", 1)]
    async with any_relay.client(browser) as client:
        attached = await client.attach(channel, params={"agent": "test"})
        nack = await client.refusal(channel, *batch)
    response = await any_relay.request("POST", f"/channels/{channel}/messages", browser, json=batch)

    assert attached["params"] == {"agent": "test", "stepwireRules": "1", "stepwireKeepsAll": "1"}
    assert (nack.code, nack.status) == (40900, 409)
    assert response.status_code == 409
    assert response.json()["error"]["message"] == str(nack)
    assert await any_relay.history(channel) == []


async def test_pipelined_publishes_are_judged_in_order(any_relay, channel):
    async with any_relay.client() as agent:
        serial = await play_turn(agent, channel, 1, end=False)
        await agent.submit(channel, append(serial, "in time"))
        await agent.submit(channel, run_event("ai-run-end", 1))
        await agent.submit(channel, append(serial, " too late"))
        replies = [await agent.next(Op.ACK, Op.NACK) for _ in range(3)]
    assert [reply["action"] for reply in replies] == [Op.ACK, Op.ACK, Op.NACK]
    assert (await any_relay.data(channel))[2] == "in time"


async def test_only_agent_events_of_a_key_holder_are_stamped(relay, channel):
    async with relay.client() as agent, relay.client(token(None, {"*": BROWSER})) as anonymous:
        await play_turn(agent, channel, 1)
        assert (await anonymous.refusal(channel, run_event("ai-run-start", 2))).code == 40900
    senders = [message.get("clientId") for message in await relay.history(channel)]
    assert senders == [None, AGENT_ID, AGENT_ID, AGENT_ID]


@pytest.mark.parametrize("name", ["a/b c", "чат:ü", "100%"])
async def test_rest_publishes_and_appends_on_any_name(relay, name):
    path = "/channels/" + "".join(f"%{byte:02X}" for byte in name.encode()) + "/messages"
    [serial] = (await relay.request("POST", path, json={"data": "a"})).json()["serials"]
    patched = await relay.request("PATCH", f"{path}/{serial}", json={"action": 5, "data": "b"})
    latest = (await relay.request("GET", f"{path}/{serial}")).json()
    assert (latest["data"], latest["version"]["serial"]) == ("ab", patched.json()["versionSerial"])
    assert await relay.data(name) == ["ab"]
