"""What stepwire adds around the SDK: branches, guardrails on screen, outages, usage and MCP."""

import asyncio
import os
import sys
from base64 import b64encode
from unittest.mock import Mock

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    RunConfig,
    Runner,
    ToolExecutionConfig,
    TracingProcessor,
    add_trace_processor,
    function_tool,
    input_guardrail,
    trace,
)
from agents.mcp import MCPServerStdio, MCPServerStreamableHttp
from agents.tracing import setup
from agents.tracing.provider import DefaultTraceProvider
from mcp.server.mcpserver import MCPServer

from stepwire import Caller
from stepwire.fold.run import real_attempts
from stepwire_temporal import Controls, ToolPolicy
from stepwire_temporal.openai_agents import durable
from stepwire_temporal.testing.model import Gate, Hang, HttpError, Reasoning, ToolCall, Usage
from tests.apps import mcp_server
from tests.apps.hooks import Recorder
from tests.conformance.agents import spoken
from tests.frameworks import ask, call, records_of
from tests.integration.openai_agents import desk
from tests.integration.openai_agents.app import make_app
from tests.support import attempts, calls, eventually, states, texts

TEA = call("add", item="tea")


@pytest.fixture
def hooks():
    return Recorder()


@pytest.fixture
async def stack(start_stack, journal, hooks):
    config = desk.run_config(output_guardrail_blocked_message="Not for you.")
    app = make_app(max_turns=3, run_config=config, on_usage=hooks.all["on_usage"])
    return await start_stack(app, env=journal.env)


def ledger_bytes(stack):
    return b"".join(path.read_bytes() for path in stack.directory.glob("ledger.db*"))


def instructions(stack):
    return stack.model.requests[-1].body["instructions"]


async def test_the_active_agent_and_the_context_follow_edits(stack, client, journal):
    stack.model.on("Tea", TEA, "Added.")
    stack.model.on("Bill", call("transfer_to_billing", topic="fees"), "Billing here.")
    for text in ("Tea", "Bill", "Still you?"):
        await ask(client, text)
    assert (
        instructions(stack)
        == f"You are Billing, and serve {desk.Customer('Ann', ['tea'], 'fees')}."
    )
    assert [each["agent"] for each in journal.entries("start")] == ["Desk"] * 2 + ["Billing"] * 2

    await client.wait(await client.edit(client.messages[2]["id"], "Never mind"))

    assert instructions(stack) == f"You are Desk, and serve {desk.Customer('Ann', ['tea'])}."
    assert spoken(stack.model.requests[-1]) == ["Tea", "", "Added.", "Never mind"]


@pytest.mark.extended
async def test_the_sdks_items_are_stored_once_encrypted_and_erased(start_stack, journal):
    keys = {"STEPWIRE_ENCRYPTION_KEYS": b64encode(os.urandom(32)).decode()}
    stack = await start_stack(make_app(), env=journal.env | keys)
    thoughts = [[Reasoning("Hm.", signature=f"sealed-{n}"), "Noted."] for n in range(7)]
    stack.model.on("Note", *thoughts)
    client = await stack.client()

    for _ in range(6):
        await ask(client, "Note")
    await client.wait(await client.regenerate())
    await ask(client, "And?")

    sent = [item.get("encrypted_content") for item in stack.model.requests[-1].messages]
    assert [*filter(None, sent)] == [f"sealed-{n}" for n in (0, 1, 2, 3, 4, 6)]
    stored = [str(record.value) for record in await records_of(stack, client)]
    assert [sum(f"sealed-{n}" in each for each in stored) for n in range(7)] == [1] * 7
    assert max(map(len, stored)) < 1.1 * min(len(each) for each in stored if "sealed" in each)
    assert b"adapter.step" in ledger_bytes(stack) and b"sealed-" not in ledger_bytes(stack)
    await client.delete()
    assert await records_of(stack, client) == []


