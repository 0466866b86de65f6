"""The TypeScript client on the imitation of hosted Ably, where each region has its own order."""

import asyncio
from uuid import uuid4

import pytest

from stepwire_temporal.testing.model import ToolCall
from tests.e2e.client_js.driver import ClientError
from tests.support import calls

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def hosted():
    return True


@pytest.mark.extended
async def test_messages_that_cross_show_in_one_order(connect):
    one = await connect()
    two = await connect(one.name)

    await asyncio.gather(one.send("From one"), two.send("From two"))

    states = [await tab.rests("complete", "complete") for tab in (one, two)]
    states.append(await (await connect(one.name)).rests("complete", "complete"))
    assert states[0]["messages"] == states[1]["messages"] == states[2]["messages"]


async def test_of_answers_that_cross_both_tabs_show_the_one_that_counted(stack, connect):
    stack.model.on("Refund", ToolCall("refund", {"order": "1"}), "Settled.")
    one = await connect()
    two = await connect(one.name)
    await one.send("Refund")
    await one.rests("suspended")
    call_id = calls(await two.rests("suspended"))[0]["toolCallId"]

    approval, denial = await asyncio.gather(
        one.approve(call_id), two.deny(call_id), return_exceptions=True
    )

    assert isinstance(approval, ClientError) != isinstance(denial, ClientError)
    expected = "output-denied" if isinstance(approval, ClientError) else "output-available"
    for tab in (one, two):
        assert calls(await tab.rests("complete"))[0]["state"] == expected


@pytest.mark.extended
@pytest.mark.parametrize("name", ["{}", "test:{}-elsewhere"])
async def test_a_bare_name_and_history_from_another_region(connect, name):
    client = await connect(name.format(uuid4()))
    await client.send("Hi")
    await client.shows("Hi", "OK.")

    await (await connect(client.name)).shows("Hi", "OK.")
