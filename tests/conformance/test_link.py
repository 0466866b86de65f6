"""What every `Link` must do: in process, on `websockets`, and on the `ably` package."""

import asyncio
import uuid
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta
from urllib.parse import quote

import pytest

from stepwire import Caller, ChannelUnavailable, ConfigurationError, Refused, Settings
from stepwire.channel import link as link_module
from stepwire.channel.ably import AblyLink
from stepwire.channel.connection import Connection, open_link
from stepwire.channel.relay import InProcessLink, WebSocketLink
from stepwire.channel.tokens import agent_token, caller_token
from stepwire.relay import attachment
from stepwire.relay.channel import Channel
from stepwire.wire.identity import AGENT_ID
from stepwire.wire.message import Action, Message
from stepwire_temporal.testing.proxy import Proxy
from tests.integration.relay.support import KEY, TIMEOUT, InProcessRelay, MountedRelay, ServedRelay

FORMS = {
    "in-process": InProcessLink,
    "websockets": WebSocketLink,
    "websockets-mounted": WebSocketLink,
    "ably": AblyLink,
}
on_our_relay = pytest.mark.parametrize("form", list(FORMS)[:3], scope="module")
on_a_socket = pytest.mark.parametrize("form", list(FORMS)[1:], scope="module")


@pytest.fixture(scope="module", params=FORMS)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def served(form, tmp_path_factory):
    store = f"sqlite:///{tmp_path_factory.mktemp('relay')}/relay.db"
    if form == "in-process":
        yield None
        return
    kind = MountedRelay if form == "websockets-mounted" else ServedRelay
    with kind(store, hosted=form == "ably") as relay:
        yield relay


class Service:
    """A relay, and links to it that end with the test."""

    def __init__(self, relay, cleanup):
        self.relay, self.url, self.cleanup = relay, relay.url, cleanup

    def access(self, key=KEY):
        settings = Settings(key=key, relay_url="http://127.0.0.1")
        return settings.require_channel()._replace(relay_url=self.url)

    async def link(self, make_token=agent_token, key=KEY):
        async def get_token():
            return make_token(self.access(key))

        link = await open_link(get_token)
        self.cleanup.push_async_callback(link.close)
        return link

    async def caller(self, session, life=timedelta(minutes=1), **options):
        caller = Caller("ada", **options)
        return await self.link(lambda access: caller_token(access, caller, session, life))

    async def proxy(self):
        """Later links go through it."""
        proxy = await self.cleanup.enter_async_context(Proxy(self.url))
        self.url = self.url.replace(f"http://127.0.0.1:{self.relay.port}", proxy.url)
        return proxy


@pytest.fixture
async def service(served, tmp_path):
    async with AsyncExitStack() as cleanup:
        relay = served or await cleanup.enter_async_context(
            InProcessRelay(f"sqlite:///{tmp_path}/relay.db")
        )
        yield Service(relay, cleanup)


@pytest.fixture
def name():
    return uuid.uuid4().hex


class Inbox(asyncio.Queue):
    def deliver(self, message):
        self.put_nowait(message)

    async def next(self):
        return await asyncio.wait_for(self.get(), TIMEOUT)


async def attached(link, name):
    inbox = Inbox()
    inbox.attachment = await link.attach(name, inbox.deliver)
    return inbox


async def stored(link, name, **options):
    return [message.data async for message in link.history(name, **options)]


def texts(*values):
    return [Message(name="note", data=value) for value in values]


async def test_the_token_and_the_server_decide_the_form(service, form, name):
    link = await service.link()

    assert type(link) is FORMS[form]
    attachment = (await attached(link, name)).attachment
    assert attachment.enforces_rules is attachment.keeps_all is (form != "ably")


async def test_a_host_that_logs_at_info_gets_no_token_and_no_text(service, name, caplog):
    caplog.set_level("INFO")
    token = agent_token(service.access())
    link = await service.link(lambda _: token)

    await link.publish(name, texts("private"))

    assert await stored(link, name) == ["private"]
    assert token.token not in caplog.text
    assert "private" not in caplog.text


@pytest.mark.parametrize("data", ["", "é 😀", {"a": [1, None]}, 7, None], ids=repr)
async def test_a_message_arrives_and_is_stored_as_it_was_sent(service, name, data):
    link = await service.link()
    inbox = await attached(link, name)
    sent = Message(name="note", data=data, transport={"a": "1"}, codec={"b": "2"})

    [serial] = await link.publish(name, [sent])

    arrived = await inbox.next()
    stamps = {"serial": serial, "version": serial, "timestamp": arrived.timestamp}
    assert arrived == replace(sent, client_id=AGENT_ID, **stamps)
    assert arrived.timestamp > 0
    assert [message async for message in link.history(name)] == [arrived]


