"""What stepwire adds to a pydantic-ai agent, and what it refuses."""

import asyncio
import os
import signal
from dataclasses import dataclass
from uuid import uuid4

import pytest
from pydantic_ai import Agent, DeferredToolRequests, FunctionToolset, RunContext, Tool, ToolReturn
from pydantic_ai.capabilities import AbstractCapability, Hooks
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.openai import OpenAIChatModel

from stepwire import Caller, ConfigurationError
from stepwire_temporal import ToolPolicy
from stepwire_temporal.app import as_app
from stepwire_temporal.loop.activities import FINDINGS_REQUEST
from stepwire_temporal.pydantic_ai import durable
from stepwire_temporal.testing.model import (
    EndEarly,
    Gate,
    Hang,
    HttpError,
    Reasoning,
    ToolCall,
    Usage,
)
from tests.apps.agents import QUICK_RETRY
from tests.apps.mcp_server import PNG
from tests.frameworks import ask, records_of
from tests.integration.pydantic_ai.shop import MODEL, SECRET, Deps, Ticket, make_agent, served
from tests.stock import front_ends
from tests.support import calls, eventually, states, texts

TEA, JAM = ToolCall("add", {"item": "tea"}), ToolCall("add", {"item": "jam"})


def plain(**options):
    return Agent(MODEL, defer_model_check=True, **options)


@pytest.mark.extended
async def test_history_and_dependencies_follow_edits_and_are_stored_once(start_stack):
    stack = await start_stack(served(make_agent()))
    client, model = await stack.client(), stack.model
    model.on("Tea", [Reasoning("Hm."), TEA], "Added tea.")
    model.on("Jam", JAM, "Added jam.")
    picture = await client.upload(PNG, "image/png", "tea.png")

    await ask(client, [{"type": "text", "text": "Tea"}, picture])
    await ask(client, "Jam")
    with_jam = str(model.requests[-1].body)
    await client.wait(await client.edit(client.messages[2]["id"], "Nothing more"))
    edited = model.requests[-1].body
    await client.wait(await client.regenerate())
    regenerated = model.requests[-1].body
    for _ in range(3):
        await ask(client, "And?")

    assert "['jam by 2030-01-02', 'tea by 2030-01-02']" in with_jam
    assert "['tea by 2030-01-02']" in str(edited) and "jam" not in str(edited["messages"]).lower()
    assert "data:image/png" in str(edited) and regenerated == edited
    assert "reasoning" in [part["type"] for part in client.messages[1]["parts"]]
    stored = [str(record.value) for record in await records_of(stack, client)]
    assert sum("Added tea." in each for each in stored) == 1
    assert not any(SECRET in each or "image/png" in each for each in stored)
    assert len(stored[-1]) < 1.1 * len(stored[-2])
    await client.delete()
    assert await records_of(stack, client) == []


async def test_guardrails_block_a_message_a_steer_and_a_reply_for_good(start_stack):
    stack = await start_stack(served(make_agent()))
    client, model = await stack.client(), stack.model
    model.on("Talk", [TEA, gate := Gate()])
    model.on("Speak", "A rude word.")

    refused = await ask(client, "Something forbidden")
    run_id = await client.send("Talk")
    await gate.reached()
    await client.steer("A forbidden steer")
    gate.open()
    steered = await client.wait(run_id)
    last = await ask(client, "Speak")

    assert [run.status for run in (refused, steered, last)] == ["error", "error", "complete"]
    assert "forbidden" not in str([request.body for request in model.requests])
    assert "blocked by" not in refused.error
    assert texts(client)[-1] == "OK." and "rude" not in str(client.messages)
    await stack.assert_agreement(client)


@pytest.mark.extended
async def test_arguments_stream_and_the_conversation_outlives_a_stop_and_refusals(start_stack):
    stack = await start_stack(served(make_agent(output_type=[str, Ticket])))
    client, model = await stack.client(), stack.model
    too_long = HttpError(400, "This model's maximum context length is 10 tokens.")
    model.on("Half", ["So far", TEA, Hang()])
    model.on("Look", TEA, hold := Gate())
    model.on(f"{FINDINGS_REQUEST}Enough.", "Tea is in.")
    model.on("Poison", HttpError(400, "Your prompt was flagged."))
    model.on("Hello", lambda r: HttpError(400, "flagged") if "Poison" in str(r.body) else "Hi.")
    model.on("Short", lambda r: too_long if "Half" in str(r.body) else "Fits.")

    run_id = await client.send("Half")
    await client.until(lambda: calls(client) and calls(client)[0].get("input") == {"item": "tea"})
    assert states(client) == ["input-streaming"]
    await client.cancel()
    await client.wait(run_id)
    await client.send("Look")
    await hold.reached()
    stopped = await client.stop("Enough.")
    runs = [await ask(client, text) for text in ("Poison", "Hello", "Short")]
    sent = len(model.requests)
    runs.append(await ask(client, "Short"))

    assert stopped.findings == "Tea is in."
    assert [run.status for run in runs] == ["error", "complete", "complete", "complete"]
    assert (len(model.requests), model.refusals) == (sent + 1, [])
    assert "You run a shop." in str(model.requests[-1].body)


