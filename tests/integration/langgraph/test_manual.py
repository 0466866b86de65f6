"""The example and the manual's code, under `stepwire dev`."""

import re

import pytest

from stepwire_temporal.devtools.servers import LOOPBACK, reserve_port
from stepwire_temporal.testing import ScriptedModel
from stepwire_temporal.testing.model import ToolCall
from tests.e2e.cli.conftest import forked, refusal
from tests.support import ROOT

pytestmark = pytest.mark.extended

__all__ = ["forked", "refusal"]


def run_code_of(page):
    names = {}
    for source in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        exec(source, names)
    return names


async def test_the_example_asks_before_it_refunds(forked):
    with ScriptedModel() as model, reserve_port() as port:
        script = model.on("Refund order 1001", ToolCall("refund", {"order_id": "1001"}), "Done.")
        app = f"{ROOT}/examples/langgraph/shop.py:graph"
        await forked("dev", app, f"--port={port}", env=model.env).start()

        answer = await run_code_of("agent-chat-ui.md")["refund_a_kettle"](
            f"http://{LOOPBACK}:{port}"
        )

        assert (answer, script.requests[1].tool_results) == ("Done.", ["Refunded order 1001."])


async def test_with_no_key_the_example_names_the_variable_in_one_line(refusal):
    app = f"{ROOT}/examples/langgraph/shop.py:graph"
    line = await refusal("dev", app, env={"OPENAI_API_KEY": ""})
    assert line.endswith("shop.py needs a key: set OPENAI_API_KEY in the environment or in .env.")
