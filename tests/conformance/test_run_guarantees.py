"""What every user of `current_run()` must keep: `Agent`, the adapters and an outsider's."""

import pytest

from stepwire_temporal.testing.model import Cut, Hang
from tests.conformance.agents import spoken
from tests.support import texts

APPS = {
    "agent": "tests.apps.agents:watchful",
    "graph": "tests.integration.langgraph.apps:assistant",
    "pydantic-ai": "tests.conformance.pydantic_agent:watchful",
    "OpenAI Agents": "tests.conformance.openai_agent:watchful",
    "own workflow": "tests.conformance.outsider:chat",
}


@pytest.fixture(params=APPS.values(), ids=APPS)
def app(request, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    return request.param


def is_settled(run):
    return all(tries[-1].status != "active" for tries in run.steps.values())


@pytest.mark.extended_except("graph", "own workflow")
async def test_a_retry_replaces_what_failed_and_history_holds_no_text(start_stack, app):
    stack = await start_stack(app, in_process=True)
    stack.model.on("Question", ["Wrong", Cut()], "Answer")
    client = await stack.client()

    run = await client.wait(await client.send("Question"))

    assert (run.status, texts(client)) == ("complete", ["Question", "Answer"])
    assert is_settled(run)
    await stack.assert_agreement(client)
    workflow = (await stack.temporal_client()).get_workflow_handle(run.invocation_id)
    await workflow.result()
    stored = b"".join(
        event.SerializeToString() for event in (await workflow.fetch_history()).events
    )
    assert client.name.encode() in stored
    assert not any(text in stored for text in (b"Question", b"Wrong", b"Answer"))


@pytest.mark.extended_except("graph")
async def test_stop_ends_the_request_and_the_next_prompt_is_the_visible_branch(start_stack, app):
    stack = await start_stack(app, in_process=True)
    story = stack.model.on("Tell", ["Once upon", Hang()])
    following, edited = stack.model.on("Go on", "a time"), stack.model.on("Stop there", "Fine.")
    client = await stack.client()
    told = await client.send("Tell")
    await client.until(lambda: texts(client)[-1] == "Once upon")

    await client.cancel()
    run = await client.wait(told)
    await story.requests[0].wait_for_disconnect()
    await client.wait(await client.send("Go on"))
    await client.wait(await client.edit(client.messages[2]["id"], "Stop there"))

    assert (run.status, is_settled(run)) == ("cancelled", True)
    assert spoken(following.requests[0]) == ["Tell", "Once upon", "Go on"]
    assert spoken(edited.requests[0]) == ["Tell", "Once upon", "Stop there"]
    await stack.assert_agreement(client)


@pytest.mark.extended
@pytest.mark.processes
async def test_another_worker_carries_on_from_a_killed_one(start_stack, app):
    stack = await start_stack(app)
    stack.model.on("Question", ["Wrong", Hang()], "Answer")
    client = await stack.client()
    run_id = await client.send("Question")
    await client.until(lambda: texts(client)[-1] == "Wrong")

    await stack.worker.restart()
    run = await client.wait(run_id)

    assert (run.status, texts(client)) == ("complete", ["Question", "Answer"])
    assert is_settled(run)
    await stack.assert_agreement(client)
