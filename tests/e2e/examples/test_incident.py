"""The incident example, on its offline model."""

import asyncio
import re

import pytest

from examples.incident import script
from examples.incident.__main__ import APP, ROOM, play
from stepwire import ClientSession
from stepwire_temporal.devtools.servers import LOOPBACK, http_url, reserve_port
from tests.e2e.cli.conftest import forked
from tests.integration.investigations.support import cards
from tests.support import ROOT, eventually, texts

pytestmark = pytest.mark.extended

__all__ = ["forked"]


@pytest.fixture
async def stack(start_stack, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "PACE", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return await start_stack(APP, in_process=True)


async def test_the_incident_is_traced_to_its_deploy(stack, tmp_path):
    findings = await play(stack)

    assert re.search(r"payments: \d+ x 'db pool exhausted' since 14:21", findings.text)
    assert "search: p99 is steady" in findings.text
    assert "db_pool_size 50 -> 5" in findings.text
    viewer = await stack.client(ROOM)
    assert [card["status"] for card in cards(viewer)] == ["complete", "complete", "stopped"]
    await eventually(lambda: not [*tmp_path.glob("snapshot-*")])


async def test_a_stop_while_the_analysts_work_gives_what_they_found(stack, monkeypatch):
    stream, summing_up = script.OfflineScript.stream, asyncio.Semaphore(0)

    async def hold_the_analysts(self, request):
        if request.messages[-1]["role"] == "tool" and len(request.tools) == 1:
            summing_up.release()
            await asyncio.Future()
        async for chunk in stream(self, request):
            yield chunk

    monkeypatch.setattr(script.OfflineScript, "stream", hold_the_analysts)
    client = await stack.client()
    await client.send("Checkout is failing")
    for _ in range(2):
        await summing_up.acquire()

    run = await client.stop("Rolled back.")

    assert [card["status"] for card in cards(client)] == ["stopped", "stopped"]
    heading, *facts = filter(None, run.findings.splitlines())
    assert heading == "Findings:"
    assert sorted(fact.split()[1] for fact in facts) == sorted(
        2 * ["checkout:", "payments:", "search:"]
    )
    assert "Traceback" not in stack.worker.log


async def test_dev_serves_it_with_no_key(forked, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with reserve_port() as port:
        dev = forked("dev", APP, f"--port={port}")
        await dev.start()
        async with ClientSession(ROOM, gateway=http_url(LOOPBACK, port)) as client:
            await client.send("Checkout is failing")
            await client.until(lambda: "Standing by." in texts(client)[-1])
            assert "db pool exhausted" in (await client.stop("Rolled back.")).findings

    assert await dev.stop() == 0
    assert "Traceback" not in dev.log
