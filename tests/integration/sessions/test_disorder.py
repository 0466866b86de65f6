"""However hosted Ably's regions order a channel, a feed and the ledger end up in serial order."""

import asyncio
import random

import pytest

from stepwire import Refused
from stepwire.channel.link import AttachResult
from stepwire.sessions.agent.invocation import find_input
from stepwire.sessions.feeds import feed as feeds
from stepwire.sessions.feeds.feed import Feed
from stepwire.sessions.feeds.saved_feed import SavedFeed, Saver
from stepwire.wire.identity import AGENT_ID
from stepwire.wire.message import ERASURE, Message
from tests.integration.ledger.support import closing_ledger, fold
from tests.integration.ledger.test_buffer import picture
from tests.support import texts
from tests.unit.fold.channel import Channel, history
from tests.unit.fold.folds import TypeScriptFold
from tests.unit.fold.histories import RandomChannel

SEEDS = range(40)


class Region:
    """A connection and its link, on which the test says what is delivered and what is stored."""

    def __init__(self):
        self.lost = asyncio.Event()
        self.stored = []

    async def link(self):
        self.lost.clear()
        return self

    async def attach(self, channel, deliver):
        self._deliver = deliver
        return AttachResult(None, self.lost, enforces_rules=False)

    def hold_appends(self, channel, is_held):
        """Hosted Ably cannot."""

    async def history(self, channel, **_):
        for raw in reversed(self.stored):
            yield Message.from_ably(raw)

    async def deliver(self, *deliveries):
        for raw in deliveries:
            self._deliver(Message.from_ably(raw))
        await asyncio.sleep(0)


def shuffled(live, seed):
    """Each delivery is up to six places late."""
    rng = random.Random(seed)
    return [live[i] for i in sorted(range(len(live)), key=lambda i: i + rng.uniform(0, 6))]


def in_serial_order(live):
    return picture(fold(map(Message.from_ably, history(live))))


async def attached(region):
    feed = Feed(region, "chat:1")
    await feed.sync()
    return feed


def begun():
    channel = Channel()
    channel.say("u1", "Hi")
    channel.agent("run-start", "r1", input_codec_message_id="u1", parent="u1")
    return channel


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(feeds, "CROSSING_TIME", 0)
    monkeypatch.setattr("stepwire.sessions.feeds.saved_feed.CROSSING_TIME", 0)


async def test_any_order_of_delivery_folds_as_history_does():
    for seed in SEEDS:
        live, region = RandomChannel(seed).live, Region()
        feed = await attached(region)
        for raw in shuffled(live, seed):
            await region.deliver(raw)
        assert picture(feed.conversation) == in_serial_order(live), seed


@pytest.mark.extended
def test_any_order_of_delivery_shows_the_same_in_typescript():
    with TypeScriptFold() as typescript:
        for seed in SEEDS:
            live = RandomChannel(seed).live
            expected = typescript.call("watch", history(live))["live"]
            assert typescript.call("watch", shuffled(live, seed))["live"] == expected, seed


async def test_a_reconnection_finds_what_was_overtaken_before_it():
    for seed in SEEDS:
        live, region = RandomChannel(seed).live, Region()
        feed = await attached(region)
        await region.deliver(*shuffled(live, seed)[:45])
        region.stored = shuffled(history(live), seed)
        region.lost.set()
        await feed.sync()
        assert picture(feed.conversation) == in_serial_order(live), seed
        assert not feed._buffer.has_gap


async def test_the_ledger_gets_what_was_still_on_its_way_when_it_was_saved(tmp_path):
    async with closing_ledger(f"sqlite:///{tmp_path}/ledger.db") as ledger:
        for seed in SEEDS[:10]:
            live, region = RandomChannel(seed).live, Region()
            feed = SavedFeed(region, f"chat:{seed}", ledger, Saver())
            await feed.sync()
            newest = 0
            for count, raw in enumerate(shuffled(live, seed), 1):
                await region.deliver(raw)
                newest = max(newest, live.index(raw))
                if count % 10 == 0:
                    region.stored = history(live[: newest + 1])
                    await feed.write_settled()
            saved = await ledger.turns.page(feed.name)
            rest = [raw for raw in history(live) if raw["serial"] > saved.complete_through]
            assert saved.messages
            whole = fold([*saved.messages, *map(Message.from_ably, rest)])
            assert picture(whole) == in_serial_order(live), seed


async def test_listeners_hear_a_late_stop_and_all_of_the_text_once():
    channel, region = begun(), Region()
    feed = await attached(region)
    stream = channel.output("r1", "m1", {"kind": "text"}, "", stream="true", status="streaming")
    channel.change(stream, "One ")
    stop = channel.cancel(run_id="r1")
    channel.agent("step-start", "r1", step_id="s1")
    early = [raw for raw in channel.live if raw is not stop]
    heard = []

    with feed.listening(heard.append):
        await region.deliver(*early)
        (run,) = feed.conversation.runs
        await region.deliver(stop, channel.change(stream, "two"))

    updates = [update for update in heard if update]
    assert run.cancel_requested  # a run that a caller holds stays current
    assert [type(update.event).__name__ for update in updates].count("Cancel") == 1
    assert "".join(update.text for update in updates) == "One two"


async def test_an_approval_is_not_acted_on_until_an_earlier_denial_has_had_its_time(monkeypatch):
    monkeypatch.setattr(feeds, "CROSSING_TIME", 0.2)
    channel, region = begun(), Region()
    feed = await attached(region)
    call = {"toolCallId": "c1"}
    channel.output("r1", "m1", {"kind": "tool-input", "toolName": "refund"} | call, "{}")
    channel.output("r1", "m1", {"kind": "tool-approval-request", "approvalId": "a1"} | call)
    channel.agent("run-suspend", "r1")
    await region.deliver(*channel.live)
    denial, approval = (
        channel.input(
            "m1",
            {"kind": "tool-approval-response", "approved": approved} | call,
            run_id="r1",
            event_id=approved,
        )
        for approved in ("false", "true")
    )

    await region.deliver(approval)
    assert feed.conversation.received["true"].verdict.kind == "count"
    finding = asyncio.create_task(find_input(feed, "true"))
    await asyncio.sleep(0)
    await region.deliver(denial)

    with pytest.raises(Refused, match="already decided"):
        await finding


async def test_a_late_transient_chunk_is_heard():
    channel, region = begun(), Region()
    feed = await attached(region)
    chunk = channel.output("r1", "m1", {"kind": "data-tick", "transient": "true"}, "1")
    channel.say("u2", "More")
    await region.deliver(*(raw for raw in channel.live if raw is not chunk))
    heard = []

    with feed.listening(heard.append):
        await region.deliver(chunk)

    assert [update.event.data for update in heard] == ["1"]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0), (0, 2, 1)])
async def test_a_deletion_voids_exactly_what_came_before_it(order):
    channel, region = Channel(), Region()
    channel.say("u1", "Secret")
    channel.publish(ERASURE, AGENT_ID, {})
    channel.say("u2", "Afresh")
    feed = await attached(region)

    for index in order:
        await region.deliver(channel.live[index])

    assert texts(feed.conversation) == ["Afresh"]
