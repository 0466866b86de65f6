"""What was deleted is in no file of the ledger, and does not return to it."""

import random
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from stepwire import AgentSession, Invocation, LedgerUnavailable, Refused
from stepwire.ledger import Ledger, database, schema
from stepwire.sessions.feeds.runtime import Runtime
from stepwire.wire.values import File
from stepwire_temporal.loop.requests import post_once
from tests.integration.ledger.support import closing_ledger, expire, write_turns
from tests.integration.ledger.test_contract import FORMATS, entries
from tests.support import eventually, texts

HOLDER = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
print(database.execute("SELECT count(*) FROM stepwire_segments").fetchall(), flush=True)
input()
"""


def stored(path):
    """Read by another process, since closing a file would drop this one's SQLite locks on it."""
    return subprocess.check_output(["cat", *path.parent.glob(f"{path.name}*")])


async def delete(settings, name):
    async with AgentSession(name, settings=settings) as session:
        await session.delete()


async def texts_in(settings, name):
    async with AgentSession(name, settings=settings) as session:
        return texts(session._feed.conversation)


async def test_no_file_has_the_text_while_another_process_has_the_ledger_open(start_stack):
    stack = await start_stack()
    path = stack.directory / "ledger.db"
    await write_turns(stack.settings, "kept", 1, padding=" zebra")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, path], **pipes) as holder:
        holder.stdout.readline()
        await write_turns(stack.settings, "gone", 2, padding=" aardvark")
        async with closing_ledger(stack.settings.ledger) as ledger:
            await ledger.files.put("gone", File(b"aardvark " * 10_000, "text/plain"))
            await ledger.records.put("gone", "news", "1", "An aardvark, since overwritten")
            await ledger.records.put("gone", "news", "1", "Another aardvark")
        assert b"aardvark" in stored(path.with_name("ledger.db-wal"))

        await delete(stack.settings, "gone")

        content = stored(path)
        holder.communicate(b"\n")
    assert b"aardvark" not in content and b"zebra" in content


@pytest.mark.extended
async def test_rows_that_sqlite_has_moved_leave_no_copies(tmp_path):
    chance, live, gone = random.Random(2), [*range(40)], set()
    path = tmp_path / "ledger.db"
    async with closing_ledger(f"sqlite:///{path}") as ledger:
        for step in range(100):
            rows = [
                {"session": str(n), "id": f"{step}-{index}", "body": b"<%03d>" % n * size}
                for index, n in enumerate(chance.choices(live, k=25))
                for size in [chance.choice([5, 30, 90, 200, 400, 1200])]
            ]
            await ledger.database.run(lambda db, rows=rows: db.execute(schema.files.insert(), rows))
            gone.add(doomed := live.pop(chance.randrange(len(live))))
            live.append(40 + step)
            await ledger.erase(str(doomed))
            if step % 10 == 9:
                await ledger.purge()
                found = set(map(int, set(re.findall(rb"<(\d{3})>", stored(path)))))
                assert found and not found & gone


async def test_opening_a_ledger_leaves_it_as_it_is_and_a_row_costs_its_size(tmp_path):
    path = shutil.copy(FORMATS / "ledger-2.db", tmp_path / "ledger.db")
    before = stored(path)
    async with closing_ledger(f"sqlite:///{path}") as ledger:
        await ledger.check()
    assert len(stored(path)) == len(before)

    async with closing_ledger(f"sqlite:///{path}") as ledger:
        await ledger.turns.append("s", "", entries(0, 900))
    assert len(stored(path)) < len(before) + 900 * 300


async def test_deletions_from_a_large_file_share_a_rewrite(start_stack, monkeypatch):
    monkeypatch.setattr("stepwire.ledger.ledger._SMALL_FILE_MB", 0)
    monkeypatch.setattr("stepwire.ledger.ledger._VACUUM_PAUSE_PER_MB", 10**6)
    monkeypatch.setattr("stepwire.sessions.feeds.ledger_check._INTERVAL", 0.05)
    stack = await start_stack()
    path = stack.directory / "ledger.db"
    server = Runtime(stack.settings)
    await server.open_ledger()
    for name in ("first", "second"):
        await server.ledger.files.put(name, File(b"aardvark " * 100_000, "text/plain"))

    await server.delete_session("first")
    size = path.stat().st_size
    await server.delete_session("second")

    assert 900_000 < size == path.stat().st_size < 1_800_000
    assert b"aardvark" not in stored(path)
    monkeypatch.setattr("stepwire.ledger.ledger._VACUUM_PAUSE_PER_MB", 0)
    await eventually(lambda: path.stat().st_size < 900_000)
    await server.close()


