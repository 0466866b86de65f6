"""What is served as it is, what is refused with a reason, and the manual's examples."""

import runpy
import subprocess
import sys

import agents
import pytest
from agents import Agent, RunConfig
from agents.sandbox import SandboxAgent

from stepwire import ConfigurationError
from stepwire_temporal import ToolPolicy
from stepwire_temporal.app import adapter_for
from stepwire_temporal.openai_agents import current_call, durable
from tests.conformance.agents import example
from tests.frameworks import call
from tests.integration.openai_agents.desk import Customer, refund
from tests.support import calls, texts


async def to_nowhere(context, arguments):
    return Agent("Hidden")


def greeting(context: agents.RunContextWrapper[Customer], agent: Agent) -> str:
    return f"Greet {context.context.name}."


PERSISTENT = agents.ModelSettings(reasoning={"experimental": {"persistent": {"deadline": "24h"}}})
HIDDEN = agents.Handoff("go", "Go.", {}, to_nowhere, "Hidden")
HOSTED = agents.HostedMCPTool({"type": "mcp", "server_label": "shop"})
INNER = Agent("Inner", tools=[refund]).as_tool("inner", "Ask.")
TWO_AT_ONCE = agents.ToolExecutionConfig(max_function_tool_concurrency=2)


@pytest.mark.parametrize(
    ("agent", "options", "reason"),
    [
        (refund, {}, "takes an agents.Agent, not FunctionTool"),
        (Agent("A", handoffs=[agents.handoff(Agent("A"))]), {}, "Two agents are called 'A'"),
        (Agent("A", handoffs=[HIDDEN]), {}, "other_agents"),
        (Agent("A", tools=[agents.LocalShellTool(print)]), {}, "LocalShellTool of the agent 'A'"),
        (Agent("A", handoffs=[Agent("B", tools=[HOSTED])]), {}, "cannot wait for approval"),
        (Agent[Customer]("A"), {}, r"context=lambda run: Customer\("),
        (Agent[dict[str, int]]("A"), {}, r"context=lambda run: dict\("),
        (Agent("A", tools=[INNER]), {}, "'Inner' needs a context"),
        (Agent("A", instructions=greeting), {}, r"context=lambda run: Customer\("),
        (Agent("A", model_settings=PERSISTENT), {}, "persistent reasoning of the agent 'A'"),
        (Agent("A"), {"run_config": RunConfig(tool_execution=TWO_AT_ONCE)}, "only be 1 or None"),
        (Agent("A"), {"run_config": RunConfig(session_input_callback=print)}, "keeps the history"),
        (
            Agent("A"),
            {"run_config": RunConfig(output_guardrail_blocked_message=str)},
            "has to be a text",
        ),
        (Agent("A"), {"run_config": RunConfig(input_queue=agents.RunInputQueue())}, "steer"),
        (SandboxAgent("A"), {}, "sandbox would start again"),
        (Agent("A"), {"tool_policies": {"pay": ToolPolicy()}}, "no agent has a tool 'pay'"),
        (
            Agent("A", tools=[INNER]),
            {"tool_policies": {"refund": ToolPolicy(approver="manager")}},
            "runs inside an agent that is a tool",
        ),
        (Agent("A"), {"context": Customer("Ann")}, "context must be"),
        (Agent("A"), {"context": lambda: None}, r"function of \(run\)"),
        (Agent("A"), {"hooks": agents.AgentHooks()}, "RunHooks"),
        (Agent("A"), {"max_turns": 0}, "1 or more"),
    ],
)
def test_a_refusal_gives_its_reason(agent, options, reason):
    with pytest.raises(ConfigurationError, match=reason):
        durable(agent, **options)


def test_a_hand_made_handoff_is_served_once_its_agent_is_listed():
    assert durable(Agent("A", handoffs=[HIDDEN]), other_agents=[Agent("Hidden")]).controls


def test_there_is_no_call_outside_a_tool():
    with pytest.raises(ConfigurationError, match="inside a tool"):
        current_call()


def test_only_the_sdks_agent_is_taken_from_a_package_called_agents():
    assert adapter_for(Agent("A")) is durable
    assert adapter_for(refund) is None
    assert adapter_for(type("Planner", (), {"__module__": "agents.planner"})()) is None


@pytest.mark.extended
def test_a_package_that_hides_the_sdk_is_named(tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/__init__.py").touch()
    (tmp_path / "agents/agent.py").write_text("class Agent: pass\nagent = Agent()")
    command = [sys.executable, "-m", "stepwire_temporal", "worker", "agents.agent:agent"]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert "if a package of your own has its name" in " ".join(done.stderr.split())


@pytest.mark.extended
async def test_the_manuals_agent(start_stack, tmp_path):
    (path := tmp_path / "front_desk.py").write_text(example("openai-agents.md", "Front desk"))
    stack = await start_stack(f"{path}:agent")
    script = stack.model.on("Refund", call("transfer_to_billing"), call("refund", order="7"), "Ok")
    client = await stack.client()

    await client.wait(await client.send("Refund"))
    await client.wait(await client.approve(calls(client)[1]["toolCallId"]))

    assert script.requests[-1].tool_results[-1] == "Refunded 7."


async def test_the_manuals_context(start_stack, tmp_path):
    (path := tmp_path / "cart.py").write_text(example("openai-agents.md", "class Shopper"))
    stack = await start_stack(runpy.run_path(path)["app"])
    both = [call("add_to_cart", item="tea"), call("add_to_cart", item="jam")]
    stack.model.on("Shop", both, call("add_to_cart", item="bread"), "Ok")
    client = await stack.client()

    await client.wait(await client.send("Shop"))

    assert sorted(calls(client)[-1]["output"]) == ["bread", "jam", "tea"]


@pytest.mark.extended
@pytest.mark.stack("examples/airline.py:app")
async def test_the_airline(stack):
    stack.model.on("Move me", call("transfer_to_bookings"), call("change_seat", seat="2A"), "Done.")
    later = stack.model.on("Where am I?", "In 2A.")
    client = await stack.client()

    runs = [
        await client.wait(await client.send(text))
        for text in ("Move me", "My card is 4111 1111 1111 1111", "Where am I?")
    ]

    assert [run.status for run in runs] == ["complete", "error", "complete"]
    assert '"flight":"SW123","seat":"2A"' in later.requests[0].body["instructions"]
    assert texts(client)[-1] == "In 2A."
