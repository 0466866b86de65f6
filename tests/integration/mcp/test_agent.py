"""An `Agent` with the tools of a Python MCP server."""

import json
import logging
import sys
from datetime import timedelta

import pytest
from temporalio.common import RetryPolicy

from stepwire import Caller
from stepwire_temporal import Agent, tool
from stepwire_temporal.mcp import MCP
from stepwire_temporal.testing.model import ToolCall
from tests.apps import mcp_server
from tests.apps.mcp_server import bound_socket, events, serving, url_of
from tests.support import calls, eventually, history_events, states, texts


@tool
def pid() -> str:
    """Has the name of one of the server's tools."""
    return "our own"


def authorize(request, session):
    return Caller(request.headers.get("x-user", "ada"))


def token(run):
    return {"Authorization": f"Bearer s3cr3t-{run.caller}\n"}


@pytest.fixture
def listener():
    events.clear()
    with bound_socket() as listener:
        yield listener


@pytest.fixture
def start(start_stack, listener):
    async def start(**options):
        def tools(run):
            return [pid, MCP(url, headers=token, **options)]

        url = url_of(listener)
        stack = await start_stack(Agent("openai/scripted", tools=tools, authorize=authorize))
        return stack, await stack.client()

    return start


async def ask(client, text):
    return await client.wait(await client.send(text))


async def test_listing_results_progress_and_stop(start, listener):
    stack, client = await start(approval=lambda run, name, arguments: arguments.get("limit") == 99)
    async with serving(listener):
        await ask(client, "Hello")
        names = [each["function"]["name"] for each in stack.model.requests[0].body["tools"]]
        own, dotted, plain, *_ = names
        (renamed,) = (name for name in names if name.endswith("_pid"))
        assert (own, plain, len(set(names))) == ("pid", "orders_find", 10)

        made = [
            ToolCall(dotted, {"ids": "[3, 4]", "limit": None}),
            ToolCall(dotted, {"ids": ["x"]}),
            *(ToolCall(name, {}) for name in (plain, renamed, "chart")),
        ]
        script = stack.model.on("Look", made, "Seen.")
        await ask(client, "Look")
        found, wrong, other, process, chart = calls(client)
        assert found["output"] == {"ids": [3, 4], "limit": 5}
        assert "ids.0: 'x' is not of type 'integer'" in wrong["errorText"]
        assert (other["output"], type(process["output"])) == ("the other one", int)
        assert (chart["output"][0], chart["output"][1]["mediaType"]) == ("Sales", "image/png")
        assert '"image_url"' in json.dumps(script.requests[1].messages)

        stack.model.on("Many", ToolCall(dotted, {"ids": [], "limit": 99}, id="many"), "Done.")
        assert (await ask(client, "Many")).status == "suspended"
        assert (await client.wait(await client.approve("many"))).status == "complete"
        assert calls(client)[-1]["output"]["limit"] == 99

        stack.model.on("Wait", ToolCall("wait", {}))
        run_id = await client.send("Wait")
        await client.until(lambda: calls(client)[-1].get("preliminary"))
        assert calls(client)[-1]["output"] == {"progress": 1, "total": 2, "message": "Halfway"}
        await client.cancel()
        assert (await client.wait(run_id)).status == "cancelled"
        await eventually(lambda: "cancelled" in events)

    assert events.count("listed") == 2  # its two pages, once


async def test_each_caller_has_their_own_credentials_and_nobody_sees_them(start, listener, caplog):
    caplog.set_level(logging.ERROR, "mcp.server")  # the server is in this process too
    caplog.set_level(logging.INFO)
    stack, _ = await start(max_connections=1)
    temporal, seen = await stack.temporal_client(), []
    async with serving(listener):
        for caller in ("ada", "bob"):
            script = stack.model.on("Who", [ToolCall("whoami", {}), ToolCall("refuse", {})], "You.")
            client = await stack.client(headers={"x-user": caller})
            run = await ask(client, "Who")
            assert calls(client)[0]["output"] == f"{caller} sent [redacted]"
            assert calls(client)[1]["errorText"].endswith("No orders for [redacted]")
            history = await temporal.get_workflow_handle(run.id).fetch_history()
            seen += [await client.export(), script.requests[1].body, history.events]

    assert "s3cr3t" not in f"{seen} {caplog.text}"


@pytest.mark.extended
async def test_a_question_suspends_the_run_and_outlasts_the_server(start, listener):
    stack, client = await start(approval=["book"])
    port = listener.getsockname()[1]
    script = stack.model.on("Book", ToolCall("book", {}, id="book"), "Booked.")

    async def answer(value):
        await client.wait(await client.answer("book", value))
        return calls(client)[0].get("question")

    async with serving(listener):
        await ask(client, "Book")
        run = await client.wait(await client.approve("book"))
        assert (run.status, calls(client)[0]["question"]["message"]) == ("suspended", "Which seat?")
        ending = (await history_events(stack, run.invocation_id))[-1]
        assert ending == "WORKFLOW_EXECUTION_COMPLETED"
        assert "not of type 'integer'" in (await answer({"row": "window"}))["error"]
        assert (await answer({"row": 7}))["message"] == "What to eat in row 7?"

    async with serving(bound_socket(port)):  # with a new key, so it refuses the call's state
        await answer({"meal": "fish"})

    assert (texts(client)[-1], events.count("booked")) == ("Booked.", 1)
    assert script.requests[1].tool_results == ["Booked with fish"]


@pytest.mark.extended
async def test_a_server_that_is_down_is_named_and_the_conversation_goes_on(start, listener):
    stack, client = await start(name="shop")
    port, call = listener.getsockname()[1], ToolCall("shop_orders_find", {})
    down = "The MCP server shop cannot be reached."

    run = await ask(client, "Hello")
    assert run.status == "complete"
    assert run.messages[0]["parts"][-1]["data"] == {"text": down}
    assert down in json.dumps(stack.model.requests[0].body["tools"])

    async with serving(listener):
        stack.model.on("Up", call, "Done.")
        await ask(client, "Up")
    with bound_socket(port) as listener:
        stack.model.on("Down", call, "Sorry.")
        await ask(client, "Down")
        async with serving(listener):
            stack.model.on("Back", call, "Done.")
            await ask(client, "Back")

    assert states(client) == ["output-available", "output-error", "output-available"]
    assert calls(client)[1]["errorText"] == f"{down} Nothing was run."


@pytest.mark.extended
async def test_only_a_tool_that_is_safe_to_repeat_gets_another_attempt(start_stack, tmp_path):
    command = [sys.executable, mcp_server.__file__]
    servers = [
        MCP(command=command, name="once"),
        MCP(command=command, name="safe", safe_to_repeat=["crash"]),
    ]
    quickly = RetryPolicy(initial_interval=timedelta(milliseconds=1), maximum_attempts=3)
    stack = await start_stack(Agent("openai/scripted", tools=servers, tool_retry=quickly))
    made = [ToolCall(f"{name}_crash", {"path": str(tmp_path / name)}) for name in ("once", "safe")]
    stack.model.on("Crash", made, "Done.")
    client = await stack.client()

    await ask(client, "Crash")

    once, safe = calls(client)
    assert once["errorText"] == "The MCP server once has stopped. The call may have taken effect."
    assert safe["output"] == "Survived"
    assert [(tmp_path / name).read_text() for name in ("once", "safe")] == ["x", "xx"]
