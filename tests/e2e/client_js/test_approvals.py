"""The TypeScript client, with a call that only a manager decides."""

import pytest

from stepwire_temporal.testing import Stack
from tests.e2e.client_js.driver import Client, ClientError
from tests.integration.approvals.support import ANN, APP, BO, REFUND, as_user

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_manager_finds_a_call_and_approves_it(node, stepwire_temporal_server, tmp_path):
    options = {"temporal": stepwire_temporal_server, "directory": tmp_path, "in_process": True}
    async with Stack(f"{APP}:agent", **options) as stack:
        stack.model.on("Refund", REFUND)
        customer, manager = Client(node, "acme:1"), Client(node, "acme:1")
        for client, user in ((customer, ANN), (manager, BO)):
            place = {"gateway": stack.gateway.url, "session": client.name}
            await client.connect(place | {"headers": as_user(user)})
            await client.ready()
        await customer.send("Refund")
        await customer.rests("suspended")
        await customer.send("How long?")
        state = await customer.rests("suspended", "complete")
        await customer.cancel()

        [call] = (await manager.approvals({}))["approvals"]
        assert (call["input"], call["approver"]) == ({"amount": 5000}, "manager")
        assert state["runs"][0]["pendingCalls"] == [
            {"toolCallId": call["toolCallId"], "needs": "approval", "approver": "manager"}
        ]
        with pytest.raises(ClientError, match="role 'manager'"):
            await customer.approve(call["toolCallId"])
        await manager.approve(call["toolCallId"])

        await customer.rests("complete", "complete")
        await customer.shows("Refund", "", "How long?", "OK.", "OK.")
        for client in (customer, manager):
            await client.close()
