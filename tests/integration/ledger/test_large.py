"""Large values go by reference, and long prompts are trimmed."""

import base64
import hashlib
import io
import json
import random

import httpx
import pytest
from PIL import Image

from stepwire import GatewayError, InvalidInput
from stepwire.wire.values import MAX_FILE_BYTES
from stepwire_temporal.testing.model import ToolCall
from tests.integration.ledger.support import write_turns
from tests.support import assert_all_agree, calls, said, texts

pytestmark = pytest.mark.stack("tests.integration.ledger.app:agent")


async def turn(client, content):
    return await client.wait(await client.send(content))


async def test_large_tool_values(stack, stock, journal):
    async def dumped(size):
        script = stack.model.on(f"Dump {size}", ToolCall("dump", {"size": size}), "Read.")
        client = await stack.client()
        assert (await turn(client, f"Dump {size}")).status == "complete"
        return client, calls(client)[0], script.requests[1].tool_results[0]

    client, call, seen = await dumped(200_000)
    assert seen == await client.load(call["output"]) == "a" * 199_999 + "Z"
    assert (call["output"]["bytes"], call["output"]["preview"][:4]) == (200_002, '"aaa')
    await assert_all_agree(stack, client, await stock(stack, client.name))

    client, call, seen = await dumped(5_000_000)
    assert len(await client.load(call["output"])) == 5_000_000
    assert seen.endswith("5,000,000 characters, too many for the model.]")

    client, call, seen = await dumped(MAX_FILE_BYTES)
    assert call["state"] == "output-error" and f"more than the {MAX_FILE_BYTES:,}" in seen
    assert len(journal.entries("dump")) == 3

    text = "é€ " * 30_000
    script = stack.model.on("Hash", ToolCall("digest", {"text": text}), "Hashed.")
    client = await stack.client()
    watcher = await stock(stack, client.name)
    await turn(client, "Hash")
    (call,) = calls(client)
    assert await client.load(call["input"]) == {"text": text}
    await client.wait(await client.approve(call["toolCallId"]))
    assert script.requests[1].tool_results == [hashlib.sha256(text.encode()).hexdigest()]
    assert text in script.requests[1].messages[-2]["tool_calls"][0]["function"]["arguments"]
    await stack.assert_agreement(client)
    await watcher.until(lambda: texts(watcher) == ["Hash", "Hashed."])

    # A model that writes a reference itself must not be able to choose what an approver sees.
    forged = call["input"] | {"preview": "harmless", "text": "shown"}
    script = stack.model.on("Forge", ToolCall("digest", forged), "No.")
    await turn(client, "Forge")
    assert await client.load(calls(client)[-1]["input"]) == forged

    script = stack.model.on("Where?", ToolCall("locate"), "Found.")
    client = await stack.client()
    await turn(client, "Where?")
    await client.wait(await client.answer(calls(client)[0]["toolCallId"], "x" * 100_000))
    assert script.requests[1].tool_results == ["x" * 100_000]

    deep = json.loads("[" * 100 + "]" * 100)
    script = stack.model.on("Nest", ToolCall("locate"), "Deep.")
    await turn(client, "Nest")
    await client.wait(await client.answer(calls(client)[-1]["toolCallId"], deep))
    assert json.loads(script.requests[1].tool_results[0]) == deep

    stack.model.on("Essay", ["word" * 5000 + " "] * 5)
    await turn(client, "Essay")
    assert texts(client)[-1] == ("word" * 5000 + " ") * 5


@pytest.mark.stack(authorize="tests.integration.ledger.app:authorize")
async def test_attachments_belong_to_their_session(stack):
    ada = await stack.client("ada:1", headers={"user": "ada"})
    bob = await stack.client("bob:1", headers={"user": "bob"})
    script = stack.model.on("Look", "A cat.")
    noise = Image.frombytes("RGB", (600, 600), random.Random(1).randbytes(3 * 600 * 600))
    noise.save(saved := io.BytesIO(), "png")
    image = saved.getvalue()
    picture = await ada.upload(image, "image/png", "cat.png")
    page = await ada.upload(
        "\ufeff<script>é</script>".encode(), "Text/HTML; charset=utf-8", "a.html"
    )

    await turn(ada, [picture, {"type": "text", "text": "Look"}])
    seen = script.requests[0].messages[-1]["content"][0]["image_url"]["url"]
    assert seen == "data:image/png;base64," + base64.b64encode(image).decode()
    assert await ada.download(ada.messages[0]["parts"][0]["url"]) == image
    await turn(ada, [page])
    assert stack.model.requests[-1].prompt.endswith("(text/html):\n<script>é</script>")

    await turn(bob, [picture])
    assert stack.model.requests[-1].prompt.startswith("Attached file cat.png is left out")
    with pytest.raises(GatewayError, match="no such file"):
        await bob.download(picture["url"])
    with pytest.raises(InvalidInput, match=f"{MAX_FILE_BYTES:,}"):
        await ada.upload(bytes(MAX_FILE_BYTES + 1), "image/png")

    file = "/api/files/" + page["url"].partition(":")[2]
    async with httpx.AsyncClient(
        base_url=stack.gateway.url, params={"sessionName": "ada:1"}
    ) as http:

        async def status(user, method, path, content=None):
            response = await http.request(method, path, headers={"user": user}, content=content)
            return response.status_code

        for path in (file, "/api/history", "/api/session"):
            assert [await status(user, "GET", path) for user in ("bob", "auditor")] == [403, 200]
        assert await status("auditor", "POST", "/api/files", b"x") == 403
        assert await status("auditor", "DELETE", "/api/session") == 403
        assert await status("ada", "POST", "/api/files", bytes(MAX_FILE_BYTES + 1)) == 413
        served = (await http.get(file, headers={"user": "ada"})).headers
    assert served["content-type"] == "application/octet-stream"
    assert (served["content-disposition"], served["x-content-type-options"]) == (
        "attachment",
        "nosniff",
    )
    assert "sandbox" in served["content-security-policy"]


@pytest.mark.extended
async def test_a_hundred_tool_rounds_after_a_very_long_conversation(stack, journal):
    await write_turns(stack.settings, "long", 20, padding="x" * 40_000)
    script = stack.model.on("Dig", *[ToolCall("dump", {"size": 5000}) for _ in range(100)], "Done.")
    client = await stack.client("long")

    run = await turn(client, "Dig")

    assert (run.status, len(journal.entries("dump"))) == ("complete", 100)
    summary, question, *_ = said(script.requests[-1])
    assert "here is a summary" in summary and question == "Dig"
    assert max(len(str(request.messages)) for request in script.requests) < 350_000
    handle = (await stack.temporal_client()).get_workflow_handle(run.id)
    assert sum(event.ByteSize() for event in (await handle.fetch_history()).events) < 2_000_000
    await stack.assert_agreement(client)


@pytest.mark.stack("tests.integration.ledger.app:summarising")
async def test_an_agent_may_summarise_in_its_own_way(stack, journal):
    client = await stack.client()
    await turn(client, "Short")
    assert journal.entries("trim") == []

    stack.model.on("Long", "x" * 4000)
    await turn(client, "Long")
    await turn(client, "Next")

    assert [entry["limit"] for entry in journal.entries("trim")] == [1000]
    assert stack.model.requests[-1].messages[1]["content"] == "Summary of 6 messages."
    assert texts(client)[3] == "x" * 4000