async def test_an_outage_is_waited_out_and_usage_has_its_model_and_cost(start_stack):
    usages, outputs = [], []
    agent = make_agent("openai-chat:gpt-4o-mini", Ticket)
    hooks = {
        "on_usage": lambda _, u: usages.append(u),
        "on_end": lambda r: outputs.append(r.output),
    }
    stack = await start_stack(served(agent, **hooks))
    answer = [ToolCall("final_result", {"title": "Leak"}), Usage(1000, 10)]
    script = stack.model.on("File it", HttpError(429), answer)
    client = await stack.client()

    run = await ask(client, "File it")
    await eventually(lambda: outputs)

    ((first, _),) = run.steps.values()
    assert "rate limit" in first.end.retry_reason and len(script.requests) == 2
    assert (outputs, calls(client)) == ([Ticket(title="Leak")], [])
    assert usages[-1].model.startswith("openai/") and usages[-1].input_tokens == 1000
    assert usages[-1].cost > 0


@pytest.mark.extended
async def test_a_call_that_a_manager_approves_after_later_turns_gets_its_result_in_place(
    start_stack,
):
    async def authorize(request, session):
        return Caller("ann", roles=["manager"])

    app = served(make_agent(), tool_policies={"refund": ToolPolicy(approver="manager")})
    stack = await start_stack(app, authorize=authorize)
    client, model = await stack.client(), stack.model
    model.on("Refund", ToolCall("refund", {"order": 1}))
    model.on("Tea", TEA, "Added.")

    waiting = await ask(client, "Refund")
    await ask(client, "Tea")
    meanwhile = str(model.requests[-1].body)
    await client.wait(await client.approve(calls(client)[0]["toolCallId"]))
    await ask(client, "Thanks")

    assert (waiting.status, model.refusals) == ("complete", [])
    assert "Waiting" in meanwhile and "Waiting" not in str(model.requests[-1].body)
    results = [each["content"] for each in model.requests[-1].messages if each["role"] == "tool"]
    assert results == ["Refunded 1", '{"added":"tea"}']


@pytest.mark.extended
async def test_what_would_vanish_fails_the_run_and_private_results_stay_private(start_stack):
    inner = plain(output_type=[str, DeferredToolRequests])
    inner.tool_plain(name="wire", requires_approval=True)(lambda: "Sent.")

    async def count(ctx: RunContext[Deps]) -> None:
        ctx.deps.total += 1
        started.append(ctx)
        await eventually(lambda: len(started) == 2)

    async def delegate() -> object:
        async with inner.iter("Wire it") as run:
            async for node in run:
                if Agent.is_model_request_node(node):
                    async with node.stream(run.ctx) as stream:
                        [_ async for _ in stream]
        return run.result.output

    started = []
    secret = Tool(lambda: "the key", name="secret", ui_visibility="redacted")
    stack = await start_stack(served(plain(deps_type=Deps, tools=[count, delegate, secret])))
    client, model = await stack.client(), stack.model
    model.on("Count", [ToolCall("count")] * 2)
    model.on("Delegate", ToolCall("delegate"))
    model.on("Wire it", ToolCall("wire"))
    model.on("Secret", ToolCall("secret"), "OK.")

    counted, delegated, last = [await ask(client, each) for each in ("Count", "Delegate", "Secret")]

    assert counted.status == "error"
    assert "no one would be asked" in delegated.error
    assert (last.status, model.requests[-1].tool_results) == ("complete", ["the key"])
    assert "the key" not in str(client.messages)


@pytest.mark.extended
async def test_a_tool_runs_once_whatever_goes_wrong_in_keeping_what_it_did(start_stack):
    results = {
        "odd": {"id": 2**70, "name": "a\udc80"},
        "object": object(),
        "metadata": ToolReturn("Done.", metadata=object()),
        "outage": "Done.",
    }
    ran, outages = [], []

    def fetch(ctx: RunContext[Deps], kind: str) -> object:
        ran.append(kind)
        ctx.deps.total += 1
        if kind == "outage":
            outages.append(ConnectionError(SECRET))
        return results[kind]

    def make_deps(run):
        if outages:
            raise outages.pop()
        return Deps()

    stack = await start_stack(durable(plain(deps_type=Deps, tools=[fetch]), deps=make_deps))
    client, errors = await stack.client(), []
    for kind in results:
        stack.model.on(f"Fetch {kind}", ToolCall("fetch", {"kind": kind}), "Here.")
        errors.append((await ask(client, f"Fetch {kind}")).error)

    assert ran == [*results]
    assert errors[0] is None and all("no JSON form" in each for each in errors[1:3])
    assert "could not be kept" in errors[3] and SECRET not in errors[3]