async def test_publishes_land_in_the_order_of_their_calls(service, name):
    link = await service.link()
    inbox, sent = await attached(link, name), [str(number) for number in range(10)]

    serials = await asyncio.gather(*(link.publish(name, texts(text)) for text in sent))

    assert serials == sorted(serials)
    assert [(await inbox.next()).data for _ in sent] == sent


async def test_a_batch_id_lands_once_even_from_another_link(service, name):
    first, second = await service.link(), await service.link()

    serials = await first.publish(name, texts("a", "b"), "batch")

    assert await second.publish(name, texts("a", "b"), "batch") == serials
    assert await stored(first, name) == ["b", "a"]


async def test_appends_and_updates_change_a_message_in_place(service, name):
    writer, reader = await service.link(), await service.link()
    [serial] = await writer.publish(name, texts("one "))
    inbox = await attached(reader, name)

    versions = [serial]
    for action, data in [(Action.APPEND, "two "), (Action.APPEND, "three"), (Action.UPDATE, "new")]:
        versions += await writer.publish(name, [Message(action=action, serial=serial, data=data)])

    arrived = [await inbox.next() for _ in range(3)]
    assert [(each.action, each.data) for each in arrived] == [
        (Action.UPDATE, "one two "),  # since the reader missed the start
        (Action.APPEND, "three"),
        (Action.UPDATE, "new"),
    ]
    assert [serial, *(each.version for each in arrived)] == versions == sorted(set(versions))
    assert await stored(reader, name) == ["new"]


async def new_stream(link, name):
    stream = Message(name="note", data="", transport={"a": "1"}, codec={"b": "2"})
    [stream.serial] = await link.publish(name, [stream])
    return stream


async def until_note(inbox, text):
    """All that arrives ahead of the note with that text."""
    arrived = []
    while (message := await inbox.next()).data != text:
        arrived.append(message)
    return arrived


async def test_a_writer_gets_its_own_appends_as_and_where_a_reader_does(service, name):
    writer, other = await service.link(), await service.link()
    inboxes = [await attached(link, name) for link in (writer, other)]
    streams = [await new_stream(writer, name) for _ in range(2)]

    for text in ("é", "😀", '"'):
        appends = [writer.append(name, stream, text) for stream in streams]
        await asyncio.gather(*appends, other.publish(name, texts("between")))
    await writer.publish(name, texts("end"))

    own, others = [await until_note(inbox, "end") for inbox in inboxes]
    if inboxes[0].attachment.enforces_rules:
        assert own == others
    for arrived in (own, others):
        for stream in streams:
            assert "".join(m.data for m in arrived if m.serial == stream.serial) == 'é😀"'
    assert (await stored(other, name))[-2:] == ['é😀"'] * 2


async def test_a_writer_that_attached_late_gets_its_stream_whole(service, name):
    link = await service.link()
    stream = await new_stream(link, name)
    await link.append(name, stream, "one ")
    inbox = await attached(link, name)

    for text in ("two ", "three"):
        await link.append(name, stream, text)

    arrived = [await inbox.next() for _ in range(2)]
    assert [(each.action, each.data) for each in arrived] == [
        (Action.UPDATE, "one two "),
        (Action.APPEND, "three"),
    ]


@on_our_relay
async def test_a_refused_append_costs_no_other_and_many_long_ones_fit(service, name):
    link, text = await service.link(), "\x00" * 12_000
    streams = [await new_stream(link, name) for _ in range(10)]
    unknown = replace(streams[0], serial="unknown")

    appends = [link.append(name, stream, text) for stream in (unknown, *streams)]
    refusal, *_ = await asyncio.gather(*appends, return_exceptions=True)

    assert isinstance(refusal, Refused)
    assert await stored(link, name) == [text] * len(streams)


@on_our_relay
@pytest.mark.parametrize("cause", ["another message", "request", "flush", "time"])
async def test_held_appends_come_merged_and_in_their_place(service, name, cause, monkeypatch):
    monkeypatch.setattr(attachment, "HOLD_S", 3600)
    writer, reader = await service.link(), await service.link()
    inbox = await attached(reader, name)
    stream = await new_stream(writer, name)
    assert (await inbox.next()).data == ""
    reader.hold_appends(name, True)
    await attached(reader, f"{name}-other")  # by when the relay has read the request

    if cause == "time":
        monkeypatch.setattr(attachment, "HOLD_S", 0.05)
    await asyncio.gather(*(writer.append(name, stream, text) for text in ("one ", "two")))
    if cause == "request":
        reader.hold_appends(name, False)
    elif cause == "flush":
        assert await reader.flush(name)
        assert not inbox.empty()
    elif cause == "another message":
        await writer.publish(name, texts("next"))

    merged = await inbox.next()
    assert (merged.action, merged.data) == (Action.UPDATE, "one two")
    if cause == "request":
        await writer.append(name, stream, " three")
        assert (await inbox.next()).data == " three"