async def test_what_an_older_version_stored_is_erased_as_well(tmp_path):
    path = shutil.copy(FORMATS / "ledger-1.db", tmp_path / "ledger.db")
    async with closing_ledger(f"sqlite:///{path}") as ledger:
        await ledger.check()
        assert b"Question 1" in stored(path)

        await ledger.erase("fixture")
        await ledger.purge()

        assert b"Question" not in stored(path)


async def test_a_deletion_fails_while_a_reader_keeps_the_text(start_stack, monkeypatch):
    stack = await start_stack()
    path = stack.directory / "ledger.db"
    await write_turns(stack.settings, "gone", 1, padding=" aardvark")
    with closing(sqlite3.connect(path, isolation_level=None)) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT count(*) FROM stepwire_segments").fetchall()
        with monkeypatch.context() as patch, pytest.raises(LedgerUnavailable, match="Delete again"):
            patch.setattr(database, "_CHECKPOINT_SECONDS", 0)
            await delete(stack.settings, "gone")
        backup.execute("COMMIT")

        await delete(stack.settings, "gone")

        assert b"aardvark" not in stored(path)


async def test_a_restored_backup_repeats_the_deletions_since(start_stack, tmp_path):
    stack = await start_stack()
    for name in ("gone", "kept"):
        await write_turns(stack.settings, name, 1, padding=f" {name}-text")
    async with closing_ledger(stack.settings.ledger) as ledger:
        await ledger.records.put("gone", "news", "1", "gone-text")
    backup = tmp_path / "backup.db"
    with closing(sqlite3.connect(stack.directory / "ledger.db")) as live:
        live.execute("VACUUM INTO ?", [str(backup)])  # a copy of the file could lack its journal
    assert b"gone-text" in stored(backup)
    await delete(stack.settings, "gone")

    restored = Runtime(stack.settings.model_copy(update={"ledger": f"sqlite:///{backup}"}))
    await restored.open_ledger()

    assert b"gone-text" not in stored(backup) and b"kept-text" in stored(backup)
    await restored.close()
    assert await texts_in(restored.settings, "gone") == []


async def test_repeating_an_erasure_spares_what_came_after_it(ledger):
    await ledger.turns.append("s", "", entries(0, 3))
    assert await ledger.repeat_erasures({"s": "005"})
    await ledger.turns.append("s", "", entries(6, 9))
    await ledger.records.put("s", "news", "1", "New")

    assert not await ledger.repeat_erasures({"s": "005"})

    assert len((await ledger.turns.page("s")).messages) == 3
    assert await ledger.records.get("s", "news", "1")


async def test_a_large_value_that_is_written_late_stays_out(ledger):
    late, new = File(b"late", "text/plain"), File(b"new", "text/plain")
    await ledger.erase("s", through="005")
    await ledger.turns.append("s", "", entries(6, 9))  # the name is in use again

    await ledger.files.put("s", late, as_of="004")
    await ledger.files.put("s", new, as_of="007")

    assert await ledger.files.ids("s") == [new.id]


async def test_a_deletion_that_breaks_off_brings_nothing_back(start_stack, monkeypatch):
    stack = await start_stack()
    await write_turns(stack.settings, "chat", 1)

    async def outage(*_, **__):
        raise LedgerUnavailable("The ledger went out.")

    with monkeypatch.context() as patch, pytest.raises(LedgerUnavailable):
        patch.setattr(Ledger, "erase", outage)
        await delete(stack.settings, "chat")
    await expire(stack, "stepwire:ledger:deletions")
    await write_turns(stack.settings, "chat", 1, first=1)

    assert await texts_in(stack.settings, "chat") == ["Question 1", "Answer 1"]


async def test_sub_agents_go_even_if_their_parents_turn_was_lost(start_stack):
    stack = await start_stack()
    child, others = (
        f"stepwire:child:{'1f' * 12}:chat",
        [f"stepwire:child:{'1f' * 12}:Chat", f"stepwire:child:{'1f' * 12}:a:chat"],
    )
    for name in (child, *others):
        await write_turns(stack.settings, name, 1)

    await delete(stack.settings, "chat")

    assert await texts_in(stack.settings, child) == []
    assert all([await texts_in(stack.settings, name) for name in others])


async def test_a_refused_deletion_takes_no_sub_agent(start_stack):
    stack = await start_stack()
    idle, busy = f"stepwire:child:{'1f' * 12}:chat", f"stepwire:child:{'2f' * 12}:chat"
    cards = [{"type": "data-child", "data": {"session": name}} for name in (idle, busy)]
    await write_turns(stack.settings, "chat", 1, extra=cards)
    await write_turns(stack.settings, idle, 1)
    async with AgentSession(busy, settings=stack.settings) as child:
        task = await post_once(child._feed, "task", "Look into it")
        await child.create_run(Invocation(busy, task.event_id)).start()

        with pytest.raises(Refused, match="Stop it before deleting"):
            await delete(stack.settings, "chat")

    assert await texts_in(stack.settings, idle) == ["Question 0", "Answer 0"]
