"""The AI SDK's chunks follow a fold without reading the whole reply for each change."""

from types import SimpleNamespace

from stepwire.fold.conversation import Conversation
from stepwire.wire.message import Message
from stepwire_temporal.gateway.protocols.ai_sdk.chunks import ChunkWriter
from stepwire_temporal.gateway.protocols.ai_sdk.messages import Reply
from tests.unit.fold.channel import Channel
from tests.unit.fold.histories import RandomChannel


def updates(channel, *, every=1, rereading=False):
    """The chunks of each run, after every so many deliveries."""
    feed, writers = SimpleNamespace(conversation=Conversation()), {}
    for count, raw in enumerate(channel.live, 1):
        feed.conversation.apply(Message.from_ably(raw))
        for run in () if count % every else feed.conversation.runs_by_id.values():
            writer = writers[run] = writers.get(run) or ChunkWriter(feed, Reply(run, []))
            if rereading:
                writer._changes = None
            yield [*writer.update()]


def test_the_chunks_are_those_that_the_whole_reply_would_give():
    for seed in range(60):
        channel, every = RandomChannel(seed, roles=seed % 2, moves=150), 1 + seed % 5

        whole = [*updates(channel, every=every, rereading=True)]

        assert [*updates(channel, every=every)] == whole, seed


def test_a_reply_that_gains_and_changes_parts_is_read_whole_only_at_first(monkeypatch):
    channel, readings, items = Channel(), [], Reply.items
    monkeypatch.setattr(Reply, "items", lambda reply: readings.append(reply) or items(reply))
    channel.agent("run-start", "run")
    for number in range(50):
        channel.output("run", "reply", {"kind": "data-row"}, number)
        channel.output("run", "reply", {"kind": "data-progress", "id": "bar"}, number)

    chunks = [chunk for update in updates(channel) for chunk in update]

    assert [chunk["data"] for chunk in chunks[1:]] == sorted([*range(50)] * 2)
    assert len(readings) == 2