@pytest.mark.extended
async def test_what_a_handoffs_filter_keeps_is_not_stored_again(stack, client):
    stack.model.on("Tell", "A long story.")
    stack.model.on("Brief", call("brief"), "Billing here.")
    stack.model.on("Back", call("transfer_to_desk"), call("sum_up"), "Billing again.")

    for text in ("Tell", "Brief", "Back"):
        await ask(client, text)
        assert text == "Tell" or "A long story." in str(stack.model.requests[-1].messages)

    stored = str([record.value for record in await records_of(stack, client)])
    assert (stored.count("A long story."), stored.count("The cart had")) == (1, 1)


async def test_what_a_guardrail_trips_on_leaves_the_screen_and_the_prompts(stack, client, journal):
    stack.model.on("Do my homework", ["The answer is", Hang()])
    stack.model.on("Gossip", "It is Classified.")
    stack.model.on("The boss", call("account", user="boss"))
    stack.model.on("There?", call("transfer_to_forecaster"), call("forecast", city="Roswell"))
    stack.model.on("Here?", call("forecast", city="Oslo"))

    refused = await client.send("Do my homework")
    await client.until(lambda: texts(client)[-1] == "The answer is")
    journal.open("guardrail")
    runs = [await client.wait(refused)]
    runs += [await ask(client, text) for text in ("Gossip", "The boss", "There?", "Here?")]

    assert [run.error for run in runs] == [
        "The guardrail on_topic refused the message.",
        "The guardrail discreet withheld the reply.",
        "The guardrail no_keys stopped a call of account.",
        "The guardrail discreet withheld the reply.",
        None,
    ]
    assert client.not_taken == {client.messages[0]["id"]: "refused"}
    for run in runs[:2]:
        [[only]] = map(real_attempts, run.steps.values())
        assert only.end.error_message == run.error
    prompt = str(stack.model.requests[-1].messages)
    for secret in ("The answer", "Classified", "vault"):
        assert secret not in prompt + str(client.messages)
    assert "homework" not in prompt and "Not for you." in prompt


@pytest.mark.extended
async def test_a_steer_is_checked_and_outlasts_an_output_from_a_tool(stack, client, journal):
    controls = Controls(
        client.name, temporal=await stack.temporal_client(), settings=stack.settings
    )
    journal.open("guardrail")
    stack.model.on("Hi", ["Hello", first := Gate()])
    forecast = [call("forecast", city="Oslo"), second := Gate()]
    stack.model.on("Tomorrow?", call("transfer_to_forecaster"), forecast)
    stack.model.on("In Rome", call("forecast", city="Rome"))

    runs = []
    for text, gate, steer in (("Hi", first, "My homework"), ("Tomorrow?", second, "In Rome")):
        run_id = await client.send(text)
        await gate.reached()
        await controls.steer(steer)
        gate.open()
        runs.append(await client.wait(run_id))

    assert runs[0].error == "The guardrail on_topic refused the message."
    assert runs[1].output == {"city": "Rome", "degrees": 21}
    assert "homework" not in str(stack.model.requests[-1].messages)


@pytest.mark.extended
async def test_the_conversation_goes_on_after_stops_a_limit_and_a_refusal(stack, client):
    handoff = call("transfer_to_billing", topic="fees")
    stack.model.on("Think", [Reasoning("Hm", signature="s"), "So", ToolCall("add", "{"), Hang()])
    stack.model.on("Both", [call("ask_billing", input="Pay"), handoff])
    stack.model.on("Pay", call("close_account"))
    stack.model.on("Again", TEA)
    stack.model.on("Last", HttpError(400, "maximum context length"), "Fine.")

    run_id = await client.send("Think")
    await client.until(lambda: states(client) == ["input-streaming"])
    await client.cancel()
    await client.wait(run_id)
    waiting = await ask(client, "Both")
    assert [each["type"] for each in calls(client)[1:]] == [
        "tool-ask_billing",
        "tool-close_account",
    ]
    limited = await ask(client, "Again")
    last = await ask(client, "Last")

    assert (waiting.status, last.status, texts(client)[-1]) == ("cancelled", "complete", "Fine.")
    assert limited.error == "The agent reached its limit of 3 model calls (max_turns)."
    assert instructions(stack).startswith("You are Desk")
    assert "Think" not in spoken(stack.model.requests[-1])


