import asyncio
import inspect
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from stepwire_temporal.testing.forking import ForkedChild, Job, fork_server
from stepwire_temporal.testing.model import Gate, Hang
from tests.e2e.cli.support import APP, all_gone, family_of
from tests.support import ROOT, eventually


@pytest.mark.extended
@pytest.mark.stack(APP)
async def test_every_process_comes_back_from_every_fault(stack):
    client = await stack.client()
    await client.wait(await client.send("Before"))
    for process in (stack.worker, stack.gateway):
        assert await process.stop() == 0, process.log
    await stack.relay.kill()
    await stack.temporal.kill()
    for process in (stack.temporal, stack.relay, stack.worker, stack.gateway):
        assert not process.running
        await process.start()
    await client.wait(await client.send("After"))
    assert [run.status for run in client.runs] == ["complete", "complete"]
    await stack.assert_agreement(client)
    temporal = await stack.temporal_client()
    assert (await temporal.get_workflow_handle(client.runs[0].id).describe()).close_time


async def test_freezing_and_the_proxy(start_stack):
    stack = await start_stack()
    proxy = await stack.proxy(stack.relay)
    async with httpx.AsyncClient(base_url=proxy.url, trust_env=False) as http:
        for pause, resume in [(stack.relay.freeze, stack.relay.thaw), (proxy.hold, proxy.release)]:
            await pause()
            request = asyncio.create_task(http.get("/healthz"))
            done, _ = await asyncio.wait([request], timeout=0.2)
            assert not done
            await resume()
            assert (await request).status_code == 200
        await proxy.cut(refuse=True)
        with pytest.raises(httpx.TransportError):
            await http.get("/healthz")
        await proxy.release()
        assert (await http.get("/healthz")).status_code == 200
    assert proxy.connections == 2
    assert await stack.relay.stop() == 0


@pytest.mark.stack(APP)
async def test_agreement_can_fail(stack):
    gate = Gate()
    stack.model.on("Hang", ["Once", gate, Hang()])
    client = await stack.client()
    run_id = await client.send("Hang")
    await gate.reached()
    with pytest.raises(AssertionError, match="still active"):
        await stack.assert_agreement(client, timeout=0.3)
    await client.cancel(run_id)
    await stack.assert_agreement(client)
    client.messages[0]["parts"][0]["text"] = "Tampered"
    with pytest.raises(AssertionError, match="Tampered"):
        await stack.assert_agreement(client, timeout=0.3)


USERS_TESTS = """
import asyncio, pytest

@pytest.mark.asyncio
async def test_fails(start_stack):
    await start_stack()
    assert False

@pytest.mark.asyncio
async def test_hangs(start_stack):
    stack = await start_stack()
    await stack.relay.freeze()
    print("FROZEN", stack.relay.pid, flush=True)
    await asyncio.sleep(60)
"""
USERS_CONFTEST = """
from stepwire_temporal.testing.forking import fork_server

fork_server({address!r})
pytest_plugins = ["stepwire_temporal.testing"]

def pytest_runtest_logreport(report):
    print(report.sections)
"""


@pytest.mark.extended
async def test_a_failure_shows_logs_and_a_killed_run_leaves_nothing(tmp_path):
    (tmp_path / "conftest.py").write_text(USERS_CONFTEST.format(address=fork_server()))
    (tmp_path / "test_users.py").write_text(USERS_TESTS)
    command = ["pytest", "-s", f"--basetemp={tmp_path / 'temp'}"]
    job = Job("pytest:console_main", command, dict(os.environ), tmp_path, sys.path)
    with (log := tmp_path / "output").open("w") as output:
        run = ForkedChild(job, [output.fileno()] * 3)
    with closing(run):
        frozen = await eventually(lambda: re.search(r"FROZEN (\d+)\n", log.read_text()))
        started = family_of(run.pid) | family_of(int(frozen[1]))

    assert "('Log of relay', 'Relay ready" in log.read_text()
    await all_gone(started)


async def test_the_fork_server_ends_with_the_process_that_started_it():
    program = "import stepwire_temporal.testing.forking as f; print(f.fork_server()); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", "-c", program], **pipes) as owner:
        address = Path(owner.stdout.readline().strip())
        started = family_of(owner.pid)
        assert address.is_socket()
        owner.kill()

    await all_gone(started)
    assert not address.parent.exists()


@pytest.mark.extended
@pytest.mark.parametrize("name", ["test_shop.py", "test_bank.py", "test_crash.py"])
async def test_the_examples_in_the_docs(name, start_stack, tmp_path, monkeypatch, request):
    page = (ROOT / "docs" / "testing.md").read_text()
    files = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL))
    (tmp_path / "shop.py").write_text(files["shop.py"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("shop", None))
    example = {}
    exec(files[name], example)
    [test] = [value for key, value in example.items() if key.startswith("test_")]
    [mark] = [mark for mark in test.pytestmark if mark.name == "stack"]

    fixtures = {"stack": await start_stack(*mark.args, **mark.kwargs), "monkeypatch": monkeypatch}
    await test(*(fixtures[parameter] for parameter in inspect.signature(test).parameters))