async def test_a_flush_says_whether_all_that_is_stored_has_arrived(service, form, name):
    writer, reader = await service.link(), await service.link()
    assert not await reader.flush(name)
    inbox = await attached(reader, name)
    await writer.publish(name, texts("a", "b"))

    assert await reader.flush(name) is (form != "ably")
    assert form == "ably" or inbox.qsize() == 2


async def test_an_ephemeral_message_is_delivered_and_not_stored(service, name):
    link = await service.link()
    inbox = await attached(link, name)

    await link.publish(name, [Message(name="note", data="passing", ephemeral=True)])

    assert (await inbox.next()).ephemeral
    assert await stored(link, name) == []


@pytest.mark.parametrize(
    ("count", "size"), [(3, 1), (8, 1), (11, 1), (3, 40_000)], ids=["few", "8", "many", "large"]
)
async def test_history_has_each_message_before_the_attach_once(service, name, count, size):
    link, sent = await service.link(), [f"{number:0{size}}" for number in range(count)]
    for text in sent:
        await link.publish(name, texts(text))
    inbox = await attached(link, name)
    await link.publish(name, texts("after"))

    assert await stored(link, name, until=inbox.attachment.position, page_size=2) == sent[::-1]
    assert await stored(link, name, page_size=5) == ["after", *sent[::-1]]


async def test_a_second_attach_has_a_new_position_and_takes_over(service, name):
    link = await service.link()
    first = await attached(link, name)
    await link.publish(name, texts("before"))
    assert (await first.next()).data == "before"

    second = await attached(link, name)
    await link.publish(name, texts("after"))

    assert await stored(link, name, until=second.attachment.position) == ["before"]
    assert (await second.next()).data == "after"
    assert first.empty()


async def test_a_detach_ends_delivery_on_its_channel_alone(service, name):
    link = await service.link()
    left, kept = await attached(link, name), await attached(link, f"{name}-other")

    await link.detach(name)
    for channel in (name, f"{name}-other"):
        await link.publish(channel, texts(channel))

    assert (await kept.next()).data == f"{name}-other"
    assert left.empty()
    assert not link.lost.is_set()


async def test_no_message_and_no_receiver_can_cost_another_message(service, name, caplog):
    link, inbox = await service.link(), Inbox()

    def deliver(message):
        inbox.deliver(message)
        if message.name == "fails":
            raise ValueError("a receiver's fault")

    await link.attach(name, deliver)
    names = ["error", "fails", "last"]
    await link.publish(name, [Message(name=each) for each in names])

    assert [(await inbox.next()).name for _ in names] == names
    assert "a receiver's fault" in caplog.text


@pytest.mark.parametrize("odd", ["test:a/b?c#d%2F", "test:é", ".."])
async def test_a_channel_may_have_any_name(service, odd):
    link = await service.link()

    await link.publish(odd, texts(odd))

    assert await stored(link, odd) == [odd]


async def test_a_caller_speaks_as_themselves_in_their_session_alone(service, name):
    ada, reader = await service.caller(name), await service.caller(name, rights=["read"])
    inbox = await attached(reader, name)

    [serial] = await ada.publish(name, texts("mine"))

    assert (await inbox.next()).client_id == Caller("ada").client_id
    for refused in (
        lambda: reader.publish(name, texts("x")),
        lambda: ada.publish(name, [Message(action=Action.APPEND, serial=serial, data="x")]),
        lambda: ada.publish(name, [Message(name="note", client_id=AGENT_ID)]),
        lambda: ada.publish("other", texts("x")),
        lambda: attached(ada, "other"),
        lambda: stored(ada, "other"),
        lambda: ada.erase(name),
    ):
        with pytest.raises(Refused):
            await refused()
    await attached(ada, name)
    assert await stored(ada, name) == ["mine"]


async def test_a_link_publishes_for_a_caller_with_the_caller_s_rights_alone(service, name):
    link = await service.link()
    inbox = await attached(link, name)
    ada = caller_token(service.access(), Caller("ada"), name)
    reader = caller_token(service.access(), Caller("bo", rights=["read"]), name)

    serials = await link.publish_as(ada, name, texts("é", {"a": 1}), "batch")

    assert await link.publish_as(ada, name, texts("é", {"a": 1}), "batch") == serials
    arrived = [await inbox.next() for _ in serials]
    assert [(each.serial, each.client_id) for each in arrived] == [
        (serial, ada.client_id) for serial in serials
    ]
    for token, channel in [(reader, name), (ada, "other")]:
        with pytest.raises(Refused, match="lacks 'publish'"):
            await link.publish_as(token, channel, texts("x"), "another")
    assert await stored(link, name) == [{"a": 1}, "é"]


