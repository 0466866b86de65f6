"""What the ledger promises, on SQLite and on PostgreSQL."""

import asyncio
import base64
import shutil
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from stepwire import ConfigurationError
from stepwire.encryption import Keyring
from stepwire.ledger import Ledger, schema
from stepwire.wire.message import Entry, Message
from stepwire.wire.values import File
from tests.integration.ledger.support import closing_ledger, fold, texts_of
from tests.support import DATA

FORMATS = DATA / "formats"


def entries(start, stop):
    """Turns of three messages each."""
    return [
        Entry(Message("m", f"text {n} \0 é", serial=f"{n:03}", version=f"{n:03}"), n % 3 == 0)
        for n in range(start, stop)
    ]


def numbers(page):
    return [int(message.serial) for message in page.messages]


async def test_writers_that_overlap_store_each_message_once(ledger):
    ends = [4, 9, 2, 9, 7, 1]
    done = await asyncio.gather(*(ledger.turns.append("s", "", entries(0, end)) for end in ends))

    page = await ledger.turns.page("s")
    assert all(done)
    assert page.messages == [entry.message for entry in entries(0, 9)]
    assert (page.complete_through, page.has_older) == ("008", False)
    assert not await ledger.turns.append("s", "011", entries(12, 15))  # that would leave a hole
    assert await ledger.turns.page("s") == page


async def test_pages_hold_whole_turns(ledger):
    for start, stop in [(0, 4), (4, 5), (5, 14)]:
        await ledger.turns.append("s", "", entries(start, stop))

    newest = await ledger.turns.page("s", turns=2)
    middle = await ledger.turns.page("s", before="009", turns=2)
    oldest = await ledger.turns.page("s", before="003", turns=1)

    assert (numbers(newest), newest.has_older) == ([*range(9, 14)], True)
    assert (numbers(middle), middle.has_older) == ([*range(3, 9)], True)
    assert (numbers(oldest), oldest.has_older) == ([0, 1, 2], False)
    assert numbers(await ledger.turns.page("s", before="008", turns=1)) == [6, 7]
    assert numbers(await ledger.turns.page("other")) == []


async def test_records_by_the_start_of_their_owners(ledger):
    for session, owner in [("a_1", "xp"), ("a_2", "yp"), ("ab", "xq"), ("a_3", "zp")]:
        await ledger.records.put(session, "approval", session, None, owner=owner)

    async def found(*prefixes, sessions="", after=(0, ""), limit=9):
        read = ledger.records.oldest_of_owners
        return await read(prefixes, "approval", sessions=sessions, after=after, limit=limit)

    [first] = await found("x", "yp", limit=1)
    rest = await found("x", "yp", after=(first.created_at, first.key))
    assert [each.session for each in (first, *rest)] == ["a_1", "a_2", "ab"]
    assert await found("x", sessions="a_") == [first]


async def test_sessions_by_the_ends_of_their_names(ledger):
    assert await ledger.turns.sessions_named("stepwire:child:", ":a") == []


async def test_records(ledger):
    records = ledger.records
    raced = await asyncio.gather(
        *(records.put_if_absent("a", "thread", "k", n, owner="ada") for n in range(4))
    )
    assert len({record.value for record in raced}) == 1

    await records.put("a", "thread", "k", {"title": "First"})
    await records.put("b", "thread", "k", {"title": "Second"}, owner="ada")
    await records.put("c", "thread", "k", {"title": "Not hers"}, owner="bob")
    await records.put("a", "lease", "k", None, owner="ada")

    hers = await records.owned_by("ada", "thread")
    assert [record.value["title"] for record in hers] == ["Second", "First"]
    assert await records.owned_by("ada", "thread", limit=1) == hers[:1]
    assert [record.kind for record in await records.in_session("a")] == ["thread", "lease"]
    assert not await records.delete("a", "thread", "k", owner="someone else")
    assert [await records.delete("a", "thread", "k") for _ in range(2)] == [True, False]
    assert await records.get("a", "thread", "k") is None


async def fill(ledger, session):
    file = File(b"secret\n\0\xff", "image/png")
    await ledger.turns.append(session, "", entries(0, 6))
    await ledger.files.put(session, file)
    await ledger.files.put(session, file)
    await ledger.records.put(session, "kind", "key", "secret")
    return file


