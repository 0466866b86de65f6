"""The TypeScript client shows what a limit refused, and does not send it again by itself."""

import pytest

from stepwire_temporal.testing.model import Hang
from tests.apps.agents import agent
from tests.e2e.client_js.driver import Client, ClientError, Node

pytestmark = pytest.mark.extended


async def test_a_refused_message_and_a_refused_steer_say_when_to_try_again(start_stack):
    env = {"STEPWIRE_LIMIT_OPEN_RUNS": "1", "STEPWIRE_LIMIT_STEERS_PER_MINUTE": "1"}
    stack = await start_stack(agent, env=env)
    stack.model.on("Wait", Hang())
    async with Node() as node:
        client = Client(node, stack.session_name())
        await client.connect({"gateway": stack.gateway.url, "session": client.name})
        await client.ready()
        await client.send("Wait")
        await client.until(lambda state: state["runs"])
        await client.steer("Left")

        with pytest.raises(ClientError, match="refused: Too many steers"):
            await client.steer("Right")
        with pytest.raises(ClientError, match="refused: Too many replies"):
            await client.send("More")

        def failed(state):
            return {m["parts"][0]["text"]: m for m in state["messages"] if "error" in m}

        messages = failed(await client.until(lambda state: len(failed(state)) == 2))
        await client.close()
    assert 0 < messages["Right"]["error"]["retryAfter"] <= 60
    assert (messages["More"]["notTaken"], messages["More"]["error"]["retryAfter"]) == ("refused", 5)
