"""A feed that starts from a snapshot behaves as one that has folded the whole log."""

import asyncio
import base64
import random
from collections import Counter

import pytest

from stepwire.channel.link import AttachResult
from stepwire.encryption import Keyring, key_id_of
from stepwire.fold import window
from stepwire.fold.conversation import Conversation
from stepwire.fold.prompt import chat_messages, prompt_drafts
from stepwire.fold.run import Run
from stepwire.ledger import Ledger, turns
from stepwire.ledger.reencryption import scan_ledger
from stepwire.ledger.snapshots import SNAPSHOT_RECORD
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.feeds import history as loading
from stepwire.sessions.feeds.buffer import FoldBuffer
from stepwire.sessions.feeds.saved_feed import SavedFeed, Saver
from stepwire.sessions.feeds.summary import summarize
from stepwire.wire.message import Message
from tests.support import eventually
from tests.unit.fold.channel import history
from tests.unit.fold.histories import LongChannel


class PaperRelay:
    """A connection and its link to one channel, which keeps what the rules do not refuse."""

    def __init__(self):
        self.lost = asyncio.Event()
        self.whole = FoldBuffer(keeps_unsaved=False)
        self.keeps_all = False
        self.stored = []
        self._deliver = lambda message: None

    async def link(self):
        return self

    async def attach(self, channel, deliver):
        self._deliver = deliver
        return AttachResult(None, self.lost, enforces_rules=True, keeps_all=self.keeps_all)

    async def history(self, channel, **_):
        for raw in reversed(history(self.stored)):
            yield Message.from_ably(raw)

    async def publish(self, *_):
        """Only the word that a turn is saved."""

    def hold_appends(self, *_):
        """It delivers each at once all the same."""

    def take(self, raw):
        verdict, _ = self.whole.apply(Message.from_ably(raw))
        if verdict and verdict.kind != "refuse":
            self.stored.append(raw)
            self._deliver(Message.from_ably(raw))


class WatchedSaver(Saver):
    async def finish(self):
        while self._tasks:
            await asyncio.gather(*self._tasks)


@pytest.fixture
async def ledger(tmp_path):
    opened = Ledger(f"sqlite:///{tmp_path}/ledger.db")
    yield opened
    await opened.close()


@pytest.fixture
def saver():
    yield (saver := WatchedSaver())
    saver.close()


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(window, "_TURNS_PER_SNAPSHOT", 2)


def name_of(node):
    return node and (node.first_id if isinstance(node, Run) else node.draft.key)


def prompt(conversation, run):
    return chat_messages(prompt_drafts(conversation.tree, run))


def describe(conversation, *, only=None):
    """All that is known of each run, message and event, or of those that `only` has too."""
    only, state, tree = only or conversation, conversation.state, conversation.tree
    ids = only.state.message_ids | only.runs_by_id.keys() | only.state.early_cancels
    runs = {key: conversation.runs_by_id[key] for key in only.runs_by_id}
    tables = (state.ended, state.served, state.waiting, state.forks)
    sets = (state.message_ids, state.withdrawn, state.retried, state.early_cancels)
    return {
        "open": (state.runs, [*state.streams], state.stoppable, state.last_start),
        "tables": [[item for item in table.items() if item[0] in ids] for table in tables],
        "sets": [each & ids for each in sets],
        "runs": [
            (key, r.status, r.withdrawn, r.cancel_requested, r.messages) for key, r in runs.items()
        ],
        "owners": [(key, name_of(tree.owners[key])) for key in only.tree.owners],
        "siblings": [[*map(name_of, tree.siblings[tree.owners[key]])] for key in only.tree.owners],
        "end": name_of(tree.end),
    }


def counted(conversation):
    received = conversation.received.items()
    return {key: event.serial for key, (event, verdict) in received if verdict.kind == "count"}


def assert_is_end_of(part: Conversation, whole: Conversation):
    assert describe(part) == describe(whole, only=part)
    assert part.messages == whole.messages[-len(part.messages) :]
    for run in [*part.runs_by_id.values()][-2:]:
        ours, all_of_it = prompt(part, run), prompt(whole, whole.runs_by_id[run.id])
        assert ours == all_of_it[len(all_of_it) - len(ours) :]


