"""An agent that has a typed output, and has not allowed a client's tools."""

import json
from uuid import uuid4

import pytest
from pydantic import BaseModel

from stepwire_temporal import Agent
from stepwire_temporal.testing.model import ToolCall
from tests.integration.ag_ui.support import Tab

pytestmark = pytest.mark.extended


class Report(BaseModel):
    text: str


async def test_declared_tools_are_ignored_and_a_large_output_is_whole(start_stack):
    stack = await start_stack(Agent("openai/scripted", output=Report))
    report = {"text": "Long. " * 10_000}
    script = stack.model.on("Report", ToolCall("final_answer", report))
    tools = [{"name": "paint", "description": "UNTRUSTED", "parameters": {}}]

    async with Tab("ag-ui", stack.gateway.url, str(uuid4()), stock=True) as tab:
        last = await tab.finish("send", "Report", {"tools": tools})

    assert last["result"] == report
    assert "UNTRUSTED" not in json.dumps(script.requests[0].body)
