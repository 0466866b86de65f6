"""After `stepwire reencrypt`, everything opens without the old key."""

import asyncio
import base64
import os
import shutil
import sqlite3
from contextlib import AsyncExitStack, aclosing, closing

import psycopg
import pytest
from sqlalchemy import LargeBinary, select
from typer.testing import CliRunner

from stepwire.encryption import Keyring
from stepwire.ledger import Ledger, schema
from stepwire.ledger.reencryption import ENCRYPTED_COLUMNS, scan_ledger
from stepwire.relay.records import END
from stepwire.relay.stores import encrypted, open_store
from stepwire.wire.values import File
from stepwire_temporal.cli.operations import commands
from tests.integration.relay.support import (
    BROWSER,
    FORMATS,
    STORES,
    InProcessRelay,
    store_maker,
    token,
    with_format_1,
)
from tests.support import texts

VARIABLE = "STEPWIRE_ENCRYPTION_KEYS"
OLD, NEW, LOST = (base64.b64encode(os.urandom(32)).decode() for _ in range(3))
OLD_ID, NEW_ID, LOST_ID = Keyring(f"{OLD},{NEW},{LOST}").ids
BOTH = f"{NEW},{OLD}"


async def reencrypt(keys, *options, **env):
    """The command's exit status, and all that it said."""
    env = {"TEMPORAL_ADDRESS": "127.0.0.1:1", **env, VARIABLE: keys}
    result = await asyncio.to_thread(CliRunner().invoke, commands, ["reencrypt", *options], env=env)
    error = result.exception
    said = " ".join([result.output, str(error), *getattr(error, "__notes__", ())])
    assert not any(key in said for key in (OLD, NEW, LOST))
    return result.exit_code, said


@pytest.fixture(params=["sqlite", "postgres"])
def ledger_url(request):
    return store_maker(request)().replace("relay.db", "ledger.db")


@pytest.fixture
async def open_ledger():
    async with AsyncExitStack() as cleanup:

        def open_one(url, keys):
            ledger = Ledger(url, Keyring(keys))
            cleanup.push_async_callback(ledger.close)
            return ledger

        yield open_one


@pytest.fixture
async def store_url(tmp_path):
    return with_format_1(f"sqlite:///{tmp_path}/store.db")


async def contents(ledger):
    """Every row that is not about the ledger itself, decrypted."""

    def read(connection):
        rows = []
        for column in ENCRYPTED_COLUMNS:
            query = select(column.table).where(column.table.c.session != schema.OWN_SESSION)
            for row in connection.execute(query.order_by(*column.table.primary_key)).mappings():
                body = ledger.database.decrypt(row[column], row["session"])
                rows.append({**row, column.name: body})
        return rows

    return await ledger.database.run(read)


async def channel_contents(url, keys):
    store = await open_store(url)
    try:
        readable = await encrypted(store, Keyring(keys))
        return (
            await readable.records("chat", 0, END, 1000),
            await readable.messages("chat", "", "~", 1000),
            await readable.tip("chat"),
        )
    finally:
        await store.close()


async def last(scan):
    return [tally async for tally in scan][-1]


def test_every_binary_column_is_rewritten():
    columns = [column for table in schema.metadata.tables.values() for column in table.columns]

    assert {each for each in columns if isinstance(each.type, LargeBinary)} == {*ENCRYPTED_COLUMNS}


@pytest.mark.extended
async def test_a_key_is_retired_beside_running_processes(start_stack):
    stack = await start_stack("tests.apps.agents:agent")
    env, ours = dict(stack.env), ("--task-queue", stack.task_queue)

    async def restart_with(keys):
        stack.env[VARIABLE] = keys
        await stack.relay.restart()
        await asyncio.gather(stack.worker.restart(), stack.gateway.restart())

    await restart_with(OLD)
    stack.model.on("First", "Under the old key.")
    client = await stack.client()
    await client.wait(await client.send("First"))

    status, said = await reencrypt(BOTH, **env)
    assert (status, f"writes with {OLD_ID}" in said) == (1, True)
    status, said = await reencrypt(BOTH, "--stopped", "--dry-run", **env)
    assert (status, said.count(f"with key {OLD_ID}"), f"with key {NEW_ID}" in said) == (0, 2, False)

    await restart_with(BOTH)
    status, said = await reencrypt(BOTH, *ours, **env)
    assert status == 3, said
    assert f"Keep {OLD_ID} for now: Temporal has 0 running and 1 closed" in said

    # As if Temporal had forgotten that workflow.
    status, said = await reencrypt(BOTH, "--task-queue", "it's unused", **env)
    assert status == 0, said
    assert said.count("had 0 rewritten") == 2
    assert f"You can remove {OLD_ID}" in said

    await restart_with(NEW)
    script = stack.model.on("Second", "Under the new key.")
    reloaded = await stack.client(client.name)
    await reloaded.wait(await reloaded.send("Second"))
    assert texts(reloaded) == ["First", "Under the old key.", "Second", "Under the new key."]
    assert "Under the old key." in str(script.requests[0].messages)
    # What began after the rewrite holds nothing up.
    assert "0 running and 1 closed" in (await reencrypt(BOTH, *ours, **env))[1]


@pytest.mark.extended_except("ledger-1.db")
@pytest.mark.parametrize("name", ["ledger-1.db", "ledger-2.db", "graph-threads-1.db"])
async def test_ledgers_of_earlier_formats(name, tmp_path, store_url, open_ledger):
    path = shutil.copy(FORMATS / name, tmp_path / "ledger.db")
    original = shutil.copy(FORMATS / name, tmp_path / "original.db")
    url = f"sqlite:///{path}"
    expected = await contents(open_ledger(f"sqlite:///{original}", None))

    for keys, status in [(OLD, 0), (BOTH, 3)]:
        result = await reencrypt(keys, "--stopped", "--store", store_url, STEPWIRE_LEDGER=url)
        assert result[0] == status, result

    assert "Temporal cannot be asked" in result[1]
    stored = b"".join(each.read_bytes() for each in tmp_path.glob("ledger.db*"))
    bodies = [row["body"][:40] for row in expected if len(row.get("body", b"")) >= 40]
    assert bodies and not any(body in stored for body in bodies)
    assert await contents(open_ledger(url, NEW)) == expected


