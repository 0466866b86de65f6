"""Retention removes what is old, but for open runs and what the ledger lacks."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from stepwire.relay import limits
from stepwire.relay.records import END, position_text
from tests.integration.relay.support import (
    BROWSER,
    InProcessRelay,
    append,
    event,
    play_turn,
    question,
    run_event,
    saved,
    token,
    with_format_1,
)
from tests.support import eventually

RETENTION = timedelta(seconds=0.05)


@pytest.fixture
async def brief(new_store):
    async with InProcessRelay(new_store(), retention=RETENTION) as relay:
        yield relay


async def until_holds(relay, channel, data):
    async def holds():
        return await relay.data(channel) == data

    await eventually(holds)


async def sweep(relay):
    """Wait until the relay has looked at all that was published so far, and found it old."""
    for _ in range(2):  # the first sweep may still be under way when it has removed this channel
        async with relay.client() as client:
            await client.publish("plain", {"data": "not a turn"})
        await until_holds(relay, "plain", [])


async def last_serial(relay, channel):
    return (await relay.history(channel))[-1]["serial"]


async def test_a_turn_stays_until_the_ledger_has_all_of_it(brief, channel):
    async with brief.client() as agent:
        await play_turn(agent, channel, 1)
        first_end = await last_serial(brief, channel)
        second_stream = await play_turn(agent, channel, 2)
        [unanswered] = await agent.publish(channel, question(3))
        await sweep(brief)
        assert len(await brief.history(channel)) == 9
        assert await brief.metric("unsaved_channels") >= 1

        for serial in (second_stream, first_end):
            await agent.publish(channel, saved(serial))
        await sweep(brief)
        assert await brief.data(channel) == ["question 2", None, "", None, "question 3"]

        await agent.publish(channel, saved(unanswered))
        await until_holds(brief, channel, [])


async def test_a_channel_that_cannot_be_read_keeps_no_other_from_expiring(sqlite_url):
    async with InProcessRelay(sqlite_url) as relay, relay.client() as client:
        await client.publish("damaged", {"data": "first in every sweep"})
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as file, file:
        file.execute("UPDATE messages SET body = x'00'")

    async with InProcessRelay(sqlite_url, retention=RETENTION) as relay:
        await sweep(relay)

        assert await relay.data("plain") == []


async def test_an_open_run_stays_though_it_is_saved(brief, channel):
    async with brief.client() as agent:
        await play_turn(agent, channel, 1)
        serial = await play_turn(agent, channel, 2, end=False)
        await agent.publish(channel, append(serial, "still "))
        await agent.publish(channel, saved(serial))
        await sweep(brief)
        await agent.publish(channel, append(serial, "going"))
    assert await brief.data(channel) == ["question 2", None, "still going"]


async def test_it_never_claims_to_keep_all_whatever_a_client_asks(brief, channel):
    async with brief.client() as client:
        attached = await client.attach(channel, params={"stepwireKeepsAll": "1"})
    assert attached["params"] == {"stepwireRules": "1"}


async def test_a_late_stop_keeps_nothing(brief, channel):
    async with brief.client() as agent:
        await play_turn(agent, channel, 1)
        end = await last_serial(brief, channel)
        await agent.publish(channel, event("ai-cancel", {"run-id": "run-1"}))
        await agent.publish(channel, saved(end))
    await until_holds(brief, channel, [])


async def test_a_stop_stays_while_the_run_of_its_saved_message_has_yet_to_start(brief, channel):
    async with brief.client() as agent:
        [asked] = await agent.publish(channel, question(1))
        await agent.publish(channel, event("ai-cancel", {"input-codec-message-id": "question-1"}))
        await agent.publish(channel, saved(asked))
    await sweep(brief)
    assert [message["name"] for message in await brief.history(channel)][-1:] == ["ai-cancel"]


async def test_notes_about_the_ledger_never_expire(brief):
    async with brief.client() as agent:
        await agent.publish("stepwire:ledger:notes", {"data": "kept"})
    await sweep(brief)
    assert await brief.data("stepwire:ledger:notes") == ["kept"]


async def test_only_the_agent_can_say_what_is_saved_and_only_of_the_past(brief, channel):
    async with brief.client() as agent, brief.client(token("ada", {channel: BROWSER})) as browser:
        await browser.attach(channel)
        [asked] = await agent.publish(channel, question(1))
        assert (await browser.refusal(channel, saved(asked))).code == 40160
        assert (await agent.refusal(channel, saved("all of it"))).code == 40003

        await agent.publish(channel, saved(position_text(END)))
        await agent.publish(channel, question(2))
        heard = [(await browser.message())["data"] for _ in range(2)]
        assert heard == ["question 1", "question 2"]
    await sweep(brief)
    assert await brief.data(channel) == ["question 2"]


async def test_what_is_saved_outlasts_a_restart(new_store):
    async with InProcessRelay(new_store()) as relay:
        async with relay.client() as agent:
            [asked] = await agent.publish("chat", question(1))
            await agent.publish("chat", question(2))
            await agent.publish("chat", saved(asked))
        relay.options["retention"] = RETENTION
        await relay.restart()
        await until_holds(relay, "chat", ["question 2"])


@pytest.mark.parametrize("new_store", ["sqlite", "redis"], indirect=True)  # all that it had
@pytest.mark.parametrize("is_used_again", [False, True])
async def test_what_the_first_release_stored_counts_as_saved(new_store, caplog, is_used_again):
    async with InProcessRelay(with_format_1(new_store()), retention=RETENTION) as relay:
        if not is_used_again:
            # Its first question is a turn of its own, and the run of its second is still open.
            await until_holds(relay, "chat", ["question 1", None, "old"])
        else:
            async with relay.client() as agent:
                [ended] = await agent.publish("chat", run_event("ai-run-end", 1))
                await agent.publish("chat", question(2))
                await sweep(relay)
                assert await relay.data("chat") == ["question 1", None, "old", None, "question 2"]
                await agent.publish("chat", saved(ended))
            await until_holds(relay, "chat", ["question 2"])
    assert not caplog.text


async def test_an_abandoned_turn_goes_after_its_grace_with_a_warning(
    brief, channel, monkeypatch, caplog
):
    async with brief.client() as client:
        await client.publish(channel, question(1))
    monkeypatch.setattr(limits, "UNSAVED_GRACE_S", 0.05)
    await sweep(brief)
    await until_holds(brief, channel, [])
    await sweep(brief)
    assert f"Removed turns of {channel!r}" in caplog.text


async def test_the_imitation_of_hosted_ably_goes_by_age_alone(sqlite_url):
    async with InProcessRelay(sqlite_url, hosted=True, retention=RETENTION) as relay:
        async with relay.client() as client:
            await client.publish("test:chat", question(1))
        await until_holds(relay, "test:chat", [])
