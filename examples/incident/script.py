"""The offline model. Its moves are fixed, and every fact that it states is a tool's result."""

from examples.incident.evidence import SERVICES
from stepwire_temporal.testing.model import ModelRequest, Move, ToolCall

_TASK = {"task": "Find what changed in the last hour, and where."}


def reply(request: ModelRequest) -> list[Move]:
    results = {
        message["tool_call_id"]: message["content"]
        for message in request.messages
        if message["role"] == "tool"
    }
    tools = {tool["function"]["name"] for tool in request.body["tools"]}
    if request.body.get("tool_choice") == "none":
        facts = [text for call_id, text in results.items() if call_id != "stand_by"]
        return ["Findings:\n" + "\n".join(facts)]
    if "stand_by" not in tools:
        (name,) = tools
        checks: list[Move] = [ToolCall(name, {"service": service}) for service in SERVICES]
        return ["\n".join(results.values())] if results else checks
    if not results:
        asks = [ToolCall(name, _TASK) for name in ("analyse_logs", "analyse_metrics")]
        return ["Asking both analysts.", *asks]
    if "stand_by" not in results:
        found = "\n".join(results.values())
        return [found, ToolCall("stand_by", {"minutes": 30}, id="stand_by")]
    if "deploys" in results:
        return [f"The deploys were: {results['deploys']}"]
    if "deploy" in request.prompt:
        return ["Checking the deploys.", ToolCall("recent_deploys", id="deploys")]
    return ["Standing by."]