@pytest.mark.extended_except("sqlite")
@pytest.mark.parametrize("kind", STORES)
async def test_stores_of_the_first_format(kind, request, tmp_path):
    request.param = kind
    url = with_format_1(store_maker(request)())
    ledger = f"sqlite:///{shutil.copy(FORMATS / 'ledger-2.db', tmp_path)}"
    expected = await channel_contents(url, None)
    assert all(expected)

    for keys in (OLD, BOTH):
        _, said = await reencrypt(keys, "--stopped", "--store", url, STEPWIRE_LEDGER=ledger)

    count = len(expected[0]) + len(expected[1])
    assert (
        f"store had {count} rewritten, and has {count} records: {count} with key {NEW_ID}" in said
    )
    assert await channel_contents(url, NEW) == expected


@pytest.mark.extended_except("sqlite")
async def test_it_resumes_and_undoes_no_write(ledger_url, open_ledger):
    old, ledger = open_ledger(ledger_url, OLD), open_ledger(ledger_url, BOTH)
    await old.records.claim("chat", "lock", "1")
    await old.records.change("chat", {("n", f"{n:03}"): "old" for n in range(250)}, ("lock", "1"))
    await old.conversations.create("chat", "ann")
    await old.conversations.rename("chat", "A title")
    files = [File(bytes([n]) * 3 * 2**20, "application/octet-stream") for n in range(2)]
    for file in files:
        await old.files.put("chat", file)

    async with aclosing(scan_ledger(ledger.database, Keyring(BOTH))) as broken_off:
        assert (await anext(broken_off)).rewritten == 100

    async def write():
        for n in range(100, 250, 5):
            await ledger.records.put("chat", "n", f"{n:03}", "new")
            await ledger.records.delete("chat", "n", f"{n + 1:03}")

    await asyncio.gather(write(), last(scan_ledger(ledger.database, Keyring(BOTH))))

    retired = open_ledger(ledger_url, NEW)
    assert {
        int(each.key): each.value for each in await retired.records.in_session("chat", "n")
    } == {
        n: "new" if n >= 100 and n % 5 == 0 else "old" for n in range(250) if n < 100 or n % 5 != 1
    }
    assert [await retired.files.get("chat", file.id) for file in files] == files
    assert b"A title" in [row.get("title") for row in await contents(retired)]


@pytest.mark.extended
async def test_a_locked_row_is_not_waited_for_and_keeps_the_key(postgres, store_url, open_ledger):
    url = postgres.new_url()
    await open_ledger(url, OLD).records.put("chat", "kind", "key", 1)

    with psycopg.connect(url) as writer:
        writer.execute("SELECT FROM stepwire_records FOR UPDATE")
        status, said = await reencrypt(BOTH, "--store", store_url, STEPWIRE_LEDGER=url)

    assert (status, "records that are locked" in said, "Keep every key" in said) == (1, True, True)


async def test_what_cannot_be_read_is_named_and_left(tmp_path, store_url, open_ledger):
    url = f"sqlite:///{tmp_path}/ledger.db"
    for session, keys in [("damaged", OLD), ("lost", LOST), ("whole", OLD)]:
        await open_ledger(url, keys).records.put(session, "kind", "key", session)
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as file, file:
        file.execute("UPDATE stepwire_records SET session = 'moved' WHERE session = 'damaged'")

    status, said = await reencrypt(BOTH, "--store", store_url, STEPWIRE_LEDGER=url)

    assert status == 1
    assert f"records with key {LOST_ID}. Add that key" in said
    assert "1 damaged" in said and "still writes" not in said
    for session, keys in [("lost", LOST), ("whole", NEW)]:
        assert (await open_ledger(url, keys).records.get(session, "kind", "key")).value == session


@pytest.mark.extended
async def test_it_takes_no_missing_store_for_a_finished_one(tmp_path, store_url):
    url = f"sqlite:///{tmp_path}/ledger.db"
    assert "There is no ledger" in (await reencrypt(NEW, STEPWIRE_LEDGER=url))[1]
    assert "Set STEPWIRE_ENCRYPTION_KEYS" in (await reencrypt("", STEPWIRE_LEDGER=url))[1]

    shutil.copy(FORMATS / "ledger-1.db", tmp_path / "ledger.db")
    assert "Name it with --store" in (await reencrypt(NEW, "--stopped", STEPWIRE_LEDGER=url))[1]
    async with InProcessRelay(store_url):
        _, said = await reencrypt(NEW, "--stopped", "--store", store_url, STEPWIRE_LEDGER=url)

    assert "has the store to itself" in said and "set STEPWIRE_RELAY_URL" in said
    assert (tmp_path / "ledger.db").read_bytes() == (FORMATS / "ledger-1.db").read_bytes()
    assert not (tmp_path / "relay.db").exists()


async def test_a_relay_rewrites_only_for_its_key_and_with_its_first(store_url):
    async with InProcessRelay(store_url, encryption_keys=BOTH) as relay:
        for query, credential, status in [
            ("", token("ann", {"chat": BROWSER}), 401),
            (f"?to={OLD_ID}", None, 409),
            ("?to=", None, 409),
        ]:
            response = await relay.request("POST", f"/keys/reencrypt{query}", credential)
            assert response.status_code == status