@pytest.mark.extended
async def test_an_outage_is_the_loops_to_wait_out_and_usage_is_priced(stack, client, hooks):
    both = [call("ask_billing", input="Pay"), call("transfer_to_billing", topic="fees")]
    script = stack.model.on("Hi", HttpError(429), [*both, Usage(100, 7, 60)], ["Hi.", Usage(9, 1)])
    stack.model.on("Pay", ["Paid.", Usage(30, 3)])

    run = await ask(client, "Hi")

    assert (attempts(run)[0], len(script.requests)) == (["superseded", "complete"], 3)
    assert "rate limit" in next(iter(run.steps.values()))[0].end.retry_reason
    await eventually(lambda: len(hooks.usages) >= 4)
    refused, *billed = (usage for _, usage in hooks.usages)
    assert refused.input_tokens == 0
    assert [(u.input_tokens, u.cached_tokens) for u in billed] == [(100, 60), (30, 0), (9, 0)]
    assert all(usage.model == "openai/gpt-6-luna" and usage.cost > 0 for usage in billed)


async def test_an_attachment_reaches_the_model(stack, client):
    image = await client.upload(mcp_server.PNG, "image/png", "dot.png")

    await ask(client, [{"type": "text", "text": "Look"}, image])

    content = stack.model.requests[0].messages[0]["content"]
    assert content[-1]["type"] == "input_image"
    assert content[-1]["image_url"].startswith("data:image/png;base64,")


@pytest.mark.extended
async def test_policies_and_a_context_with_secrets(start_stack, journal):
    def authorize(request, session):
        return Caller(request.headers["x-user"], roles=[request.headers["x-user"]], any_owner=True)

    inner = Agent("Inner", model="scripted", tools=[desk.close_account])
    agent = Agent("Outer", model="scripted", tools=[desk.weather, inner.as_tool("inner", "Ask.")])
    app = durable(
        agent,
        context=lambda run: {"key": "sk-secret", "pool": object()},
        run_config=RunConfig(
            model="other", tool_execution=ToolExecutionConfig(max_function_tool_concurrency=1)
        ),
        tool_policies={
            "weather": ToolPolicy(browser=True),
            "close_account": ToolPolicy(approver="manager"),
        },
        authorize=authorize,
    )
    stack = await start_stack(app, env=journal.env)
    script = stack.model.on("Close", call("weather", city="Oslo"), call("inner", input="Go"), "Ok")
    stack.model.on("Go", call("close_account"), "Closed it.")
    ann = await stack.client(headers={"x-user": "ann"})

    run = await ask(ann, "Close")
    await ann.wait(await ann.answer(calls(ann)[0]["toolCallId"], "Snow"))
    waiting = calls(ann)[-1]
    assert waiting["approval"]["approver"] == "manager"
    await ask(ann, "Meanwhile")
    manager = await stack.client(ann.name, headers={"x-user": "manager"})
    await manager.wait(await manager.approve(waiting["toolCallId"]))
    await ann.until(lambda: run.status == "complete")

    last = stack.model.requests[-1].messages
    outputs = [item["output"] for item in last if "output" in item]
    assert (outputs, len(script.requests)) == (["Snow", "Closed it."], 2)
    assert [each["tool"] for each in journal.entries("ran")] == ["close_account"]
    assert {request.body["model"] for request in stack.model.requests} == {"other"}
    stored = ledger_bytes(stack)
    assert b"close_account" in stored and b"sk-secret" not in stored


