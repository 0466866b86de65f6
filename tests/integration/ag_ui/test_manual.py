"""The examples of docs/ag-ui.md run."""

import asyncio
import re
from uuid import uuid4

import pytest

from stepwire_temporal.testing.model import ToolCall
from tests.e2e.docs.test_docs import python_examples
from tests.stock.driver import HERE
from tests.support import ROOT

pytestmark = pytest.mark.extended


async def test_a_message_a_declared_tool_and_a_reload(start_stack):
    exec(python_examples("docs/ag-ui.md")[0], module := {"__name__": "example"})
    stack = await start_stack(module["agent"])
    script = stack.model.on("Where am I?", ToolCall("locate"), "In Oslo.")
    page = (ROOT / "docs/ag-ui.md").read_text().replace('"/api', f'"{stack.gateway.url}/api')
    page = page.replace("stepwire/ag-ui", (ROOT / "client_js/dist/ag-ui.js").as_uri())
    first, reload, _, tools = re.findall(r"^```js\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    program = [
        f'const threadId = "{uuid4()}", authorization = "";',
        first.replace("console.log(agent.messages);", ""),
        'agent.addMessage({ id: "2", role: "user", content: "Where am I?" });',
        tools,
        reload.replace("agent", "reloaded"),
        "console.log(reloaded.messages.map(({ content }) => content).join());",
    ]

    node = await asyncio.create_subprocess_exec(
        *("node", "--input-type=module", "-e", "\n".join(program)),
        cwd=HERE,
        stdout=asyncio.subprocess.PIPE,
    )
    printed, _ = await node.communicate()

    assert printed.decode() == "Where is my order?,OK.,Where am I?,,Oslo,In Oslo.\n"
    assert script.requests[1].tool_results == ["Oslo"]
