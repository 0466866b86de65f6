"""An exception's text reaches viewers, the model and history only if it was raised to be shown."""

import re
from uuid import uuid4

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from temporalio.client import Client, WorkflowFailureError
from temporalio.worker import Worker

from stepwire import AgentSession, Caller, ConfigurationError, Invocation
from stepwire_temporal import Gateway
from stepwire_temporal.testing.model import HttpError, ToolCall
from tests.integration.failures import app
from tests.integration.failures.app import PRIVATE
from tests.support import calls, publish_only

HIDDEN = r"An unexpected error occurred \({}\)\. Reference: \w{{8}}\."


def record_of(text, log):
    """The one record in a log with the reference that `text` gives."""
    reference = re.search(r"Reference: (\w{8})\.", text)[1]
    [record] = [each for each in records(log) if f"reference {reference}" in each]
    return record


def records(log):
    return re.split(r"\n(?=.*\b(?:WARNING|ERROR|INFO)\b)", log)


async def failures_in(handle):
    """Every failure in a workflow's history, as text. A local activity's is in a marker."""
    return "".join(str(event) for event in (await handle.fetch_history()).events)


@pytest.mark.processes
async def test_an_agents_failures(start_stack, journal):
    stack = await start_stack("tests.integration.failures.app:agent")
    client, temporal = await stack.client(), await stack.temporal_client()
    expected = {
        "plain": (HIDDEN.format("OSError"), 2),
        "final type": (HIDDEN.format("LookupError"), 1),
        "group": (HIDDEN.format("OSError"), 2),
        "tool error": ("The bank declined.", 1),
        "application error": ("Try later.", 2),
        "run cancelled": ("Another run was stopped.", 1),
        "typed as cancelled": ("It was stopped.", 1),
        "temporal cancelled": (HIDDEN.format("CancelledError"), 2),
    }
    others = [
        ToolCall("measure"),
        ToolCall("helper", {"task": "Help"}),
        ToolCall("model", {"car": "unknown"}),
        ToolCall("model", {"car": 7}),
        ToolCall("model", {"car": "Ford"}),
    ]
    tool_calls = [*(ToolCall("fail", {"how": how}) for how in expected), *others]
    refusal = HttpError(400, f"{PRIVATE} (provider)")
    stack.model.on("Help", refusal)
    script = stack.model.on("Go", tool_calls, refusal)

    run = await client.wait(await client.send("Go"))

    *texts, measured, helped, tripped, mistyped, _ = [
        call.get("errorText") for call in calls(client)
    ]
    log = stack.worker.log
    for text, (how, (pattern, attempts)) in zip(texts, expected.items(), strict=True):
        assert re.fullmatch(pattern, text), how
        assert f"Error: {text}" in script.requests[1].tool_results
        assert len(journal.entries(how)) == attempts, how
        logged = [each for each in records(log) if f"{PRIVATE} ({how})" in each]
        assert sum("Tool fail failed" in each for each in logged) == attempts, how
        assert len(logged) == attempts + (how == "plain"), how  # the bench fails so too
    assert re.fullmatch("Could not acquire bench: " + HIDDEN.format("OSError"), measured)
    assert re.fullmatch("Invalid arguments. " + HIDDEN.format("OSError"), tripped)
    assert mistyped == "Invalid arguments. car: Input should be a valid string"
    # Had the tool named `model` counted as a model call, the run would have hit max_steps.
    assert run.error.startswith("The model provider refused the request (HTTP 400). Reference")
    for text in (texts[0], measured, helped, tripped, run.error):
        assert PRIVATE in record_of(text, log)
        assert client.name in record_of(text, log)
    for text in (texts[0], measured, tripped, run.error):
        assert f"run_id {run.id}" in record_of(text, log)
    assert "Completing activity as failed" not in log

    listed = temporal.list_workflows(f"TaskQueue = '{stack.task_queue}'")
    histories = [await failures_in(temporal.get_workflow_handle(each.id)) async for each in listed]
    assert len(histories) > 3
    for place in (*histories, str(client.messages), str(script.requests[1].messages)):
        assert PRIVATE not in place
        assert "stack_trace" not in place


