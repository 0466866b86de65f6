"""A steer enters the prompt once. If it was accepted, it is answered."""

import pytest

from stepwire_temporal.testing.model import Hang, ToolCall
from tests.integration.investigations.support import (
    APP,
    controls,
    crash,
    post,
    said_by_users,
)
from tests.support import assert_all_agree, texts

pytestmark = [pytest.mark.extended, pytest.mark.stack(f"{APP}:agent")]


async def test_steers_from_everywhere_survive_a_crash_and_enter_the_prompt_once(stack, stock):
    stack.model.on("Look", ["So far", Hang()])
    stack.model.on("Tell them", ToolCall("tell", {"session": "room", "text": "agent"}), "Told.")
    last = stack.model.on("agent", "Noted.")
    client, other = await stack.client("room"), await stack.client()
    watcher = await stock(stack, client.name)
    run_id = await client.send("Look")
    await client.until(lambda: "So far" in texts(client))

    await client.steer("channel")
    for _ in range(2):
        response = await post(stack, "steer", sessionName="room", text="http", messageId="once")
        assert response.json() == {"runId": run_id, "messageId": "once"}
    await (await controls(stack, client)).steer("python")
    await other.wait(await other.send("Tell them"))
    await crash(stack)
    run = await client.wait(run_id)

    (request,) = last.requests
    assert said_by_users(request) == ["Look", "channel", "http", "python", "agent"]
    assert (run.status, run.unread_steers, texts(client)[-1]) == ("complete", [], "Noted.")
    history = await (await stack.temporal_client()).get_workflow_handle(run_id).fetch_history()
    assert not [event for event in history.events if b'"http"' in event.SerializeToString()]
    await assert_all_agree(stack, client, watcher)
