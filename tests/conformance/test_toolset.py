"""What an `Agent` promises for every `Toolset`. Each lists `sales_report`, and more for Ada."""

import pytest

from stepwire_temporal.testing.model import ToolCall
from tests.conformance.agents import example, tool_timeouts
from tests.support import states

FUNCTIONS = '''
from datetime import timedelta
from stepwire_temporal import Agent, tool

@tool(timeout=timedelta(minutes=30))
def sales_report(year: int) -> str:
    """Report on one year's sales."""
    return f"In {year}, sales rose."

class Functions:
    async def tools(self, context):
        more = [tool(sales_report.function, name="salaries_report")]
        return [sales_report, *(more if context.caller == "ada" else [])]

agent = Agent("openai/scripted", tools=[Functions()])
'''
MCP_SERVER = '''
import sys
from datetime import timedelta
from mcp.server.mcpserver import MCPServer

def sales_report(year: int) -> str:
    """Report on one year's sales."""
    return f"In {year}, sales rose."

if __name__ == "__main__":
    import os

    server = MCPServer("reports")
    server.add_tool(sales_report)
    if os.environ["REPORTS_USER"] == "ada":
        server.add_tool(sales_report, name="salaries_report")
    server.run()
else:
    from stepwire_temporal import Agent
    from stepwire_temporal.mcp import MCP

    reports = MCP(
        command=[sys.executable, __file__],
        env=lambda run: {"REPORTS_USER": run.caller},
        timeout=timedelta(minutes=30),
    )
    agent = Agent("openai/scripted", tools=[reports])
'''
TOOLSETS = {
    "functions": FUNCTIONS,
    "example": example("tools.md", "class Reports"),
    "mcp": MCP_SERVER,
}


@pytest.fixture(scope="module", params=TOOLSETS)
def app(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("toolset") / f"{request.param}_toolset.py"
    path.write_text(TOOLSETS[request.param])
    return f"{path}:agent"


@pytest.fixture
async def stack(start_stack, app):
    return await start_stack(app, in_process=True, authorize="tests.conformance.agents:authorize")


async def ask(stack, caller, *calls):
    script = stack.model.on("Report", list(calls), "Done.")
    client = await stack.client(headers={"x-user": caller})
    run = await client.wait(await client.send("Report"))
    assert run.status == "complete"
    return client, script.requests


@pytest.mark.extended_except("functions")
async def test_each_run_has_its_callers_tools_and_no_others(stack):
    salaries = ToolCall("salaries_report", {"year": 2030})

    for caller, count, state in [("ada", 2, "output-available"), ("bob", 1, "output-error")]:
        client, requests = await ask(stack, caller, salaries)

        assert (len(requests[0].body["tools"]), states(client)) == (count, [state])


@pytest.mark.extended_except("functions", "example")
async def test_a_listed_tool_is_declared_checked_and_run_under_its_own_policy(stack):
    calls = [ToolCall("sales_report", {"year": year}) for year in (2030, "last")]

    client, requests = await ask(stack, "bob", *calls)

    declared = requests[0].body["tools"][0]["function"]
    assert declared["description"] == "Report on one year's sales."
    assert declared["parameters"]["properties"]["year"]["type"] == "integer"
    result, refusal = requests[1].tool_results
    assert result == "In 2030, sales rose."
    assert refusal.startswith("Error") and "year" in refusal
    assert await tool_timeouts(stack, client.runs[0].id) == [30 * 60]
