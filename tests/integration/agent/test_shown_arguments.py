"""The arguments that any client shows are those that the tool gets."""

import json

import pytest

from stepwire_temporal.testing.model import ToolCall
from tests.e2e.client_js import driver
from tests.support import calls, states

pytestmark = pytest.mark.stack("tests.apps.payments:agent")

BIG = 1234567890123456789
WRITTEN = (
    f'{{"account": 1, "payee": {{"name": "Ann", "iban": "ignored"}}, "notify": "no", '
    f'"notes": [{-BIG}, "{BIG}", 7], "account": {BIG}}}'
)
READ = {"account": BIG, "payee": {"name": "Ann"}, "notify": False, "notes": [-BIG, str(BIG), 7]}
IN_JAVASCRIPT = READ | {"account": str(BIG), "notes": [str(-BIG), str(BIG), 7]}


async def test_every_client_shows_what_runs(stack, stock):
    made = [
        ToolCall("transfer", WRITTEN, id="pay"),
        ToolCall("highlight", {"row": BIG}, id="row"),
        ToolCall("transfer", {"account": BIG, "notes": "x" * 50_000}, id="large"),
    ]
    script = stack.model.on("Pay", made, "Paid.")
    chat = await stock(stack, use_chat=True)
    live = await stock(stack, chat.session)
    python = await stack.client(chat.session)
    waiting = ["approval-requested", "input-available", "approval-requested"]

    await chat.send_message("Pay")
    await python.until(lambda: states(python) == waiting and python.runs[0].status == "suspended")

    assert [call["input"] for call in calls(python)[:2]] == [READ, {"row": BIG}]
    reference = calls(python)[2]["input"]
    shown = [IN_JAVASCRIPT, {"row": str(BIG)}, reference]
    for viewer in (chat, live, await stock(stack, chat.session)):
        await viewer.until(lambda viewer=viewer: states(viewer) == waiting)
        assert [call["input"] for call in calls(viewer)] == shown

    async with driver.Node() as node:
        ours = driver.Client(node, chat.session)
        await ours.connect({"gateway": stack.gateway.url, "session": chat.session})
        try:
            assert [call["input"] for call in calls(await ours.rests("suspended"))] == shown
            assert (await ours.load(reference))["account"] == str(BIG)
            await ours.approve("pay")
            await ours.answer("row", {"output": None})
            await ours.deny("large")
            result = calls(await ours.rests("complete"))[0]["output"]
        finally:
            await ours.close()

    assert result == list(IN_JAVASCRIPT.values())
    assert json.loads(script.requests[1].tool_results[0]) == list(READ.values())
