"""The contract of the store seam, on every store."""

import asyncio

import pytest

from stepwire.relay.records import END, position_text
from stepwire.relay.stores import open_store
from stepwire.relay.stores.base import Commit
from tests.integration.relay.support import STORES, store_maker

BASE = 1_800_000_000_000_000


def serial(n):
    return f"{position_text(BASE + n)}:000"


@pytest.fixture(params=STORES)
async def store(request):
    """Channel "a" holds records 1 to 5, and messages 1 to 3, which is as far as it is settled."""
    store = await open_store(store_maker(request)())
    commit = Commit(
        after=0,
        records=[(BASE + n, b"record %d" % n) for n in range(1, 6)],
        messages={serial(n): b"message %d" % n for n in range(1, 4)},
        ids={f"id-{n}": serial(n) for n in range(1, 4)},
        settled=BASE + 3,
    )
    assert await store.commit("a", commit)
    yield store
    await store.close()


async def numbers(reading):
    return [int(body.split()[1]) for body in await reading]


async def test_the_tip_names_the_head_and_the_settled_position(store):
    assert (await store.tip("a"))[:2] == (BASE + 5, BASE + 3)
    assert (await store.tip("b"))[:2] == (0, 0)


async def test_a_cancel_ends_its_caller_whenever_it_comes(store):
    async def keep_reading():
        for _ in range(100):
            await store.begun_before(END)

    for turns_of_the_loop in range(20):
        reading = asyncio.create_task(keep_reading())
        for _ in range(turns_of_the_loop):
            await asyncio.sleep(0)
        reading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reading


async def test_ranges_leave_out_both_ends(store):
    assert await numbers(store.records("a", BASE + 1, BASE + 5, 10)) == [2, 3, 4]
    assert await numbers(store.records("a", 0, END, 2, backwards=True)) == [5, 4]
    assert await numbers(store.messages("a", serial(1), serial(3), 10)) == [2]
    assert await numbers(
        store.messages("a", position_text(0), position_text(END), 2, backwards=True)
    ) == [3, 2]
    assert await store.messages("a", serial(3), serial(1), 10) == []
    assert await store.records("b", 0, END, 10) == []


async def test_a_message_is_replaced_in_place(store):
    commit = Commit(BASE + 5, [(BASE + 6, b"")], {serial(2): b"\xff\x00"}, settled=BASE + 6)
    await store.commit("a", commit)
    assert await store.message("a", serial(2)) == b"\xff\x00"
    assert len(await store.messages("a", position_text(0), position_text(END), 10)) == 3
    assert await store.message("b", serial(2)) is None


async def test_ids_belong_to_their_channel(store):
    assert await store.serials("a", ["id-2", "other"]) == {"id-2": serial(2)}
    assert await store.serials("b", ["id-2"]) == {}


async def test_trimming_spares_what_is_not_settled(store):
    await store.trim_logs(BASE + 2)
    assert await numbers(store.records("a", 0, END, 10)) == [2, 3, 4, 5]
    await store.trim_logs(BASE + 100)
    assert await numbers(store.records("a", 0, END, 10)) == [4, 5]
    assert (await store.tip("a")).head == BASE + 5


async def test_expiry_removes_messages_ids_and_records(store):
    assert await store.begun_before(BASE + 2) == ["a"]
    await store.expire("a", BASE + 3)
    assert await numbers(store.messages("a", position_text(0), position_text(END), 10)) == [3]
    assert await numbers(store.records("a", 0, END, 10)) == [3, 4, 5]
    assert await store.serials("a", ["id-2", "id-3"]) == {"id-3": serial(3)}
    assert await store.begun_before(BASE + 2) == []


async def test_the_saved_serial_only_rises_and_ends_with_its_channel(store):
    for n in (2, 1):
        assert await store.commit("a", Commit(BASE + 5, saved=serial(n)))
    await store.commit("b", Commit(0, saved=serial(1)))
    assert [await store.saved(name) for name in "ab"] == [serial(2), ""]
    await store.erase("a")
    assert await store.saved("a") == ""


async def test_erasing_leaves_only_a_floor(store):
    await store.erase("a", head=BASE + 4)
    assert (await store.tip("a")).head == BASE + 5
    await store.erase("a")
    assert await store.tip("a") == (0, 0, BASE + 5)
    assert await store.records("a", 0, END, 10) == []
    assert await store.message("a", serial(1)) is None
    assert await store.serials("a", ["id-1"]) == {}
    assert await store.begun_before(END) == []
