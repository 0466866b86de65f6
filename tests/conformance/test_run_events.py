"""A run as neutral events, and as each protocol's stream: whole, resumable and of constant cost.

The test plays the agent, so that it decides how parts and steps interleave.
"""

import json
import sys
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import pytest

from stepwire import AgentSession, Caller, Invocation
from stepwire.errors import InvalidInput
from stepwire_temporal import gateway
from stepwire_temporal.gateway import events
from stepwire_temporal.gateway.protocols.threads.events import EventEncoder
from stepwire_temporal.gateway.protocols.threads.responses import Thread
from stepwire_temporal.gateway.sessions import Sessions
from stepwire_temporal.state import StateView
from tests.apps.agents import agent
from tests.support import publish_only

pytestmark = pytest.mark.stack(agent, workers=0)


@asynccontextmanager
async def playing(stack):
    """A started run to write to, and a caller's session and handle from which to follow it."""
    client = await stack.client()
    invocation = Invocation(client.name, await publish_only(client, "Pets?"))
    async with (
        AgentSession(client.name, settings=stack.settings) as agents_side,
        aclosing(Sessions(agent, settings=stack.settings)) as sessions,
    ):
        run = agents_side.create_run(invocation)
        await run.start()
        async with sessions.open(client.name, Caller("alice")) as session:
            yield run, session, session.invocation(run.invocation_id)


def text(key, delta):
    return {"type": "text-delta", "id": key, "delta": delta}


async def play(run):
    """Writes a run with every kind of event, and yields after each write."""
    call = {"toolCallId": "c", "toolName": "lookup"}
    left, right, retry = (run.create_step(key, label=key) for key in ("left", "right", "right"))
    script = [
        left.start,
        (left, {"type": "text-start", "id": "a"}),
        (left, text("a", "Cats ")),
        (left, {"type": "text-start", "id": "b"}),
        (left, text("b", "Dogs ")),
        right.start,
        (right, "Lost"),
        (left, text("a", "purr. ")),
        (left, {"type": "tool-input-start", **call}),
        (left, {"type": "tool-input-delta", "toolCallId": "c", "inputTextDelta": '{"key":"k"}'}),
        (left, {"type": "tool-input-available", **call, "input": {"key": "k"}}),
        lambda: right.end("failed"),
        (left, {"type": "text-end", "id": "a"}),
        retry.start,
        (retry, {"type": "data-note", "data": 1}),
        (left, text("b", "bark.")),
        left.end,
        (retry, {"type": "tool-output-available", "toolCallId": "c", "output": "found"}),
        (retry, "Kept."),
        retry.end,
        run.end,
    ]
    for move in script:
        await (move() if callable(move) else move[0].send(move[1]))
        yield


def shown(followed):
    """What a client makes of events. It fails on one that is repeated or out of place."""
    steps, open_parts = {}, set()
    for _, event in followed:
        match event:
            case events.StepStarted():
                assert event.attempt not in steps
                steps[event.attempt] = {"label": event.label}
            case events.StepEnded():
                assert "status" not in steps[event.attempt]
                assert event.attempt not in {attempt for attempt, _ in open_parts}
                steps[event.attempt]["status"] = event.status
            case events.StepWithdrawn():
                del steps[event.attempt]
            case events.PartStarted():
                assert event.index not in steps[event.attempt]
                steps[event.attempt][event.index] = ""
                open_parts.add((event.attempt, event.index))
            case events.PartDelta():
                assert (event.attempt, event.index) in open_parts
                steps[event.attempt][event.index] += event.text
            case events.PartEnded():
                open_parts.remove((event.attempt, event.index))
            case events.ToolCalled():
                open_parts.remove((event.attempt, event.index))
                steps[event.attempt][event.index] = event.call["input"]
            case events.ToolResult():
                steps[event.attempt][len(steps[event.attempt]), "result"] = event.call["output"]
            case events.Data():
                steps[event.attempt][len(steps[event.attempt]), "data"] = event.part["data"]
    return [list(step.values()) for step in steps.values()], followed[-1].event


WHOLE = (
    [
        ["left", "Cats purr. ", "Dogs bark.", {"key": "k"}, "complete"],
        ["right", 1, "found", "Kept.", "complete"],
    ],
    events.Ended("complete"),
)