async def cold_feed(relay, name, ledger, saver, about=()):
    feed = SavedFeed(relay, name, ledger, saver)
    await feed.load(about)
    return feed


@pytest.mark.extended
async def test_a_snapshot_and_the_tail_behave_as_the_whole_log(ledger, saver):
    seen = Counter()
    for seed in range(10):
        name, relay, rng = f"chat:{seed}", PaperRelay(), random.Random(seed)
        whole = relay.whole.conversation
        feed = await cold_feed(relay, name, ledger, saver)
        for raw in LongChannel(seed).live:
            before, start = feed.conversation, feed._buffer.start
            relay.take(raw)
            if rng.random() < 0.3:
                continue  # so that deliveries pile up behind one that needs older turns
            await saver.finish()
            assert feed.conversation is before, seed
            seen["extended"] += feed._buffer.start != start
            if raw["name"] == "ai-run-end":
                seen["partial"] += not feed.is_whole
                assert_is_end_of(feed.conversation, whole)
                assert summarize(feed._buffer) == summarize(relay.whole), seed
                if rng.random() < 0.8:
                    await feed.write_settled()
                    await saver.finish()
            if rng.random() < 0.01:
                old = rng.choice([*whole.runs_by_id] or [""])
                await feed.recall([old])
                assert old in feed.conversation.runs_by_id or not old, seed
            if rng.random() < 0.1:
                feed = await cold_feed(relay, name, ledger, saver)

        runs = dict(feed.conversation.runs_by_id)
        seen["recalled"] += not feed.is_whole
        await feed.recall()
        assert describe(feed.conversation) == describe(whole), seed
        assert feed.conversation.messages == whole.messages, seed
        assert counted(whole).items() <= counted(feed.conversation).items(), seed
        assert all(feed.conversation.runs_by_id[key] is run for key, run in runs.items()), seed
        for run in rng.sample([*feed.conversation.runs_by_id.values()], 8):
            assert prompt(feed.conversation, run) == prompt(whole, whole.runs_by_id[run.id]), seed
    assert seen["partial"] > 50
    assert min(seen["extended"], seen["recalled"]) > 2


async def calm_session(ledger, saver):
    """A relay that has had a dozen plain turns, all of them saved, and their channel."""
    relay, channel = PaperRelay(), LongChannel(1, turns=0)
    feed = await cold_feed(relay, "chat", ledger, saver)
    for _ in range(12):
        known = len(channel.live)
        channel.calm_turn()
        for raw in channel.live[known:]:
            relay.take(raw)
        await feed.write_settled()
        await saver.finish()
    return relay, channel


@pytest.mark.parametrize(
    "change",
    [
        {"format": "2"},
        {"digests": "?x"},
        {"cuts": []},
        {"cuts": None},
        {"heading": "Hi"},
        {"start": "0002"},
        {"start": "9999"},
        {"start": None},
    ],
    ids=str,
)
async def test_an_unknown_or_stale_snapshot_is_ignored_and_made_again(ledger, saver, change):
    relay, channel = await calm_session(ledger, saver)
    assert not (await cold_feed(relay, "chat", ledger, saver)).is_whole
    record = await ledger.records.get("chat", SNAPSHOT_RECORD, "")
    await ledger.records.put("chat", SNAPSHOT_RECORD, "", record.value | change)

    feed = await cold_feed(relay, "chat", ledger, saver)
    assert feed.conversation.messages == channel.conversation.messages
    await feed.write_settled()
    await saver.finish()

    assert not (await cold_feed(relay, "chat", ledger, saver)).is_whole


async def test_a_snapshot_is_erased_with_its_session_and_never_written_again(ledger, saver):
    await calm_session(ledger, saver)
    snapshot, _ = await ledger.snapshots.recent("chat")

    await ledger.erase("chat", through="9999")
    await ledger.snapshots.put("chat", snapshot, as_of=snapshot["through"])

    assert await ledger.records.in_session("chat") == []


