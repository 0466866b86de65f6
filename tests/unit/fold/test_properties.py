"""Seeded random histories: both folds, and every kind of viewer, show the same conversation."""

from collections import Counter
from functools import cache

import pytest

from stepwire.fold.prompt import chat_messages, prompt_drafts
from tests.unit.fold.channel import history
from tests.unit.fold.folds import kinds, shown
from tests.unit.fold.histories import RandomChannel

SEEDS = range(120)
channel_for = cache(RandomChannel)


def test_the_histories_hold_what_they_are_meant_to(python):
    seen = Counter()
    for channel in map(channel_for, SEEDS):
        summary = python.fold(channel.live)
        seen.update(kinds(summary))
        seen.update(run["status"] for run in summary["runs"])
        seen.update(s for run in summary["runs"] for step in run["steps"].values() for s in step)
        replies = [
            each for run in channel.conversation.runs_by_id.values() for each in run.messages
        ]
        seen.update(part.get("state") for each in replies for part in each["parts"])
        seen["fork"] += sum(key in channel.state.served for key in channel.state.forks)
        seen.update(summary["notTaken"].values())
        seen["retry"] += len(channel.state.retried)
        seen["branch"] += any(
            len(nodes) > 1 for nodes in channel.conversation.tree.siblings.values()
        )
        seen["late append"] += sum(
            raw.get("action") == 5 and kind == "refuse"
            for raw, kind in zip(channel.live, kinds(summary), strict=True)
        )

    wanted = ["ignore", "refuse", "repeat", "suspended", "cancelled", "error", "superseded"]
    wanted += ["output-denied", "approval-responded", "fork", "branch", "late append"]
    wanted += ["retry", "refused", "discarded", "busy", "skipped"]
    assert {name: seen[name] for name in wanted if seen[name] < 5} == {}


def test_both_folds_give_the_same_verdicts_and_conversation(python, typescript):
    for seed in SEEDS:
        live = channel_for(seed).live
        ours, theirs = python.fold(live), typescript.fold(live)

        assert kinds(theirs) == kinds(ours), seed
        assert shown(theirs) == shown(ours), seed
        assert theirs["settled"] == ours["settled"], seed


def test_both_folds_agree_where_calls_wait_for_a_role_or_wait_again(python, typescript):
    returns = 0
    for seed in range(60):
        channel = RandomChannel(seed, roles=True, moves=150)
        ours, theirs = python.fold(channel.live), typescript.fold(channel.live)

        assert (kinds(theirs), shown(theirs)) == (kinds(ours), shown(ours)), seed
        for run in channel.conversation.runs_by_id.values():
            returns += len(run.returns)
            keys = [draft.key for draft in prompt_drafts(channel.conversation.tree, run)]
            assert run.turned_away or {d.key for d in run.drafts if not d.refusal} <= {*keys}, seed
    assert returns > 10


@pytest.mark.parametrize("server", ["hosted", "relay"])
def test_a_late_joiner_agrees_with_a_live_viewer(language, python, server):
    for seed in SEEDS:
        live = channel_for(seed).live
        expected = python.fold(live)
        if server == "relay":
            live = [
                raw for raw, kind in zip(live, kinds(expected), strict=True) if kind != "refuse"
            ]

        assert shown(language.fold(history(live))) == shown(expected), seed


@pytest.mark.extended
def test_joining_or_catching_up_at_any_moment_gives_the_same(language, python):
    for seed in SEEDS[:3]:
        live = channel_for(seed).live
        expected = shown(python.fold(live))
        for moment in range(len(live)):
            # History is read a little after the attach, so it overlaps the live messages.
            attached = {raw["serial"] for raw in live[:moment]}
            stored = [raw for raw in history(live[: moment + 5]) if raw["serial"] in attached]
            assert shown(language.fold(stored + live[moment:])) == expected, (seed, moment)

            before_gap = live[: max(0, moment - 12)]
            settled = language.fold(before_gap)["settled"]
            missed = [raw for raw in stored if raw["serial"] >= settled]
            caught_up = language.fold(before_gap + missed + live[moment:])
            assert shown(caught_up) == expected, (seed, moment)


def test_snapshots_made_bit_by_bit_equal_those_made_at_once(typescript):
    for seed in SEEDS[:50]:
        live = channel_for(seed, reuse_ids=False).live
        watched = typescript.call("watch", live)

        assert watched["live"] == typescript.call("watch", history(live))["live"], seed
        assert watched["keepsIdentity"], seed


@pytest.mark.extended
def test_a_first_paint_from_any_page_cut_is_right(typescript):
    partial_paints = 0
    for seed in range(160):
        channel = RandomChannel(seed, reuse_ids=False, short_runs=seed % 3 > 0)
        whole, *paints = typescript.call("firstPaints", history(channel.live))
        for paint in filter(None, paints):
            partial_paints += 1
            for name, key in (("messages", "key"), ("runs", "id")):
                painted = {each[key] for each in paint[name]}
                assert paint[name] == [each for each in whole[name] if each[key] in painted], seed
            assert paint["runs"] == whole["runs"][len(whole["runs"]) - len(paint["runs"]) :], seed
            assert all(run in paint["runs"] for run in whole["runs"] if run["status"] == "active")
    assert partial_paints > 100


def test_each_tool_call_in_a_prompt_has_exactly_one_result():
    calls_seen = 0
    for seed in SEEDS:
        conversation = channel_for(seed).conversation
        for run in conversation.runs_by_id.values():
            awaited = []
            for message in chat_messages(prompt_drafts(conversation.tree, run)):
                if message["role"] == "tool":
                    assert message["tool_call_id"] == awaited.pop(0), seed
                    calls_seen += 1
                else:
                    assert not awaited, seed
                    awaited = [call["id"] for call in message.get("tool_calls", [])]
                    assert len(set(awaited)) == len(awaited), seed
            assert not awaited, seed
    assert calls_seen > 100