@pytest.mark.parametrize("hosted", [False, True], ids=["relay", "hosted"])
async def test_following_goes_on_from_any_cursor_with_nothing_lost_or_doubled(start_stack, hosted):
    async with playing(await start_stack(agent, workers=0, hosted=hosted)) as playback:
        run, session, handle = playback
        live, hopping = [], []
        batches = session.follow_batches(handle)
        async for _ in play(run):
            await session.feed.refresh()
            after = hopping[-1].cursor if hopping else None
            async with aclosing(session.follow_batches(handle, after)) as reconnected:
                hopping += await anext(reconnected)
            live += await anext(batches)
        late = [each async for each in session.follow(handle)]

        assert live == hopping
        assert events.StepWithdrawn(2) in [event for _, event in live]
        for followed in (live, late):
            for count, (cursor, _) in enumerate(followed[:-1], 1):
                rest = [each async for each in session.follow(handle, cursor)]
                assert shown(followed[:count] + rest) == WHOLE, cursor
        with pytest.raises(InvalidInput, match="not a cursor"):
            session.follow_batches(handle, "1;1")


async def thread_stream(session, handle, last_event_id=None):
    run = await Thread(session, StateView(), "agent", belongs_to_another=False).invocation(
        handle.id
    )
    stream = EventEncoder(run, ["messages-tuple"], last_event_id).stream()
    assert "event: metadata" in await anext(stream)
    return stream


def contents(frames):
    messages = {}
    for line in "".join(frames).splitlines():
        if line.startswith("data: ["):
            chunk, _ = json.loads(line.removeprefix("data: "))
            messages[chunk["id"]] = messages.get(chunk["id"], "") + chunk["content"]
            if chunk["type"] == "remove":
                del messages[chunk["id"]]
    return list(messages.values())


async def test_a_threads_stream_goes_on_from_the_ids_that_clients_hold(stack):
    async with playing(stack) as (run, session, handle):
        async for _ in play(run):
            pass
        await session.wait(handle)

        for event_id, expected in {
            None: ["Cats purr. Dogs bark.", "Kept.", "found"],
            "1;0:5": ["purr. Dogs bark.", "Kept.", "found"],
            "2;0:13;1:4": ["gs bark.", "Kept.", "found"],
            "3;2:2": ["pt.", "found"],
            "3": [],
        }.items():
            frames = [frame async for frame in await thread_stream(session, handle, event_id)]
            assert contents(frames) == expected
            assert ('"remove"' in "".join(frames)) == (event_id == "2;0:13;1:4")
            assert frames[-1].endswith("event: end\ndata: null\nid: 3\n\n")


async def test_transient_data_reaches_only_those_who_are_there(stack):
    async with playing(stack) as (run, session, handle):
        async with run.create_step() as step:
            await step.send({"type": "data-progress", "data": 50, "transient": True})
        await run.end()

        followed = [each async for each in session.follow(handle)]
        resumed = [each async for each in session.follow(handle, followed[0].cursor)]

    def data(followed):
        return [(e.part["data"], e.transient) for _, e in followed if isinstance(e, events.Data)]

    assert (data(followed), data(resumed)) == ([(50, True)], [])


async def test_a_token_takes_the_same_work_late_in_a_long_run_as_early(stack):
    directory, lines = str(Path(gateway.__file__).parent), []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    async def work_for_a_token(step):
        await step.send("word ")
        await session.feed.refresh()
        await anext(stream)
        await step.send("word ")
        await session.feed.refresh()
        lines.clear()
        earlier = sys.gettrace()
        sys.settrace(lambda frame, *_: trace if directory in frame.f_code.co_filename else None)
        try:
            frame = await anext(stream)
        finally:
            sys.settrace(earlier)
        assert contents([frame]) == ["word "]
        return lines.count("line")

    async with playing(stack) as (run, session, handle):
        stream = await thread_stream(session, handle)
        async with run.create_step() as step:
            early = await work_for_a_token(step)
        for _ in range(30):
            async with run.create_step() as step:
                await step.send("Done.")
        async with run.create_step() as step:
            for _ in range(30):
                await step.send("word ")
            late = await work_for_a_token(step)
        await stream.aclose()

    assert 0 < late == early