async def test_an_erased_session_stays_erased_and_others_are_untouched(ledger):
    file = await fill(ledger, "gone")
    await fill(ledger, "kept")

    await ledger.erase("gone", through="008")
    await ledger.turns.append("gone", "", entries(0, 10))  # a writer that had it all in memory

    assert numbers(await ledger.turns.page("gone")) == [9]
    assert await ledger.files.get("gone", file.id) is None
    assert await ledger.records.in_session("gone") == []
    assert numbers(await ledger.turns.page("kept")) == [*range(6)]
    assert await ledger.files.get("kept", file.id) == file


async def test_every_body_is_encrypted(ledger_url):
    ledger = Ledger(ledger_url, Keyring(base64.b64encode(bytes(32)).decode()))
    file = await fill(ledger, "s")

    for table in (schema.segments, schema.files, schema.records):
        query = select(table.c.body)
        bodies = await ledger.database.run(lambda db, query=query: db.scalars(query).all())
        assert bodies and not any(b"secret" in body or b"text 1" in body for body in bodies)
    assert numbers(await ledger.turns.page("s")) == [*range(6)]
    assert await ledger.files.get("s", file.id) == file
    assert (await ledger.records.get("s", "kind", "key")).value == "secret"
    await ledger.close()


OPENER = """
import asyncio, sys
import alembic.command
from stepwire.ledger import Ledger
ledger = Ledger(sys.argv[1])
print(flush=True)
input()
asyncio.run(ledger.records.put("s", "kind", sys.argv[2], 1))
"""


@pytest.mark.extended
async def test_processes_that_open_a_new_ledger_at_once_all_get_the_schema(ledger, ledger_url):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    openers = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", OPENER, ledger_url, n, **pipes)
        for n in "123"
    ]
    for opener in openers:
        await opener.stdout.readline()
    await asyncio.gather(*(opener.communicate(b"\n") for opener in openers))

    def differences(connection):
        options = {"version_table": schema.VERSION_TABLE}
        return compare_metadata(
            MigrationContext.configure(connection, opts=options), schema.metadata
        )

    assert sorted(record.key for record in await ledger.records.in_session("s")) == [*"123"]
    assert await ledger.database.run(differences) == []


async def test_a_newer_format_is_refused(ledger, ledger_url):
    statement = f"UPDATE {schema.VERSION_TABLE} SET version_num = '99'"
    await ledger.database.run(lambda connection: connection.exec_driver_sql(statement))

    async with closing_ledger(ledger_url) as reopened:
        with pytest.raises(ConfigurationError, match=r"has format 99.*Upgrade stepwire"):
            await reopened.check()


async def test_a_ledger_of_format_1_is_still_read(tmp_path):
    shutil.copy(FORMATS / "ledger-1.db", tmp_path)

    async with closing_ledger(f"sqlite:///{tmp_path}/ledger-1.db") as ledger:
        conversation = fold((await ledger.turns.page("fixture")).messages)
        file = File(b"hello", "text/plain")

        assert texts_of(conversation) == ["Question 0", "Answer 0", "Question 1", "Answer 1"]
        assert await ledger.files.get("fixture", file.id) == file
        assert (await ledger.records.get("fixture", "kind", "key")).value == {"a": 1}


async def test_errors_name_the_cause_and_no_password(postgres):
    right = postgres.new_url()
    place, _, database = right.rpartition("/")
    for url, cause in [
        (right.replace(postgres.PASSWORD, "hunter2"), "password authentication failed"),
        (f"{place}/missing?password={postgres.PASSWORD}", "does not exist"),
        (f"{right}?schema=public", "invalid connection option"),
    ]:
        async with closing_ledger(url) as ledger:
            with pytest.raises(ConfigurationError, match=cause) as raised:
                await ledger.check()
        assert "hunter2" not in str(raised.value) and postgres.PASSWORD not in str(raised.value)
        assert raised.value.__context__ is None
    async with closing_ledger(
        f" {place.replace('postgresql', 'postgres')}/{database}/\n"
    ) as ledger:
        await ledger.check()
    with pytest.raises(ConfigurationError, match="write a password's @ as %40"):
        Ledger(right.replace(postgres.PASSWORD, "hunter@2"))


@pytest.mark.parametrize("url", ["ledger.db", "sqlite://", "mysql://a:hunter2@b/c", "x://a:b@c:d"])
def test_a_bad_url_is_a_clear_error(url):
    with pytest.raises(ConfigurationError, match=r"^STEPWIRE_LEDGER must be sqlite:///FILE or"):
        Ledger(url)
