"""A run with no thread leaves nothing stored, however its client or its gateway goes away."""

import asyncio

import httpx
import pytest

from stepwire.ledger import Ledger
from stepwire_temporal.gateway.backend import DELETION_RECORD
from stepwire_temporal.testing.model import Gate
from tests.apps.agents import agent
from tests.integration.threads.support import asking

pytestmark = pytest.mark.stack(agent)


@pytest.fixture(autouse=True)
def brief_rejoining(monkeypatch):
    monkeypatch.setattr("stepwire_temporal.gateway.backend._REJOIN_SECONDS", 0.01)


def http(stack):
    return httpx.AsyncClient(base_url=stack.gateway.url, timeout=30)


async def leave_early(api, way, **more):
    """Start a run, and return the `Location` at which it could be joined."""
    async with api.stream("POST", f"/runs/{way}", json=asking("Tell") | more) as response:
        return response.headers["location"]


async def until_only(api, kept):
    async with asyncio.timeout(20):
        while len((await api.post("/threads/search")).json()) != kept:
            await asyncio.sleep(0.02)


async def test_the_thread_goes_once_its_run_has_ended_though_its_client_left(stack):
    stack.model.on("Tell", ["Once", gate := Gate()])
    async with http(stack) as api:
        kept = await leave_early(api, "wait", on_completion="keep")
        left = [await leave_early(api, "wait"), await leave_early(api, "stream")]
        await until_only(api, 3)
        await leave_early(api, "stream", on_disconnect="cancel")
        await until_only(api, 3)

        gate.open()

        await until_only(api, 1)
        assert [(await api.get(location)).status_code for location in left] == [404, 404]
        assert (await api.get(kept)).json()["messages"][-1]["content"] == "Once"


async def test_the_next_gateway_deletes_what_a_stopped_one_had_yet_to(stack):
    stack.model.on("Tell", ["Once", gate := Gate()])
    async with http(stack) as api:
        await leave_early(api, "wait")
    await gate.reached()
    await stack.gateway.stop()
    gate.open()

    await stack.gateway.start()

    async with http(stack) as api:
        await until_only(api, 0)


async def test_a_client_that_comes_back_in_time_gets_its_result(stack, monkeypatch):
    monkeypatch.setattr("stepwire_temporal.gateway.backend._REJOIN_SECONDS", 60)
    stack.model.on("Tell", ["Once", gate := Gate()])
    async with http(stack) as api:
        location = await leave_early(api, "wait")
        gate.open()

        assert (await api.get(location)).json()["messages"][-1]["content"] == "Once"


async def test_a_thread_in_which_another_run_has_followed_is_kept(stack, monkeypatch):
    monkeypatch.setattr("stepwire_temporal.gateway.backend._REJOIN_SECONDS", 0.5)
    stack.model.on("Tell", ["Once", gate := Gate()])
    ledger = Ledger(stack.settings.ledger)
    async with http(stack) as api:
        thread = (await leave_early(api, "wait")).split("/")[2]
        await gate.reached()
        await api.post("/runs", json=asking("Hi") | {"thread_id": thread})
        page = await stack.client(thread)
        await page.until(lambda: len(page.runs) == 2)

        gate.open()
        async with asyncio.timeout(20):
            while await ledger.records.in_session(thread, DELETION_RECORD):
                await asyncio.sleep(0.02)

        assert (await api.get(f"/threads/{thread}")).status_code == 200
    await ledger.close()
