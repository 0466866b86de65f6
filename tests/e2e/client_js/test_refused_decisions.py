"""What a client says of a decision is what happened, whenever `authorize` turns it down."""

import pytest

from stepwire import GatewayError, Refused
from stepwire_temporal.testing.model import ToolCall
from tests.e2e.client_js.driver import ClientError

pytestmark = [pytest.mark.extended, pytest.mark.asyncio(loop_scope="module")]


async def suspended(stack, connect, language, order):
    """A watcher, and the approver with a function that changes its headers."""
    stack.model.on(order, ToolCall("refund", {"order": order}, id="c1"), "Paid.")
    watcher = await stack.client()
    await watcher.wait(await watcher.send(order))
    if language == "typescript":
        approver = await connect(watcher.name)
        return watcher, approver, approver.setHeaders
    approver = await stack.client(watcher.name)

    async def set_headers(headers):
        approver._gateway._http.headers.update(headers)

    return watcher, approver, set_headers


@pytest.mark.parametrize("language", ["python", "typescript"])
@pytest.mark.parametrize("user", ["stranger", "reader"])
async def test_an_approver_who_has_lost_the_right_decides_nothing(stack, connect, language, user):
    watcher, approver, set_headers = await suspended(stack, connect, language, f"{language}-{user}")
    await set_headers({"x-user": user})

    with pytest.raises((GatewayError, Refused, ClientError), match=r"403|denied|may not"):
        await approver.approve("c1")

    assert (await watcher.wait(await watcher.deny("c1"))).call("c1")["state"] == "output-denied"


async def test_an_approval_that_counted_is_no_failure(stack, connect):
    watchers = {}
    for language in ("python", "typescript"):
        order = f"{language}-429"
        watchers[order], approver, set_headers = await suspended(stack, connect, language, order)
        await set_headers({"x-turn-down": "chat 99 429 60"})

        await approver.approve("c1")

    for order, watcher in watchers.items():
        (run,) = watcher.runs
        await watcher.until(lambda run=run: run.end)
        assert run.call("c1")["output"] == f"refunded {order}"


@pytest.mark.parametrize("language", ["python", "typescript"])
async def test_a_stop_that_counted_is_no_failure(stack, connect, language):
    watcher, stopper, set_headers = await suspended(stack, connect, language, f"{language}-stop")
    await set_headers({"x-turn-down": "chat 99 429 60"})

    await stopper.cancel()

    await watcher.until(lambda: watcher.runs[0].status == "cancelled")
