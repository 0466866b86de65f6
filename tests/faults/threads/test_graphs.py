"""The stock `langgraph-sdk` against graphs."""

import asyncio

import pytest

from stepwire_temporal.testing.model import Gate, Hang
from tests.integration.threads.support import asking, messages_in, new_thread, streamed_texts
from tests.support import eventually

pytestmark = pytest.mark.extended


@pytest.mark.stack("tests.integration.langgraph.apps:steps")
@pytest.mark.filterwarnings("ignore:Request failed, attempting reconnect")
async def test_waiting_clients_get_their_answer_through_crashes(stack, connect):
    stack.model.on("first", "Kept. ")
    stack.model.on("second", ["Lost", Hang()], ["Whole ", gate := Gate(), "answer."])
    sdk, parts, created = await connect(stack), [], []
    thread = await new_thread(sdk)

    async def follow():
        run_id = (await eventually(lambda: created))[0]["run_id"]
        async for part in sdk.runs.join_stream(thread, run_id, stream_mode="messages-tuple"):
            parts.append(part)

    async with asyncio.TaskGroup() as clients:
        waiting = sdk.runs.wait(thread, "steps", input=asking("Go"), on_run_created=created.append)
        waiting = clients.create_task(waiting)
        clients.create_task(follow())
        await eventually(lambda: streamed_texts(parts) == ["Kept. ", "Lost"])
        await stack.worker.restart()
        await eventually(lambda: streamed_texts(parts) == ["Kept. ", "Whole "])
        await stack.gateway.restart()
        gate.open()

    assert messages_in(waiting.result()) == [
        ("human", "Go"),
        ("ai", "Kept. "),
        ("ai", "Whole answer."),
    ]
    assert streamed_texts(parts) == ["Kept. ", "Whole answer."]