@pytest.mark.extended
async def test_an_mcp_server_is_connected_asks_for_approval_and_comes_back(start_stack, tmp_path):
    program = {"command": sys.executable, "args": [mcp_server.__file__]}
    server = MCPServerStdio(
        program,
        client_session_timeout_seconds=60,
        require_approval={"always": {"tool_names": ["pid"]}},
    )
    stack = await start_stack(Agent("Shop", model="scripted", mcp_servers=[server]))
    crash = call("crash", path=str(tmp_path / "crashed"))
    script = stack.model.on("Try", call("pid"), crash, crash, "Done.")
    client = await stack.client()

    run = await ask(client, "Try")
    await client.wait(await client.approve(calls(client)[0]["toolCallId"]))

    assert (run.status, states(client)) == (
        "complete",
        ["output-available", "output-error", "output-available"],
    )
    assert calls(client)[2]["output"] == script.requests[-1].tool_results[2] == "Survived"


@pytest.mark.extended
async def test_a_key_in_the_url_of_an_mcp_server_that_is_down_is_not_logged(start_stack):
    with mcp_server.bound_socket() as closed:
        server = MCPServerStreamableHttp({"url": f"{mcp_server.url_of(closed)}/opensesame"})
        stack = await start_stack(Agent("Shop", model="scripted", mcp_servers=[server]))
        client = await stack.client()
        await client.send("Hi")
        await eventually(lambda: "An MCP server could not be reached" in stack.worker.log)
        await client.cancel()

    assert "opensesame" not in stack.worker.log


@pytest.mark.extended
async def test_a_failure_does_not_cut_off_another_runs_call_to_a_busy_mcp_server(
    start_stack, monkeypatch
):
    monkeypatch.setattr("stepwire_temporal.adapters.mcp_checks._CHECK_SECONDS", 0.05)
    has_begun, may_end, is_free = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def while_free(context, call_next):
        await is_free.wait()
        return await call_next(context)

    shop = MCPServer("shop", middleware=[while_free], log_level="ERROR")

    @shop.tool()
    async def count_stock() -> str:
        has_begun.set()
        await may_end.wait()
        return "Counted"

    @function_tool
    async def stumble() -> str:
        is_free.clear()
        raise RuntimeError

    is_free.set()
    with mcp_server.bound_socket() as listener:
        async with mcp_server.serving(listener, shop) as url:
            server = MCPServerStreamableHttp({"url": url}, client_session_timeout_seconds=60)
            agent = Agent("Shop", model="scripted", tools=[stumble], mcp_servers=[server])
            stack = await start_stack(agent)
            stack.model.on("Count", call("count_stock"), "Done.")
            stack.model.on("Stumble", call("stumble"), "Sorry.")
            counting, other = await stack.client(), await stack.client()
            run_id = await counting.send("Count")
            await has_begun.wait()

            await other.send("Stumble")
            await other.until(lambda: states(other) == ["output-error"])
            is_free.set()
            may_end.set()

            run = await counting.wait(run_id)
            await other.wait(other.runs[0].id)

    assert calls(counting)[0]["output"] == "Counted"
    assert attempts(run) == [["complete"]] * 3


def test_no_test_records_a_trace():
    assert trace("Any").export() is None


@pytest.mark.extended
@pytest.mark.parametrize("options", [{}, {"tracing": True}], ids=["by default", "if asked"])
async def test_tracing(start_stack, monkeypatch, options):
    processor = Mock(TracingProcessor)
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")  # this provider has no exporter
    monkeypatch.setattr(setup, "GLOBAL_TRACE_PROVIDER", DefaultTraceProvider())
    add_trace_processor(processor)

    @input_guardrail
    async def by_a_model(context, agent, items):
        await Runner.run(Agent("Judge", model="scripted"), items)
        return GuardrailFunctionOutput(None, tripwire_triggered=False)

    agent = Agent("Plain", model="scripted", input_guardrails=[by_a_model])
    stack = await start_stack(durable(agent, run_config=RunConfig(), **options))

    assert (await ask(await stack.client(), "Hi")).status == "complete"
    assert bool(processor.method_calls) == bool(options)