@pytest.mark.extended
async def test_a_profile_can_say_that_a_server_sends_no_finish_reason(start_stack):
    stack = await start_stack(durable(agent := plain()))
    profile = {"openai_chat_streaming_requires_finish_reason": False}
    agent.model = OpenAIChatModel("scripted", profile=profile)
    stack.model.on("Hello", ["Hi.", EndEarly()])

    run = await ask(client := await stack.client(), "Hello")

    assert (run.status, texts(client)) == ("complete", ["Hello", "Hi."])


@pytest.mark.extended
async def test_a_request_that_pydantic_ai_refuses_to_send_is_no_outage(start_stack):
    stack = await start_stack(served(make_agent("openai-chat:gpt-6-luna")))

    run = await ask(await stack.client(), "Tools and reasoning, over chat completions")

    assert "does not accept the agent's settings" in run.error
    (attempts,) = run.steps.values()
    assert not any(attempt.end.retry_reason for attempt in attempts)


@pytest.mark.extended
async def test_a_tool_with_a_retry_policy_is_tried_again(start_stack):
    attempts = []

    def fetch(ctx: RunContext) -> str:
        attempts.append(ctx.tool_call_id)
        if len(attempts) == 1:
            raise ConnectionError
        return "Fetched."

    app = durable(plain(tools=[fetch]), tool_policies={"fetch": ToolPolicy(retry=QUICK_RETRY)})
    stack = await start_stack(app)
    stack.model.on("Fetch", ToolCall("fetch"), "Done.")
    client = await stack.client()

    run = await ask(client, "Fetch")

    assert (run.status, calls(client)[0]["output"]) == ("complete", "Fetched.")
    assert attempts == [attempts[0]] * 2


@pytest.mark.extended
async def test_each_stock_front_end_shows_an_approved_call_once(start_stack):
    stack = await start_stack(served(make_agent()))

    async def converse(name):
        asked, order = {"user": f"Refund, {name}"}, {"order": 1}
        stack.model.on(asked["user"], ["Let me see. ", ToolCall("refund", order)], "Settled.")
        before = [asked, {"reply": "Let me see. "}]
        async with front_ends.FrontEnd(name, stack.gateway.url, str(uuid4())) as tab:
            await tab.call("send", asked["user"])
            await tab.shows(*before, front_ends.call("refund", order, "waiting"))
            await tab.settled()
            await tab.call("decide", True)
            refunded = front_ends.call("refund", order, "Refunded 1")
            await tab.shows(*before, refunded, {"reply": "Settled."})
            return tab.errors

    errors = await asyncio.gather(*map(converse, front_ends.NAMES))

    assert errors and not any(errors)


@pytest.mark.extended
async def test_an_mcp_server_stays_connected_and_is_started_again_when_it_dies(
    start_stack, tmp_path
):
    (server := tmp_path / "server.py").write_text(
        "import os\nfrom mcp.server.mcpserver import MCPServer\nserver = MCPServer('pid')\n"
        "server.tool(name='pid')(lambda: str(os.getpid()))\nserver.run()\n"
    )
    stack = await start_stack(durable(plain(toolsets=[MCPToolset(server)])))
    client = await stack.client()
    stack.model.on("Pid", lambda request: "OK." if request.tool_results else ToolCall("pid"))

    await ask(client, "Pid")
    await ask(client, "Pid")
    os.kill(int(calls(client)[0]["output"]), signal.SIGKILL)
    lost, run = [await ask(client, "Pid") for _ in range(2)]

    first, second, _, third = (call.get("output") for call in calls(client))
    assert (lost.status, run.status) == ("complete", "complete")
    assert first == second != third and int(third)


@pytest.mark.extended
async def test_the_example_runs(start_stack, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    stack = await start_stack("examples/bank.py:app", in_process=True)
    client = await stack.client()
    script = stack.model.on("Lost", ToolCall("block_card", {"last_digits": "42"}), "Blocked.")

    run = await ask(client, "Lost")
    await client.wait(await client.approve(calls(client)[0]["toolCallId"]))

    assert (run.status, texts(client)[-1]) == ("complete", "Blocked.")
    assert "blocked cards: ['42']" in str(script.requests[1].body)


@dataclass
class Timing(AbstractCapability):
    async def wrap_run(self, ctx, *, handler):
        return await handler()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: as_app(Agent()), "has no model"),
        (lambda: as_app(plain(deps_type=Deps)), "deps=lambda run"),
        (lambda: durable(plain(), deps=Deps()), "deps"),
        (lambda: durable(plain(), deps=lambda: Deps()), r"function of \(run\)"),
        (lambda: as_app(plain(capabilities=[Timing()])), "Timing has a wrap_run hook"),
        (lambda: as_app(plain(capabilities=[Hooks(run=Timing().wrap_run)])), "wrap_run hook"),
        (lambda: as_app(FunctionToolset()), "not FunctionToolset"),
        (lambda: durable(plain(), tool_policies={"refund": True}), "ToolPolicy"),
        (lambda: durable(plain(), tool_policies={"refund": ToolPolicy()}), "no tool 'refund'"),
    ],
)
def test_what_cannot_be_kept_is_refused_at_start_up(make, reason):
    with pytest.raises(ConfigurationError, match=reason):
        make()
