"""A conversation outlives its channel's history, and a ledger's outage."""

import httpx
import pytest

from stepwire import ClientSession, LedgerUnavailable
from stepwire.channel.relay import RelayLink
from stepwire.sessions.feeds.runtime import Runtime
from tests.integration.ledger.support import expire, write_turns
from tests.support import assert_all_agree, eventually, texts

APP = "tests.apps.agents:agent"


async def test_an_outage_never_passes_a_part_of_a_conversation_off_as_the_whole(
    start_stack, postgres
):
    url = postgres.new_url()
    stack = await start_stack(env={"STEPWIRE_LEDGER": url})
    await write_turns(stack.settings, "old", 2)
    await expire(stack, "old")
    await write_turns(stack.settings, "begun", 2)
    await expire(stack, "begun")
    await write_turns(stack.settings, "begun", 1, first=2)
    proxy = await stack.proxy(f"http://127.0.0.1:{postgres.port}")
    detour = url.replace(str(postgres.port), proxy.url.rpartition(":")[2])
    await proxy.cut(refuse=True)

    settings = stack.settings.model_copy(update={"ledger": detour})
    with pytest.raises(LedgerUnavailable):
        await ClientSession("begun", settings=settings).connect()
    async with ClientSession("old", settings=settings) as viewer:
        assert (viewer.messages, viewer.incomplete) == ([], True)  # it may as well be new
        await proxy.release()
        await eventually(lambda: len(viewer.messages) == 4 and not viewer.incomplete)


@pytest.mark.extended
async def test_a_long_conversation(start_stack, stock, monkeypatch):
    stack = await start_stack(APP, in_process=True)
    await write_turns(stack.settings, "short", 2)
    await write_turns(stack.settings, "long", 150, varied=True)
    expected = [text for n in range(150) for text in (f"Question {n}", f"Answer {n}")]

    read, history = [], RelayLink.history

    async def counting(self, channel, **options):
        async for message in history(self, channel, **options):
            read.append(channel)
            yield message

    with monkeypatch.context() as patch:
        patch.setattr(RelayLink, "history", counting)
        cold = Runtime(stack.settings)
        async with cold.feed("short"), cold.feed("long") as feed:
            assert texts(feed.conversation) == expected
        await cold.close()
    assert [name for name in read if not name.startswith("stepwire:")] == ["short", "long"]

    async with httpx.AsyncClient(base_url=stack.gateway.url) as http:
        newest = (await http.get("/api/history?sessionName=long")).json()
        too_many = await http.get("/api/history?sessionName=long&turns=501")
    assert (newest["messages"][0]["data"], newest["hasOlder"]) == ("Question 130", True)
    assert too_many.json() == {"error": "turns must be a number from 1 to 500."}

    monkeypatch.setattr("stepwire.sessions.client.gateway.MAX_PAGE_TURNS", 40)
    client, joiner = await stack.client("long"), await stock(stack, "long")
    assert texts(client) == texts(joiner) == expected
    await joiner.wait(await joiner.send("One more"))
    await assert_all_agree(stack, client, joiner)
