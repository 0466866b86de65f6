from stepwire.relay import limits
from stepwire.relay.attachment import RESUMED
from stepwire.relay.protocol import Op
from tests.integration.relay.support import InProcessRelay, Nack, append
from tests.support import eventually


async def test_a_channel_resumes_with_exactly_what_was_missed(any_relay, channel):
    async with any_relay.client() as writer, any_relay.client() as reader:
        since = (await reader.attach(channel))["channelSerial"]
        await reader.send(action=Op.DETACH, channel=channel)
        await reader.next(Op.DETACHED)
        [serial] = await writer.publish(channel, {"data": ""})
        await writer.publish(channel, {"data": "passing", "extras": {"ephemeral": True}})
        for n in range(250):
            await writer.submit(channel, append(serial, f"{n} "))

        assert (await reader.attach(channel, channelSerial=since))["flags"] & RESUMED
        delivered = [(await reader.message())["data"] for _ in range(251)]
    assert delivered == ["", *(f"{n} " for n in range(250))]


async def test_resuming_repairs_a_stream_whose_start_the_client_never_saw(any_relay, channel):
    async with any_relay.client() as writer, any_relay.client() as reader:
        [serial] = await writer.publish(channel, {"data": "one "})
        since = (await writer.attach(channel))["channelSerial"]
        await writer.publish(channel, append(serial, "two "))
        await writer.publish(channel, append(serial, "three "))
        await reader.attach(channel, channelSerial=since)
        await writer.publish(channel, append(serial, "four"))
        assert await reader.text_until("four") == "one two three four"


async def test_a_position_that_the_log_never_held_is_not_resumed(any_relay, channel):
    async with any_relay.client() as client:
        [serial] = await client.publish(channel, {"data": "x"})
        position = int(serial.partition(":")[0])
        for since in (f"{position - 1:017d}", f"{position + 1:017d}", "from-another-server"):
            attached = await client.attach(channel, channelSerial=since)
            assert not attached["flags"] & RESUMED
            assert attached["error"]["code"] == 90003


async def test_a_position_past_the_resume_window_is_not_resumed(new_store, monkeypatch):
    monkeypatch.setattr(limits, "RESUME_WINDOW_S", 0)
    monkeypatch.setattr(limits, "CLEANUP_S", 0.02)
    async with InProcessRelay(new_store()) as relay:
        async with relay.client() as client:
            since = (await client.attach("chat"))["channelSerial"]
            await client.publish("chat", {"data": "missed"})

            async def refused():
                return not (await client.attach("chat", channelSerial=since))["flags"] & RESUMED

            await eventually(refused)
        assert await relay.data("chat") == ["missed"]


async def test_resent_frames_get_their_first_answer(any_relay, channel):
    async with any_relay.client() as first:
        [serial] = await first.publish(channel, {"data": ""})
        versions = [await first.publish(channel, append(serial, letter)) for letter in "ab"]
        async with any_relay.client(resume=first.key) as second:
            assert second.greeting["connectionId"] == first.greeting["connectionId"]
            for number, letter in enumerate("abc", 1):
                await second.submit(channel, append(serial, letter), number=number)
            assert [await second.reply() for _ in "abc"][:2] == versions
        await first.publish(channel, append(serial, "c"))  # late, on the socket it gave up
    assert await any_relay.data(channel) == ["abc"]


async def test_a_resent_append_never_lands_behind_later_ones(relay, channel):
    async with relay.client() as first:
        [serial] = await first.publish(channel, {"data": ""})
        await first.publish(channel, append(serial, "second"), number=2)
    async with relay.client(resume=first.key) as second:
        await second.submit(channel, append(serial, "first"), number=1)
        assert Nack((await second.next(Op.ACK, Op.NACK))["error"]).code == 50000


async def test_after_a_failed_resume_frame_numbers_may_start_again(relay, channel):
    async with relay.client(resume="from-another-server") as client:
        assert client.greeting["error"]["code"] == 80018
        for number in (1, 0, 1):
            await client.publish(channel, {"data": "x"}, number=number)
    assert len(await relay.history(channel)) == 3