@pytest.mark.extended
@pytest.mark.processes
async def test_an_own_workflows_failures(start_stack):
    stack = await start_stack("tests.integration.failures.app:app")
    temporal = await stack.temporal_client()

    async def start(where, how):
        client = await stack.client()
        invocation = Invocation(client.name, await publish_only(client, "Go"))
        handle = await temporal.start_workflow(
            "Failing", args=[invocation, where, how], id=str(uuid4()), task_queue=stack.task_queue
        )
        return client, handle

    async def cause_of(handle):
        with pytest.raises(WorkflowFailureError) as failure:
            await handle.result()
        error = failure.value
        while error.__cause__:
            error = error.__cause__
        return error

    for where in ("step", "local activity", "child"):
        client, handle = await start(where, "plain")
        run, cause = await client.wait(handle.id), await cause_of(handle)
        assert re.fullmatch(HIDDEN.format("OSError"), run.error), where
        assert (cause.type, cause.message) == ("OSError", run.error)
        assert f"{client.name}, run_id {run.id}" in record_of(run.error, stack.worker.log)
        assert PRIVATE in record_of(run.error, stack.worker.log)
        assert PRIVATE not in await failures_in(handle)

    for where in ("before the run", "local activity", "child", "workflow", "signal"):
        client, handle = await start(where, "application error")
        if where == "signal":
            await client.until(lambda client=client: client.runs)
            await handle.signal("poke", "application error")
        cause = await cause_of(handle)
        assert (cause.type, cause.message, *cause.details) == ("Busy", "Try later.", {"code": 7})
        assert PRIVATE not in await failures_in(handle), where
        if where in ("local activity", "child", "workflow"):
            assert (await client.wait(handle.id)).error == "Try later."

    client, handle = await start("workflow", "final type")
    run = await client.wait(handle.id)
    async for event in handle.fetch_history_events(wait_new_event=True):
        if event.HasField("workflow_task_failed_event_attributes"):
            break
    await handle.terminate()
    assert re.fullmatch(HIDDEN.format("LookupError"), run.error)
    assert event.workflow_task_failed_event_attributes.failure.message == run.error
    assert PRIVATE in record_of(run.error, stack.worker.log)
    assert PRIVATE not in await failures_in(handle)

    # A worker without the plugin stores what it likes, but viewers do not get it.
    queue, plain_client = str(uuid4()), await Client.connect(stack.temporal.address)
    async with Worker(plain_client, task_queue=queue, activities=[app.work]):
        client, handle = await start(queue, "plain")
        run = await client.wait(handle.id)
    assert re.fullmatch(HIDDEN.format("OSError"), run.error)
    assert PRIVATE in record_of(run.error, stack.worker.log)

    stranger = await temporal.start_workflow(
        "Errand", "plain", id=str(uuid4()), task_queue=stack.task_queue
    )
    cause = await cause_of(stranger)
    assert cause.message == f"{PRIVATE} (plain)"
    assert "raise_error" in cause.failure.stack_trace


@pytest.mark.parametrize(
    ("error", "status", "start"),
    [
        (ConfigurationError(PRIVATE), 503, "The server is not set up correctly."),
        (KeyError(PRIVATE), 500, "authorize failed. An unexpected error occurred (KeyError)."),
    ],
)
async def test_a_gateways_failures(start_stack, caplog, error, status, start):
    def authorize(request, session):
        raise error

    stack = await start_stack()
    gateway = Gateway(app.app, authorize=authorize, settings=stack.settings)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway)) as http:
        response = await http.get("http://gateway/api/token?sessionName=chat:1")
    await gateway.aclose()

    text = response.json()["error"]
    assert (response.status_code, text.rpartition(" Reference")[0]) == (status, start)
    assert "session chat:1" in record_of(text, caplog.text)
    assert caplog.text.count(PRIVATE) == 1


async def test_a_bug_in_a_mounted_gateway_stays_off_its_hosts_debug_page(start_stack, caplog):
    class Broken(Caller):
        def __getattribute__(self, name):
            if name == "id":
                raise OSError(PRIVATE)
            return super().__getattribute__(name)

    caller = Caller("ann")
    object.__setattr__(caller, "__class__", Broken)
    stack = await start_stack()
    gateway = Gateway(app.app, authorize=lambda *_: caller, settings=stack.settings)
    site = Starlette(debug=True, routes=[Mount("/agent", gateway)])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(site)) as http:
        response = await http.get("http://site/agent/api/token?sessionName=chat:1")
    await gateway.aclose()

    assert response.status_code == 500
    assert re.fullmatch(HIDDEN.format("OSError"), response.json()["error"])
    assert PRIVATE in record_of(response.json()["error"], caplog.text)


async def test_the_explicit_api_ends_a_run_with_an_exception(start_stack, caplog):
    stack = await start_stack("tests.integration.failures.app:app", workers=0)
    client = await stack.client()
    async with AgentSession(client.name, settings=stack.settings) as session:
        run = session.create_run(Invocation(client.name, await publish_only(client, "Go")))
        await run.start()
        await run.end(error=OSError(PRIVATE))

    text = (await client.wait(run.id)).error
    assert re.fullmatch(HIDDEN.format("OSError"), text)
    assert f"{client.name}, run_id {run.id}):\nOSError: {PRIVATE}" in record_of(text, caplog.text)
