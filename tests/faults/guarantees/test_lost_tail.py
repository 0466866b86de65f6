"""The relay comes back on an older copy of its store, so its channels' newest messages are gone."""

import asyncio

import pytest

from stepwire.sessions.feeds.losses import LOST
from stepwire.sessions.feeds.runtime import Runtime
from stepwire_temporal.testing.model import Gate, Hang, ToolCall
from tests.e2e.client_js import driver
from tests.faults.guarantees.support import awaiting_refund, finish, shows, until
from tests.integration.ledger.support import until_saved
from tests.support import calls, states, texts

pytestmark = [
    pytest.mark.stack("tests.apps.faults:watchful", hosted=False),
    pytest.mark.needs_relay,
]


@pytest.fixture
async def browser(stack):
    """`await browser(name)` joins a session with the TypeScript client."""
    async with driver.Node() as node:
        clients = []

        async def join(name):
            clients.append(client := driver.Client(node, name))
            await client.connect({"gateway": stack.gateway.url, "session": name})
            await client.ready()
            return client

        yield join
        for client in clients:
            await client.close()


async def backup(stack):
    await stack.relay.freeze()
    files = {path: path.read_bytes() for path in stack.directory.glob("relay.db*")}
    await stack.relay.thaw()
    return files


async def restore(stack, files):
    await stack.relay.kill()
    for path in stack.directory.glob("relay.db*"):
        path.unlink()
    for path, content in files.items():
        path.write_bytes(content)
    await stack.relay.start()


async def greeted(stack):
    client = await stack.client()
    await finish(client, await client.send("Hello"))
    await until_saved(stack, client)
    return client


async def assert_shown_as_lost(run_id, *viewers):
    for viewer in viewers:
        if isinstance(viewer, driver.Client):
            state = await viewer.rests("complete", "error")
            seen = state["runs"][-1]["id"], state["runs"][-1]["error"], state["incomplete"]
        else:
            run = await finish(viewer, run_id)
            seen = run.id, run.error, viewer.incomplete
        assert seen == (run_id, LOST, True)


async def assert_goes_on(stack, client):
    await stack.assert_agreement(client)
    assert (await finish(client, await client.send("Again"))).status == "complete"
    assert stack.model.refusals == []


@pytest.mark.extended_except("its start")
@pytest.mark.parametrize("kept", ["nothing", "its start", "all but some text"])
async def test_a_run_in_flight_ends_for_every_viewer(stack, browser, kept):
    first, second = Gate(), Gate()
    script = stack.model.on("Go", [first, "One ", second, "two ", Hang()])
    client = await greeted(stack)
    watching = await browser(client.name)
    copies = {"nothing": await backup(stack)}
    run_id = await client.send("Go")
    await until(client, lambda: client.runs[-1].id == run_id and client.runs[-1].steps)
    copies["its start"] = await backup(stack)
    first.open()
    await shows(client, "One ")
    copies["all but some text"] = await backup(stack)
    second.open()
    await shows(client, "One two ")
    await watching.shows("Hello", "OK.", "Go", "One two ")

    await restore(stack, copies[kept])

    await assert_shown_as_lost(run_id, client, watching)
    await script.requests[0].wait_for_disconnect()
    await assert_shown_as_lost(run_id, await stack.client(client.name), await browser(client.name))
    await assert_goes_on(stack, client)


@pytest.mark.extended
async def test_viewers_need_no_worker_and_the_workflow_tells_the_rest(stack, browser):
    stack.model.on("Go", ["One ", Hang()])
    client = await greeted(stack)
    watching = await browser(client.name)
    run_id = await client.send("Go")
    await watching.shows("Hello", "OK.", "Go", "One ")
    await shows(client, "One ")

    await asyncio.gather(stack.worker.kill(), stack.gateway.kill())
    await restore(stack, {})
    await stack.gateway.start()
    await assert_shown_as_lost(run_id, client, watching)

    await stack.worker.start()
    await assert_shown_as_lost(run_id, await stack.client(client.name), await browser(client.name))
    await assert_goes_on(stack, client)


async def test_an_accepted_message_that_no_worker_has_opened(stack):
    client = await greeted(stack)
    copy = await backup(stack)
    await stack.worker.kill()
    run_id = await client.send("Go")

    await restore(stack, copy)

    await assert_shown_as_lost(run_id, client, await stack.client(client.name))


@pytest.mark.extended
async def test_a_lost_approval_cannot_be_given_twice(stack, journal):
    client = await greeted(stack)
    run, call_id, _ = await awaiting_refund(stack, client, ["Paid", Hang()])
    await until_saved(stack, client)
    copy = await backup(stack)
    await client.approve(call_id)
    await shows(client, "Paid")

    await restore(stack, copy)

    await until(client, lambda: client.runs[-1].end)
    await assert_shown_as_lost(run.id, client, await stack.client(client.name))
    assert states(client) == ["output-error"]
    await assert_goes_on(stack, client)
    assert len(journal.entries("refund")) == 1


@pytest.mark.extended
async def test_what_the_ledger_has_is_not_lost(stack, browser):
    gate = Gate()
    stack.model.on("Go", ["One ", gate, "two", ToolCall("lookup", {"key": "k"})], "Done.")
    client = await greeted(stack)
    watching = await browser(client.name)
    run_id = await client.send("Go")
    await shows(client, "One ")
    copy = await backup(stack)
    gate.open()
    await finish(client, run_id)
    await until_saved(stack, client)
    expected = texts(client)
    await watching.shows(*expected)

    await restore(stack, copy)
    early = await browser(client.name)
    await early.shows(*expected)
    await finish(client, await client.send("Again"))

    assert (texts(client), client.incomplete) == ([*expected, "Again", "OK."], False)
    for viewer in (watching, early, await browser(client.name)):
        await viewer.shows(*texts(client))
        assert not (await viewer.rests("complete", "complete", "complete"))["incomplete"]
    await stack.assert_agreement(client)
    stored = (await client._feed.sync()).history(client.name)
    ends = [m.transport["run-id"] async for m in stored if m.name == "ai-run-end"]
    assert run_id in ends  # or the relay would keep the run open for ever


@pytest.mark.stack(in_process=True, shared=False)
async def test_a_save_between_attaching_and_reading_the_ledger_is_no_loss(stack, monkeypatch):
    gate = Gate()
    stack.model.on("Go", ["One ", gate, ToolCall("refund", {"order": "1"})], "Paid.")
    client = await stack.client()
    run_id = await client.send("Go")
    await shows(client, "One ")
    runtime = Runtime(stack.settings)
    read_page = runtime.ledger.turns.page

    async def page_after_the_suspension(session):
        gate.open()
        await finish(client, run_id)
        await until_saved(stack, client)
        return await read_page(session)

    monkeypatch.setattr(runtime.ledger.turns, "page", page_after_the_suspension)
    monkeypatch.setattr("stepwire.sessions.feeds.history._LEDGER_WAIT", 60)
    try:
        async with runtime.feed(client.name):
            await client.approve(calls(client)[0]["toolCallId"])
            run = await finish(client, run_id)
    finally:
        await runtime.close()

    assert (run.status, client.incomplete) == ("complete", False)
