"""What holds for the stock client of every HTTP protocol.

Each scenario plays in all of them at once, each in a conversation of its own, so that they share
one stack and each kill. `-k` cannot choose among them: set `STEPWIRE_TEST_FRONT_ENDS=use-chat`.
"""

import asyncio
import os
from contextlib import AsyncExitStack
from uuid import uuid4

import httpx
import pytest

from stepwire_temporal.testing.model import Cut, Gate, Hang, Reasoning, ToolCall
from tests.stock import front_ends
from tests.stock.front_ends import FrontEnd, call, transcript_of
from tests.support import said

pytestmark = [
    pytest.mark.processes,
    pytest.mark.stack(
        "tests.apps.agents:watchful", authorize="tests.integration.threads.support:authorize"
    ),
]

NAMES = os.environ.get("STEPWIRE_TEST_FRONT_ENDS", "").split() or front_ends.NAMES
ANN = {"x-user": "ann"}


class Tabs:
    """Opens stock clients, and compares them with the fold."""

    def __init__(self, stack, cleanup):
        self.stack, self.cleanup = stack, cleanup

    async def open(self, name, session=None, gateway=None):
        tab = FrontEnd(
            name, (gateway or self.stack.gateway).url, session or str(uuid4()), headers=ANN
        )
        await tab.__aenter__()
        self.cleanup.push_async_callback(close, tab)
        return tab

    async def assert_shows(self, tab, *transcript):
        """The tab comes to rest on `transcript`, which is the fold's, and a reload shows it too."""
        await tab.shows(*transcript)
        await tab.settled()
        ours = await self.stack.client(tab.session, headers=ANN)
        await ours.until(lambda: all(run.status != "active" for run in ours.runs))
        assert tab.transcript == transcript_of(ours.messages) == list(transcript)
        await (await self.open(tab.name, tab.session)).shows(*transcript)


async def close(tab):
    if not getattr(tab, "is_closed", False):
        tab.is_closed = True
        await tab.call("close")


@pytest.fixture
async def tabs(stack):
    async with AsyncExitStack() as cleanup:
        yield Tabs(stack, cleanup)


async def in_each(scenario, together=None):
    """Play `scenario(name, meet)` for each client. `together` runs once all wait in `meet()`."""
    barrier = asyncio.Barrier(len(NAMES))

    async def meet():
        if await barrier.wait() == 0:
            await together()
        await barrier.wait()

    async def play(name):
        try:
            await scenario(name, meet)
        except Exception as error:
            error.add_note(f"The front end is {name}.")
            raise

    async with asyncio.TaskGroup() as group:
        for name in NAMES:
            group.create_task(play(name))


async def test_a_turn_with_a_retried_step(stack, tabs):
    async def scenario(name, _):
        asked = {"user": f"Look, {name}"}
        lookup = ["Looking. ", ToolCall("lookup", {"key": "k"})]
        failing = [Reasoning("Hmm."), "Lost", gate := Gate(), Cut()]
        stack.model.on(asked["user"], lookup, failing, "Found it.")
        before = [asked, {"reply": "Looking. "}, call("lookup", {"key": "k"}, "value of k")]
        tab = await tabs.open(name)

        await tab.call("send", asked["user"])
        await tab.shows(*before, {"reply": "Lost"})
        gate.open()

        await tabs.assert_shows(tab, *before, {"reply": "Found it."})
        assert tab.errors == []

    await in_each(scenario)


@pytest.mark.extended
async def test_a_killed_worker(stack, tabs):
    async def scenario(name, meet):
        asked = {"user": f"Tell, {name}"}
        stack.model.on(asked["user"], ["Lost", Hang()], "Whole.")
        tab = await tabs.open(name)
        await tab.call("send", asked["user"])
        await tab.shows(asked, {"reply": "Lost"})

        await meet()

        await tabs.assert_shows(tab, asked, {"reply": "Whole."})
        assert tab.errors == []

    await in_each(scenario, stack.worker.restart)


@pytest.mark.extended
async def test_a_killed_gateway(stack, tabs):
    async def scenario(name, meet):
        asked = {"user": f"Tell, {name}"}
        script = stack.model.on(asked["user"], ["Once ", gate := Gate(), "upon a time."])
        tab = await tabs.open(name)
        await tab.call("send", asked["user"])
        await tab.shows(asked, {"reply": "Once "})

        await meet()
        await tab.call("recover")
        gate.open()

        await tabs.assert_shows(tab, asked, {"reply": "Once upon a time."})
        assert len(script.requests) == 1

    await in_each(scenario, stack.gateway.restart)


