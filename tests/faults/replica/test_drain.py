"""`stepwire start` through SIGTERM."""

import asyncio
import os
import signal

import httpx
import pytest

from stepwire import ClientSession, StepwireError
from stepwire_temporal.testing.model import Gate, Hang
from tests.support import eventually, texts

APP = "tests.apps.agents:agent"


async def test_readiness_fails_first_and_it_serves_on_while_steps_move(start_stack, postgres):
    stack = await start_stack(APP, replicas=1, env={"STEPWIRE_LEDGER": postgres.new_url()})
    staying = stack.replicas[0]
    await staying.stop()
    leaving = await stack.add_replica("--drain=1s", "--drain-delay=60s")
    stack.model.on("Long", ["Stale ", Hang()], "Fresh answer.")
    stack.model.on("Meanwhile", "Served.")
    async with (
        ClientSession("test:long", gateway=leaving.url) as client,
        httpx.AsyncClient(base_url=leaving.url, trust_env=False) as http,
    ):
        run_id = await client.send("Long")
        await eventually(lambda: texts(client) == ["Long", "Stale "])
        await staying.start()

        async def is_unready():
            return (await http.get("/readyz")).status_code == 503

        os.kill(leaving.pid, signal.SIGTERM)
        await eventually(is_unready)

        assert (await http.get("/healthz")).status_code == 200
        await client.wait(run_id)
        await client.wait(await client.send("Meanwhile"))
        assert texts(client) == ["Long", "Fresh answer.", "Meanwhile", "Served."]
    assert "Traceback" not in leaving.log


@pytest.mark.extended
async def test_on_sqlite_a_restart_carries_an_answer_on(start_stack):
    stack = await start_stack(APP, replicas=1)
    replica, gate = stack.replicas[0], Gate()
    stack.model.on("Long", ["Stale ", Hang()], "Fresh answer.")
    stack.model.on("Short", ["Nearly ", gate, "done."])
    long, short = await stack.client(), await stack.client()
    runs = [await long.send("Long"), await short.send("Short")]
    await eventually(lambda: (texts(long)[1:], texts(short)[1:]) == (["Stale "], ["Nearly "]))
    with pytest.raises(StepwireError, match="in use by another relay"):
        await stack.add_replica()

    async with (
        httpx.AsyncClient(base_url=replica.url, trust_env=False, timeout=30) as http,
        http.stream("GET", f"/api/chat/{long.name}/stream") as events,
    ):

        async def is_unready():
            return (await http.get("/readyz")).status_code == 503

        stopping = asyncio.create_task(replica.stop())
        await eventually(is_unready)
        gate.open()
        with pytest.raises(httpx.RemoteProtocolError):  # so its client knows to come back
            await events.aread()
    assert await stopping == 0
    await replica.start()

    await asyncio.gather(long.wait(runs[0]), short.wait(runs[1]))
    assert (texts(long), texts(short)) == (["Long", "Fresh answer."], ["Short", "Nearly done."])
    assert len(stack.model.requests) == 3
    assert "Exception in ASGI application" not in replica.log
    await stack.assert_agreement(long)
