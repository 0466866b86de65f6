"""All the processes on a channel service have one ledger, or are refused."""

import asyncio
import shutil
from contextlib import AsyncExitStack, suppress

import httpx
import pytest
from typer.testing import CliRunner

from stepwire import AgentSession, ClientSession, ConfigurationError, InvalidInput, StepwireError
from stepwire.channel.connection import Connection
from stepwire.channel.tokens import caller_token
from stepwire.errors import Refused
from stepwire.sessions.feeds import ledger_check
from stepwire.sessions.feeds.runtime import Runtime
from stepwire.wire.identity import Caller
from stepwire.wire.message import Message
from stepwire_temporal import Gateway, Resident
from stepwire_temporal.cli.commands import commands
from stepwire_temporal.devtools.servers import reserve_port
from tests.apps import agents
from tests.integration.ledger.support import closing_ledger, expire, on_relay, write_turns
from tests.integration.ledger.test_contract import FORMATS
from tests.support import texts

APP = "tests.apps.agents:agent"
MARKS = "stepwire:ledger:name:default"
REFUSAL = "have different ledgers. Give them all the same STEPWIRE_LEDGER"


@pytest.fixture
async def runtime(tmp_path):
    """`runtime(stack, file)` is a process with that ledger file, or with the stack's."""
    async with AsyncExitStack() as cleanup:

        def make(stack, file=None, **changes):
            if file:
                changes["ledger"] = f"sqlite:///{tmp_path / file}"
            made = Runtime(stack.settings.model_copy(update=changes))
            cleanup.push_async_callback(made.close)
            return made

        yield make


async def marks(stack):
    return (await on_relay(stack, "GET", f"{MARKS}/messages")).json()


@pytest.mark.extended
@pytest.mark.processes
async def test_a_process_in_another_folder_is_refused(start_stack, tmp_path, monkeypatch, caplog):
    stack = await start_stack(APP)
    client = await stack.client()
    await client.wait(await client.send("The secret"))
    (tmp_path / "elsewhere.py").write_text("from tests.apps.agents import agent\n")
    stack.app = "elsewhere:agent"
    monkeypatch.chdir(tmp_path)
    unset = stack.settings.model_copy(update={"ledger": None})

    for add in (stack.add_worker, stack.add_gateway):
        with pytest.raises(StepwireError, match=f"Error: .*{REFUSAL}") as error:
            await add(env={"STEPWIRE_LEDGER": ""})
        assert f"others use {stack.settings.ledger} on " in str(error.value)
        assert "Traceback" not in str(error.value)
    with pytest.raises(ConfigurationError, match=REFUSAL):
        async with AgentSession(client.name, settings=unset) as job:
            await job.delete()
    with pytest.raises(ConfigurationError, match=REFUSAL):
        resident = Resident(client.name, settings=unset, temporal=await stack.temporal_client())
        await resident.notify("News")
    stray = stack.settings.model_copy(update={"ledger": "sqlite:///stray.db"})
    with pytest.raises(ConfigurationError, match=REFUSAL):
        await ClientSession(client.name, settings=stray).connect()

    gateway = Gateway(agents.agent, allow_anonymous=True, settings=unset)  # as when it is mounted
    transport = httpx.ASGITransport(gateway)
    async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as http:
        http.params = {"sessionName": client.name}
        answers = [
            await http.get("/api/history"),
            await http.post("/api/files", content=b"text"),
            await http.delete("/api/session"),
            await http.get("/readyz"),
        ]
    await gateway.aclose()

    assert [answer.status_code for answer in answers] == [503] * 4
    assert not any("sqlite" in answer.text for answer in answers)
    assert f"others use {stack.settings.ledger} on " in caplog.text
    assert not [*tmp_path.glob("*.db")]
    assert texts(await stack.client(client.name)) == ["The secret", "OK."]


@pytest.mark.extended
@pytest.mark.processes
async def test_replacing_the_ledger_stops_those_with_the_old_one(start_stack, tmp_path):
    stack = await start_stack(APP, workers=0)
    with reserve_port() as port:
        worker = await stack.add_worker(f"--monitor-port={port}")
    new = {"STEPWIRE_LEDGER": f"sqlite:///{tmp_path}/new.db"}
    invoke = CliRunner().invoke

    refused = await asyncio.to_thread(invoke, commands, ["use-ledger"], env=stack.env | new)
    assert refused.exit_code != 0  # nobody confirmed it
    done = await asyncio.to_thread(invoke, commands, ["use-ledger", "--yes"], env=stack.env | new)

    assert f"It replaces {stack.settings.ledger}" in done.stdout
    async with httpx.AsyncClient() as http:
        assert (await http.get(f"{stack.gateway.url}/readyz")).status_code == 503
        with suppress(httpx.TransportError):  # it may exit before it answers
            assert (await http.get(f"http://127.0.0.1:{port}/readyz")).status_code == 503
    assert await worker.wait() == 1
    assert REFUSAL in worker.log


@pytest.mark.parametrize("hosted", [False, True], ids=["relay", "hosted"])
async def test_of_those_that_start_at_once_only_one_ledger_wins(start_stack, runtime, hosted):
    stack = await start_stack(hosted=hosted)
    files = ["a.db", "b.db", "c.db"] * 2

    starts = (runtime(stack, file).open_ledger() for file in files)
    outcomes = await asyncio.gather(*starts, return_exceptions=True)

    winners = [file for file, outcome in zip(files, outcomes, strict=True) if outcome is None]
    assert winners == [winners[0]] * 2
    assert sum(isinstance(outcome, ConfigurationError) for outcome in outcomes) == 4