async def test_a_snapshot_is_reencrypted_with_the_rest(ledger, saver):
    relay, _ = await calm_session(ledger, saver)
    keyring = Keyring(base64.b64encode(bytes(32)).decode())

    async for _ in scan_ledger(ledger.database, keyring):
        pass

    query = f"SELECT body FROM stepwire_records WHERE kind = '{SNAPSHOT_RECORD}'"
    body = await ledger.database.run(lambda connection: connection.exec_driver_sql(query).scalar())
    assert key_id_of(body) == keyring.first_id
    keyed = Ledger(str(ledger.database.url), keyring)
    assert not (await cold_feed(relay, "chat", keyed, saver)).is_whole
    await keyed.close()


@pytest.mark.extended
async def test_a_long_reading_of_the_ledger_is_not_taken_for_an_outage(ledger, saver, monkeypatch):
    relay, channel = await calm_session(ledger, saver)
    relay.keeps_all, run = True, ledger.database.run

    async def slowly(work):
        await asyncio.sleep(0.1)
        return await run(work)

    monkeypatch.setattr(turns, "_SEGMENTS_PER_PIECE", 1)
    monkeypatch.setattr(loading, "_LEDGER_WAIT", 1)
    monkeypatch.setattr(ledger.database, "run", slowly)
    feed = await cold_feed(relay, "chat", ledger, saver, about=None)

    assert feed.conversation.messages == channel.conversation.messages
    assert not feed._lacks_ledger


async def test_a_reading_that_an_erasure_overtakes_gives_nothing(ledger, saver, monkeypatch):
    await calm_session(ledger, saver)
    run = ledger.database.run

    async def then_erase(work):
        monkeypatch.setattr(ledger.database, "run", run)
        piece = await run(work)
        await ledger.erase("chat")
        return piece

    monkeypatch.setattr(turns, "_SEGMENTS_PER_PIECE", 1)
    monkeypatch.setattr(ledger.database, "run", then_erase)

    assert (await ledger.turns.page("chat")).messages == []


async def change_ledger(ledger, statement):
    await ledger.database.run(lambda connection: connection.exec_driver_sql(statement))


async def test_a_stop_reaches_its_run_while_an_edit_waits_for_the_ledger(ledger, saver):
    relay, channel = await calm_session(ledger, saver)
    del relay.stored[0]  # as the retention would
    feed = await cold_feed(relay, "chat", ledger, saver)
    relay.take(channel.agent("run-start", "open", invocation_id="open"))
    run = AgentRun(feed, "open", "open")
    await run.load()
    await change_ledger(ledger, "ALTER TABLE stepwire_sessions RENAME TO away")

    relay.take(channel.say("edit", "Again", fork_of=channel.conversation.messages[0]["id"]))
    relay.take(channel.cancel(run_id="open"))

    assert run.abort_signal.reason == "cancelled"
    await eventually(lambda: feed._channel_has_start is False)
    await change_ledger(ledger, "ALTER TABLE away RENAME TO stepwire_sessions")
    await saver.finish()
    assert describe(feed.conversation) == describe(channel.conversation)


@pytest.mark.parametrize("fault", ["out", "hung", "emptied"])
async def test_the_channel_stands_in_for_older_turns_that_the_ledger_cannot_give(
    ledger, saver, fault, monkeypatch
):
    relay, channel = await calm_session(ledger, saver)
    feed = await cold_feed(relay, "chat", ledger, saver)
    assert not feed.is_whole
    if fault == "hung":
        monkeypatch.setattr(loading, "_LEDGER_WAIT", 0.05)
        monkeypatch.setattr(ledger.database, "run", lambda work: asyncio.Event().wait())
    elif fault == "out":
        await change_ledger(ledger, "ALTER TABLE stepwire_sessions RENAME TO away")
    else:
        await change_ledger(ledger, "DELETE FROM stepwire_sessions")

    first = channel.conversation.messages[0]["id"]
    relay.take(channel.say("edit", "Again", fork_of=first))
    await saver.finish()

    assert describe(feed.conversation) == describe(channel.conversation)