async def test_a_wrong_key_is_a_configuration_error(service):
    with pytest.raises(ConfigurationError, match=r"refused us: .* not signed with the relay's key"):
        await service.link(key="app.key:short")


@pytest.mark.extended_except("websockets-mounted")
async def test_a_link_outlives_its_first_token(service, name):
    tokens = []

    def make_token(access):
        life = timedelta(seconds=60 if tokens else 2)
        tokens.append(caller_token(access, Caller("ada"), name, life))
        return tokens[-1]

    link = await service.link(make_token)
    inbox = await attached(link, name)
    unrenewed = await service.link(lambda _: tokens[0])
    await asyncio.wait_for(unrenewed.lost.wait(), TIMEOUT)

    await link.publish(name, texts("still here"))
    assert (await inbox.next()).data == "still here"
    assert await stored(link, name) == ["still here"]


async def test_a_closed_link_does_nothing_and_leaves_no_task(service, name):
    await (await service.link()).close()  # the relay's own tasks, and the imports, are now there
    before = asyncio.all_tasks()
    link = await service.link()
    await attached(link, name)
    await stored(link, name)

    await link.close()

    assert link.lost.is_set()
    for call in (link.publish(name, texts("x")), attached(link, name), stored(link, name)):
        with pytest.raises(ChannelUnavailable):
            await call
    if left := asyncio.all_tasks() - before:
        assert not (await asyncio.wait(left, timeout=3))[1]


async def test_a_gap_in_a_channel_ends_its_attachment_and_no_other(service, form, name):
    link = await service.link()
    erased, other = await attached(link, name := f"test:{name}"), await attached(link, f"{name}2")
    await link.publish(name, texts("x"))

    await service.relay.request("DELETE", f"/channels/{quote(name)}")

    await asyncio.wait_for(erased.attachment.ended.wait(), TIMEOUT)
    await link.publish(f"{name}2", texts("goes on"))
    assert (await other.next()).data == "goes on"
    await link.close()
    assert other.attachment.ended.is_set()


@pytest.mark.parametrize("is_append", [False, True], ids=["publish", "append"])
async def test_a_silence_ends_the_link_and_all_that_waits_on_it(
    service, name, monkeypatch, is_append
):
    link = await service.link()
    stream = await new_stream(link, name)
    monkeypatch.setattr(Channel, "submit", lambda *_: None)
    patient = asyncio.create_task(link.publish(name, texts("x")))
    await stored(link, name)
    monkeypatch.setattr(link_module, "REQUEST_TIMEOUT", 0.05)

    with pytest.raises(ChannelUnavailable):
        await (link.append(name, stream, "y") if is_append else link.publish(name, texts("y")))

    assert link.lost.is_set()
    with pytest.raises(ChannelUnavailable):
        await asyncio.wait_for(patient, 3)


async def test_a_connection_replaces_its_link_when_that_is_lost(service, name):
    connection = Connection(lambda: asyncio.sleep(0, agent_token(service.access())))
    service.cleanup.push_async_callback(connection.close)
    first, same = await asyncio.gather(connection.link(), connection.link())
    await first.close()

    await (await connection.link()).publish(name, texts("x"))

    assert first is same is not await connection.link()


@on_a_socket
async def test_a_dropped_link_neither_resends_nor_logs_its_text(service, name, caplog):
    direct, proxy = await service.link(), await service.proxy()
    link, inbox = await service.link(), await attached(direct, name)
    stream = await new_stream(link, name)
    await proxy.hold(replies_only=True)
    appending = asyncio.ensure_future(link.append(name, stream, "private"))
    assert [(await inbox.next()).data for _ in range(2)] == ["", "private"]

    await proxy.cut()
    await proxy.release()

    with pytest.raises(ChannelUnavailable):
        await asyncio.wait_for(appending, 3)
    await link.close()
    assert await stored(await service.link(), name) == ["private"]
    assert not caplog.text


@on_a_socket
async def test_a_server_that_refuses_the_socket_is_unavailable_at_once(service):
    await (await service.proxy()).cut(refuse=True)

    with pytest.raises(ChannelUnavailable, match=service.url):
        await asyncio.wait_for(service.link(), 3)


@on_our_relay
async def test_the_rules_refuse_with_their_reason(service, name):
    link = await service.link()
    run = {"run-id": "run", "invocation-id": "run"}
    for event in ("ai-run-start", "ai-run-end"):
        await link.publish(name, [Message(name=event, transport=run)])

    with pytest.raises(Refused, match="ended"):
        await link.publish(name, [Message(name="ai-run-suspend", transport=run)])

    assert len(await stored(link, name)) == 2


@on_our_relay
async def test_erasing_leaves_no_history(service, name):
    link = await service.link()
    await link.publish(name, texts("x"))

    await link.erase(name)

    assert await stored(link, name) == []
