"""A relay that loads a channel's rules from a snapshot judges as one that has read it all."""

import random
from collections import Counter

import orjson
import pytest

from stepwire.fold import window
from stepwire.fold.rules import Rules
from stepwire.fold.window import Window
from stepwire.relay import limits
from stepwire.relay.rules import SNAPSHOT_KEY, ChannelRules
from stepwire.wire.message import Message
from tests.integration.relay.support import (
    InProcessRelay,
    append,
    play_turn,
    question,
    run_event,
    stream,
)
from tests.support import eventually
from tests.unit.fold.channel import history
from tests.unit.fold.histories import LongChannel


def replayed(rules, deliveries):
    for raw in history(deliveries):
        if raw["serial"] >= rules.window.start:
            rules.apply(Message.from_ably(raw))
    return rules


@pytest.mark.extended
def test_rules_from_a_snapshot_give_the_same_verdicts_or_ask_for_the_whole_log():
    seen = Counter()
    for seed in range(30):
        whole, rules, rng = Rules(), ChannelRules(), random.Random(seed)
        stored, snapshot = [], None
        for raw in LongChannel(seed).live:
            message = Message.from_ably(raw)
            if rng.random() < 0.05:
                snapshot = orjson.loads(orjson.dumps(rules.window.snapshot()))
            if snapshot and rng.random() < 0.05:
                rules = replayed(ChannelRules(Window.from_snapshot(snapshot)), stored)
            reason = rules.refusal([message])
            if rules.needs_whole_log:
                seen["whole"] += 1
                rules = replayed(ChannelRules(), stored)
                reason = rules.refusal([message])
            seen["partial"] += bool(rules.window.start)

            assert reason == whole.refusal([message]), seed
            if reason is None:
                assert rules.apply(message) == whole.apply(message), seed
                assert rules.state.runs == whole.state.runs, seed
                stored.append(raw)
    assert seen["partial"] > 2000
    assert seen["whole"] > 30


async def test_a_restarted_relay_reads_only_the_last_turns_and_still_knows_the_first(
    any_relay, channel, monkeypatch
):
    monkeypatch.setattr(window, "_TURNS_PER_SNAPSHOT", 2)
    async with any_relay.client() as client:
        first_stream, *_ = [await play_turn(client, channel, turn) for turn in range(12)]
    stored = await any_relay.history(channel)
    assert len(stored) == 12 * 4
    to_reencrypt = [body.key async for page in any_relay.app._hub.store.bodies() for body in page]
    assert SNAPSHOT_KEY in to_reencrypt

    judged, apply = [], ChannelRules.apply
    monkeypatch.setattr(ChannelRules, "apply", lambda *both: judged.append(both) or apply(*both))
    late_append = append(first_stream, "late")
    for turn, (late, reason) in enumerate(
        [
            (question(0), "is taken"),
            (stream(0), "The run has ended"),
            (run_event("ai-run-suspend", 0), "The run has ended"),
            (late_append, "This message is closed"),
        ],
        start=12,
    ):
        await any_relay.restart()
        judged.clear()
        async with any_relay.client() as client:
            await play_turn(client, channel, turn)
            assert len(judged) < len(stored) * 2 / 3
            assert reason in str(await client.refusal(channel, late))

    async with any_relay.client() as client:
        assert "no message" in str(await client.refusal(channel, append(SNAPSHOT_KEY, "x")))
    response = await any_relay.request("GET", f"/channels/{channel}/messages/{SNAPSHOT_KEY}")
    assert response.status_code == 404

    (await any_relay.request("DELETE", f"/channels/{channel}")).raise_for_status()
    await any_relay.restart()
    async with any_relay.client() as client:
        await play_turn(client, channel, 0)


async def test_idle_channels_are_bounded_by_bytes(sqlite_url, monkeypatch):
    monkeypatch.setattr(limits, "CLEANUP_S", 0.02)
    monkeypatch.setattr(limits, "MAX_IDLE_BYTES", 25_000)
    async with InProcessRelay(sqlite_url) as relay, relay.client() as client:
        for number in range(6):
            await client.publish(f"notes:{number}", {"name": "note", "data": "x" * 10_000})

        async def only_two_are_left():
            return await relay.metric("channels") == 2

        await eventually(only_two_are_left)
