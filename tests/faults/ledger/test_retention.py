"""A relay's retention, with a real worker and ledger."""

import pytest

from tests.integration.ledger.support import brief_relay, until_expired, until_kept
from tests.support import texts

pytestmark = pytest.mark.extended


async def test_a_message_outlasts_the_retention_while_the_worker_is_frozen(start_stack):
    stack = await start_stack("tests.apps.agents:agent", workers=0, gateways=0)
    stack.model.on("Hello", "Hi.")
    stack.model.on("Still there?", "Yes.")
    with brief_relay(stack) as relay:
        worker = await stack.add_worker()
        await stack.add_gateway()
        client = await stack.client()
        await client.wait(await client.send("Hello"))
        await until_expired(relay, client.name)

        await worker.freeze()
        run = await client.send("Still there?")
        await until_kept(relay, client.name)
        await worker.thaw()
        await client.wait(run)
        await until_expired(relay, client.name)

        fresh = await stack.client(client.name)
        assert texts(fresh) == ["Hello", "Hi.", "Still there?", "Yes."]
        assert not fresh.incomplete
