"""The TypeScript client and the ledger."""

import pytest

from stepwire_temporal.testing.model import ToolCall
from tests.integration.ledger.support import expire, write_turns
from tests.support import calls, texts

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module", params=[False, True], ids=["relay", "hosted"])
def hosted(request):
    return request.param


@pytest.mark.extended
async def test_expired_turns_come_from_the_ledger_page_by_page(stack, connect, hosted):
    name, turns = stack.session_name(), 2 if hosted else 45  # the imitation limits the rate
    await write_turns(stack.settings, name, turns, varied=True)
    await expire(stack, name)
    expected = [text for n in range(turns) for text in (f"Question {n}", f"Answer {n}")]

    client = await connect(name)
    await client.shows(*expected[-40:])
    await client.send("More")
    while (await client.state())["hasOlder"]:
        await client.loadOlder()

    assert not (await client.shows(*expected, "More", "OK."))["incomplete"]


async def test_large_values_export_and_deletion(stack, connect):
    script = stack.model.on("Where?", ToolCall("locate"), "Found.")
    client = await connect()
    watcher = await connect(client.name)
    await client.sendFile("Read", "long.txt", "text/plain", "é", 100_000)
    url = (await watcher.rests("complete"))["messages"][0]["parts"][0]["url"]
    assert "é" * 100_000 in stack.model.requests[-1].prompt
    assert await watcher.downloadText(url) == "é" * 100_000

    await client.send("Where?")
    (call,) = calls(await client.rests("complete", "suspended"))
    await client.answer(call["toolCallId"], {"output": "x" * 70_000})
    (call,) = calls(await watcher.rests("complete", "complete"))
    assert [await watcher.load(call["output"])] == script.requests[1].tool_results == ["x" * 70_000]
    assert texts(await client.export()) == ["Read", "OK.", "Where?", "Found."]

    await client.delete()

    await watcher.shows()
    await client.shows()
    await client.send("Afresh")
    await watcher.shows("Afresh", "OK.")
    await (await connect(client.name)).shows("Afresh", "OK.")
