"""`stepwire check` names each fault with its remedy, prints no secret and changes nothing."""

import base64
import os
import shutil
import socket
import sqlite3
from contextlib import closing

import psycopg
import pytest

from stepwire.encryption import Keyring
from stepwire.ledger import Ledger
from tests.integration.relay.support import FORMATS, KEY, SECRET, free_port

ENCRYPTION_KEY = base64.b64encode(os.urandom(32)).decode()
KEY_ID = Keyring(ENCRYPTION_KEY).first_id
APP = """
from stepwire_temporal import Agent, subagent

helper = subagent(Agent("anthropic/claude-haiku-4-5"), name="helper", description="Helps.")
agent = Agent(["openai/gpt-6-luna", "ollama_chat/llama3"], tools=[helper], name="mine")
"""


@pytest.fixture
def check(forked):
    """Gives the lines that are not `ok`, by subject, and the whole output as "all"."""

    async def run(*arguments, **env):
        env = {"STEPWIRE_KEY": KEY, "TEMPORAL_ADDRESS": f"127.0.0.1:{free_port()}"} | env
        process = forked("check", *arguments, env=env)
        status, faults = await process.wait(), {"all": process.log}
        for line in process.log.splitlines():
            if line.startswith(("FAIL", "warn")):
                subject = line.split()[1]
                faults[subject] = faults.get(subject, "") + line
        assert status == ("FAIL" in process.log), process.log
        assert not any(each in process.log for each in (SECRET, ENCRYPTION_KEY, "hunter2"))
        return faults

    return run


@pytest.mark.extended
async def test_a_running_deployment_and_what_does_not_fit_it(start_stack, check, tmp_path):
    spec = "tests.apps.agents:agent"
    stack = await start_stack(spec, env={"STEPWIRE_ENCRYPTION_KEYS": ENCRYPTION_KEY})
    queue = ("--task-queue", stack.task_queue, "--allow-anonymous")
    (tmp_path / "mine.py").write_text(APP)
    env = stack.env | {"STEPWIRE_ENCRYPTION_KEYS": ENCRYPTION_KEY}

    found = await check(**env)
    assert found.keys() == {"all"}, found["all"]
    assert found["all"].count(f"with key {KEY_ID}") == 2

    found = await check("mine:agent", *queue, **env | {"STEPWIRE_ENCRYPTION_KEYS": ""})
    assert "Give this app a queue of its own" in found["temporal"]
    for subject in ("ledger", "channel"):
        assert f"Add {KEY_ID} to STEPWIRE_ENCRYPTION_KEYS" in found[subject]

    other = {"STEPWIRE_LEDGER": f"sqlite:///{tmp_path}/other.db", "TEMPORAL_NAMESPACE": "absent"}
    found = await check(**env | other)
    assert "Give them all the same STEPWIRE_LEDGER" in found["channel"]
    assert "Check TEMPORAL_NAMESPACE" in found["temporal"]
    assert not (tmp_path / "other.db").exists()

    wrong = env["STEPWIRE_KEY"].partition(":")[0] + ":hunter2-is-not-its-secret"
    assert "STEPWIRE_KEY" in (await check(**env | {"STEPWIRE_KEY": wrong}))["channel"]


async def test_every_fault_is_reported_at_once(check, tmp_path):
    (tmp_path / "mine.py").write_text(APP)

    found = await check(
        "mine:agent",
        STEPWIRE_KEY="app.key:hunter2",
        STEPWIRE_LEDGER=f"postgresql://me:hunter2@127.0.0.1:{free_port()}/app",
        STEPWIRE_ENCRYPTION_KEYS="hunter2",
        STEPWIRE_ENCRYPTON_KEY="hunter2",
        STEPWIRE_LIMIT_REQUESTS_PER_SECOND="many",
    )

    for subject, advice in [
        ("app", "no authorize function"),
        ("model", "Set OPENAI_API_KEY"),
        ("model", "Sub-agent helper: anthropic/claude-haiku-4-5 has no key. Set ANTHROPIC_API_KEY"),
        ("settings", "openssl rand -base64 32"),
        ("settings", "Did you mean STEPWIRE_ENCRYPTION_KEYS?"),
        ("settings", "STEPWIRE_LIMIT_REQUESTS_PER_SECOND"),
        ("key", "at least 32 characters"),
        ("temporal", "set TEMPORAL_ADDRESS"),
        ("ledger", "Check STEPWIRE_LEDGER"),
        ("store", "Connection refused"),
    ]:
        assert advice in found[subject], found["all"]
    assert "ollama" not in found["model"]


async def test_an_app_that_fails_to_load_shows_no_secret(check, tmp_path):
    (tmp_path / "mine.py").write_text("import os\nraise ValueError(os.environ['STEPWIRE_KEY'])")

    found = await check("mine:agent")

    assert "Importing mine failed" in found["app"]
    assert 'mine.py", line 2' in found["all"]


@pytest.mark.extended
async def test_servers_that_never_answer(check):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        found = await check(
            TEMPORAL_ADDRESS=address,
            STEPWIRE_RELAY_URL=f"http://{address}",
            STEPWIRE_LEDGER=f"postgresql://me:hunter2@{address}/app?connect_timeout=600",
        )

    assert "No answer in 6 s. Check STEPWIRE_LEDGER" in found["ledger"]
    assert "TEMPORAL_ADDRESS" in found["temporal"]
    assert "STEPWIRE_RELAY_URL" in found["channel"]


async def test_the_releases_files_are_not_migrated_and_a_newer_one_is_refused(check, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for name in ("ledger", "relay"):
        shutil.copy(FORMATS / f"{name}-1.db", folder / f"{name}.db")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    url = f"sqlite:///{folder}/ledger.db"

    found = await check(STEPWIRE_LEDGER=url, STEPWIRE_ENCRYPTION_KEYS=ENCRYPTION_KEY)

    assert "has format 1. The next start migrates it" in found["all"]
    for subject in ("ledger", "store"):
        assert found[subject].startswith("warn") and "stepwire reencrypt" in found[subject]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    with closing(sqlite3.connect(folder / "ledger.db")) as file, file:
        file.execute("UPDATE stepwire_format SET version_num = '99'")
    assert "Upgrade stepwire" in (await check(STEPWIRE_LEDGER=url))["ledger"]


@pytest.mark.extended
async def test_postgresql_gets_no_tables_and_its_rights_are_checked(check, postgres):
    url = postgres.new_url()

    assert (await check(STEPWIRE_LEDGER=url)).keys() == {"all", "temporal"}

    with psycopg.connect(url, autocommit=True) as connection:
        assert not connection.execute("SELECT FROM pg_tables WHERE schemaname = 'public'").rowcount
        connection.execute("CREATE ROLE reader LOGIN PASSWORD 'hunter2'")
        as_reader = url.replace(f"stepwire:{postgres.PASSWORD}", "reader:hunter2")
        assert "Grant CREATE" in (await check(STEPWIRE_LEDGER=as_reader))["ledger"]

        ledger = Ledger(url, Keyring(ENCRYPTION_KEY))
        await ledger.check_keys()
        await ledger.close()
        assert f"Add {KEY_ID}" in (await check(STEPWIRE_LEDGER=url))["ledger"]