async def test_an_approval_across_a_restart(stack, tabs, journal):
    async def scenario(name, meet):
        asked, order = {"user": f"Refund, {name}"}, {"order": name}
        stack.model.on(asked["user"], ToolCall("refund", order), "Settled.")
        tab = await tabs.open(name)
        await tab.call("send", asked["user"])
        await tab.shows(asked, call("refund", order, "waiting"))
        await tab.settled()

        await meet()
        await tab.call("decide", True)

        refunded = call("refund", order, f"refunded {name}")
        await tabs.assert_shows(tab, asked, refunded, {"reply": "Settled."})

    await in_each(scenario, lambda: asyncio.gather(stack.worker.restart(), stack.gateway.restart()))
    assert sorted(entry["order"] for entry in journal.entries("refund")) == sorted(NAMES)


async def test_a_reload_is_no_stop_and_stop_is(stack, tabs):
    async def scenario(name, _):
        asked = {"user": f"Tell, {name}"}
        script = stack.model.on(asked["user"], ["Once ", gate := Gate(), "upon", Hang()])
        first = await tabs.open(name)
        await first.call("send", asked["user"])
        await first.shows(asked, {"reply": "Once "})

        await close(first)
        tab = await tabs.open(name, first.session)
        await tab.shows(asked, {"reply": "Once "})
        gate.open()
        await tab.shows(asked, {"reply": "Once upon"})
        await tab.call("stop")

        await script.requests[0].wait_for_disconnect()
        await tabs.assert_shows(tab, asked, {"reply": "Once upon"})
        assert len(script.requests) == 1

    await in_each(scenario)


@pytest.mark.extended
async def test_an_edit_and_then_forged_history(stack, tabs, journal):
    async def scenario(name, _):
        edited, forged = {"user": f"Dogs, {name}?"}, {"user": f"And, {name}?"}
        edit = stack.model.on(edited["user"], "Woof.")
        after = stack.model.on(forged["user"], "No more.")
        tab = await tabs.open(name)
        await tab.call("send", "Cats?")
        await tab.shows({"user": "Cats?"}, {"reply": "OK."})
        await tab.settled()

        await tab.call("edit", "Cats?", edited["user"])
        await tabs.assert_shows(tab, edited, {"reply": "Woof."})
        await tab.call("forge", forged["user"])
        await tab.until(lambda: tab.transcript[-1:] == [{"reply": "No more."}])

        reloaded = await tabs.open(name, tab.session)
        await tabs.assert_shows(reloaded, edited, {"reply": "Woof."}, forged, {"reply": "No more."})
        assert said(edit.requests[0]) == [edited["user"]]
        assert said(after.requests[0]) == [edited["user"], "Woof.", forged["user"]]
        assert "FORGED" not in str(after.requests[0].messages)
        await assert_private(stack, tab.session)

    await in_each(scenario)
    assert journal.entries("refund") == []


async def assert_private(stack, session):
    """This stack's `authorize` only logs users in."""
    async with httpx.AsyncClient(base_url=stack.gateway.url, headers={"x-user": "eve"}) as eve:
        assert (await eve.get("/api/token", params={"sessionName": session})).status_code == 403


@pytest.mark.extended
async def test_one_conversation_is_open_in_all_of_them(stack, tabs):
    ours, transcript = await stack.client(str(uuid4()), headers=ANN), []
    for name in NAMES:
        stack.model.on(name, ToolCall("lookup", {"key": name}), ["Hello, ", gate := Gate(), name])
        await (sender := await tabs.open(name, ours.name)).call("send", name)
        transcript += [{"user": name}, call("lookup", {"key": name}, f"value of {name}")]
        await sender.shows(*transcript, {"reply": "Hello, "})

        others = [await tabs.open(other, ours.name) for other in NAMES]
        for tab in others:
            await tab.shows(*transcript, {"reply": "Hello, "})
        gate.open()

        transcript.append({"reply": f"Hello, {name}"})
        for tab in (sender, *others):
            await tab.shows(*transcript)
            await tab.settled()
            await close(tab)
    await stack.assert_agreement(ours)
    assert transcript_of(ours.messages) == transcript