@pytest.mark.parametrize(
    ("stray", "real"),
    [
        ("gateway", "worker"),
        ("gateway", "gateway with turns"),
        ("worker", "gateway with turns"),
        ("gateway with turns", "worker with turns"),
    ],
)
@pytest.mark.parametrize("first", ["stray", "real"])
async def test_the_real_ledger_wins_whichever_starts_first(
    start_stack, runtime, tmp_path, stray, real, first
):
    """As after an upgrade, when each process has had a file of its own."""
    stack = await start_stack()
    processes = {"stray": stray, "real": real}
    runtimes = {name: runtime(stack, f"{name}.db") for name in processes}
    for name in sorted(processes, key=lambda name: name != first):
        if "turns" in processes[name]:
            shutil.copy(FORMATS / "ledger-1.db", tmp_path / f"{name}.db")
        with suppress(ConfigurationError):
            await runtimes[name].open_ledger(is_worker="worker" in processes[name])

    with pytest.raises(ConfigurationError, match=REFUSAL):
        await runtimes["stray"].check()
    await runtimes["real"].check()


async def test_a_job_never_makes_do_with_a_new_ledger(start_stack, runtime, tmp_path, monkeypatch):
    """Even where no worker has left a mark, as when they run an older version."""
    stack = await start_stack()
    await write_turns(stack.settings, "chat", 1)
    await expire(stack, MARKS)
    monkeypatch.chdir(tmp_path)
    unset = stack.settings.model_copy(update={"ledger": None})

    async with AgentSession("chat", settings=unset) as job:
        for act in (job.delete, job.export):
            with pytest.raises(ConfigurationError, match="STEPWIRE_LEDGER is not set"):
                await act()

    assert not [*tmp_path.iterdir()]
    await runtime(stack).open_ledger()


async def test_a_program_without_temporal_leaves_its_mark(
    start_stack, runtime, tmp_path, monkeypatch
):
    stack = await start_stack()
    monkeypatch.chdir(tmp_path)
    unset = stack.settings.model_copy(update={"ledger": None})

    await write_turns(unset, "chat", 1)

    with pytest.raises(ConfigurationError, match=REFUSAL):
        await runtime(stack).open_ledger()
    async with AgentSession("chat", settings=unset) as job:
        await job.delete()


async def test_a_ledger_of_format_1_gets_an_id_that_moves_with_it(start_stack, runtime, tmp_path):
    stack = await start_stack()
    shutil.copy(FORMATS / "ledger-1.db", tmp_path / "old.db")
    first = runtime(stack, "old.db")
    await first.open_ledger()
    await first.close()
    (tmp_path / "old.db").rename(tmp_path / "moved.db")

    await runtime(stack, "moved.db").open_ledger()

    with pytest.raises(ConfigurationError, match=REFUSAL):
        await runtime(stack, "old.db").open_ledger()


async def test_a_running_process_keeps_its_mark(start_stack, runtime, monkeypatch):
    stack = await start_stack()
    running, newcomer = runtime(stack), runtime(stack, "new.db")
    await running.open_ledger()
    await running.check()
    assert len(await marks(stack)) == 1

    with monkeypatch.context() as patch:
        patch.setattr(ledger_check, "_RENEWAL", -1)
        await running.check()
    assert len(await marks(stack)) == 2

    await expire(stack, MARKS)
    await newcomer.open_ledger()
    await running.check()
    with pytest.raises(ConfigurationError, match=REFUSAL):
        await newcomer.check()
    await expire(stack, MARKS)
    with pytest.raises(ConfigurationError, match=REFUSAL):
        await newcomer.check()


async def test_a_start_during_an_outage_is_judged_after_it(start_stack, runtime):
    stack = await start_stack()
    await runtime(stack).open_ledger()
    line = await stack.proxy(stack.relay)
    await line.cut(refuse=True)
    stray = runtime(stack, "stray.db", relay_url=line.url)
    await stray.open_ledger()

    await line.release()

    with pytest.raises(ConfigurationError, match=REFUSAL):
        async with stray.feed("chat"):
            pass


async def test_two_apps_may_share_a_relay_and_a_deletion_reaches_both(start_stack, runtime):
    stack = await start_stack()
    support, hr = runtime(stack), runtime(stack, "hr.db", ledger_name="hr")
    await asyncio.gather(support.open_ledger(), hr.open_ledger())
    for name in ("hr:1", "hr:2"):
        await write_turns(hr.settings, name, 1)
    with pytest.raises(ConfigurationError, match=REFUSAL):
        await runtime(stack, ledger_name="hr").open_ledger()

    await support.delete_session("hr:1")
    await hr.check()

    async with closing_ledger(hr.settings.ledger) as ledger:
        pages = [await ledger.turns.page(name) for name in ("hr:1", "hr:2")]
    assert [bool(page.messages) for page in pages] == [False, True]
    with pytest.raises(ConfigurationError, match="STEPWIRE_LEDGER_NAME is 1 to 64"):
        runtime(stack, ledger_name="human resources")


async def test_no_session_and_no_client_reaches_the_marks(start_stack, runtime):
    stack = await start_stack()
    await (server := runtime(stack)).open_ledger()

    async def token():
        return caller_token(server.access, Caller("ada"), "chat")

    connection = Connection(token)
    with pytest.raises(Refused, match="lacks 'publish'"):
        await (await connection.link()).publish(MARKS, [Message(name="stepwire-ledger", data="")])
    await connection.close()
    for name in (MARKS, "stepwire:ledger"):
        with pytest.raises(InvalidInput, match="reserved"):
            await server.delete_session(name)
