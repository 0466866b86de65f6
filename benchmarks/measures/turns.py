"""Whole turns of an agent, against an instant model."""

import asyncio
import json
import statistics
from contextlib import closing
from dataclasses import asdict
from typing import NamedTuple
from uuid import uuid4

from benchmarks.conversations import write_turns
from benchmarks.figures import Effort, Figures, interleaved
from benchmarks.rig import Contender, Rig, new_session
from benchmarks.servers.agent_worker import EMPTY, EMPTY_WITH_TOOL, agent
from benchmarks.tokens import Script, milliseconds, now
from benchmarks.viewer import Viewer
from stepwire import Invocation
from stepwire.sessions.feeds.runtime import Runtime
from stepwire_temporal.runs.payloads import SESSION_MEMO

PLAIN, WITH_TOOL, STREAMED = Script(), Script(tool=True), Script(50, 100)
_PAUSE_SECONDS = 0.12
"""Between turns, for the last one's workflow to close."""


class Posted(NamedTuple):
    at: int
    workflow_id: str


async def take_turn(rig: Rig, contender: Contender, viewer: Viewer, script: Script) -> Posted:
    invocation = await viewer.ask(json.dumps(asdict(script)))
    body = {"sessionName": invocation.session_name, "inputEventId": invocation.input_event_id}
    posted_at = now()
    async with rig.http.post(f"{contender.gateway.url}/api/chat", json=body) as response:
        workflow_id = (await response.json())["invocationId"]
    await viewer.finish()
    viewer.arrivals.check(script)
    await asyncio.sleep(_PAUSE_SECONDS)
    return Posted(posted_at, workflow_id)


async def join(rig: Rig, contender: Contender, session: str, parent: str | None = None) -> Viewer:
    if contender.name in ("stepwire", "start"):  # our clients begin by asking for a token
        url = f"{contender.gateway.url}/api/token"
        async with rig.http.get(url, params={"sessionName": session}) as response:
            await response.read()
    return await rig.viewer(session, contender.relay, parent)


async def _time_turn(
    rig: Rig, contender: Contender, viewer: Viewer, script: Script, prefix: str, figures: Figures
) -> None:
    posted = await take_turn(rig, contender, viewer, script)
    if script is PLAIN:
        measure, value = "first_token", milliseconds(posted.at, viewer.arrivals.first_at)
    elif script is WITH_TOOL:
        measure, value = "tool", milliseconds(viewer.facts["tool_at"], viewer.facts["requested_at"])
    else:
        measure, value = "token", statistics.median(viewer.arrivals.latencies)
    figures.add(f"{prefix}.{measure}.{contender.name}", value)


async def _time_empty(rig: Rig, ours: Contender, script: Script, figures: Figures) -> None:
    workflow_id = (EMPTY_WITH_TOOL if script.tool else EMPTY) + uuid4().hex
    started_at = now()
    workflow = await rig.client.start_workflow(
        "stepwire.agent",
        Invocation("none", "none"),
        id=workflow_id,
        task_queue=agent.task_queue,
        memo={SESSION_MEMO: "none"},  # as a gateway gives, or it would start a guard at once
    )
    await asyncio.sleep(_PAUSE_SECONDS)  # a long poll for the result would slow the workflow
    await workflow.result()
    await asyncio.sleep(_PAUSE_SECONDS / 2)
    began = json.loads(ours.worker.log.rpartition(f"{workflow_id} ")[2].partition("\n")[0])
    if script.tool:
        figures.add("turn.tool.empty", milliseconds(began[1], began[2]))
    else:
        figures.add("turn.first_token.empty", milliseconds(started_at, began[0]))


async def _first_turns(
    rig: Rig, contenders: list[Contender], effort: Effort, figures: Figures
) -> None:
    ours = contenders[0]
    for script, rounds in ((PLAIN, 30), (WITH_TOOL, 30), (STREAMED, 6)):
        empty = [] if script is STREAMED else [None]
        for contender in interleaved([*contenders, *empty], effort.of(rounds)):
            if contender is None:
                await _time_empty(rig, ours, script, figures)
                continue
            with closing(await join(rig, contender, new_session())) as viewer:
                await _time_turn(rig, contender, viewer, script, "turn", figures)


async def _warm_up(rig: Rig, contenders: list[Contender], effort: Effort) -> None:
    """Enough turns for Node's compiler to settle."""

    async def warm(contender: Contender) -> None:
        for _ in range(effort.of(20)):
            with closing(await join(rig, contender, new_session())) as viewer:
                await take_turn(rig, contender, viewer, Script(50, tool=True))

    await asyncio.gather(*map(warm, contenders))


async def overhead(rig: Rig, effort: Effort, figures: Figures) -> None:
    """A session's first turn, against the same workflow with empty activities. Needs no peer."""
    contenders = [await rig.stepwire(), await rig.one_port()]
    await _warm_up(rig, contenders, effort)
    await _first_turns(rig, contenders, effort, figures)


async def peer(rig: Rig, effort: Effort, figures: Figures) -> None:
    """Turns 1 and 300, against the stock TypeScript stack and the empty workflow."""
    contenders = [await rig.stepwire(), *await rig.peers()]
    with_one_port = [*contenders, await rig.one_port()]
    await _warm_up(rig, with_one_port, effort)
    await _first_turns(rig, with_one_port, effort, figures)
    earlier = effort.of(300) - 1
    viewers = {each.name: await _long_conversation(rig, each, earlier) for each in contenders}
    for contender in contenders:
        await take_turn(rig, contender, viewers[contender.name], PLAIN)
    for script, rounds in ((PLAIN, 7), (WITH_TOOL, 7), (STREAMED, 3)):
        for contender in interleaved(contenders, effort.of(rounds)):
            viewer = viewers[contender.name]
            await _time_turn(rig, contender, viewer, script, "turn_300", figures)
            if viewer.facts["messages"] <= 2 * earlier:
                raise AssertionError(f"{contender.name} left turns out of its prompt.")
    for viewer in viewers.values():
        viewer.close()


async def earlier_turns(rig: Rig, turns: int) -> tuple[str, str | None]:
    """A new session that has had so many turns, and its last message."""
    session, runtime = new_session(), Runtime(rig.settings)
    try:
        return session, await asyncio.create_task(write_turns(runtime, session, turns))
    finally:
        await runtime.close()


async def _long_conversation(rig: Rig, contender: Contender, turns: int) -> Viewer:
    session, parent = await earlier_turns(rig, turns)
    if contender.relay is not rig.relay:
        messages = await rig.history(session)
        url = f"{contender.relay.url}/channels/{session}"
        async with rig.http.put(url, json=messages):
            pass
    return await join(rig, contender, session, parent)


async def cost(rig: Rig, effort: Effort, figures: Figures) -> None:
    """The CPU that each process spends on a turn, and on one with a tool call."""
    ours = await rig.stepwire()
    processes = {
        "worker": ours.worker,
        "relay": rig.relay,
        "gateway": ours.gateway,
        "temporal": rig.temporal,
    }
    await _warm_up(rig, [ours], Effort(effort.scale / 4))
    for label, script in (("turn", PLAIN), ("tool_turn", WITH_TOOL)):
        turns = effort.of(40)
        with figures.cpu(f"cpu.{label}", processes, turns):
            for _ in range(turns):
                with closing(await join(rig, ours, new_session())) as viewer:
                    await take_turn(rig, ours, viewer, script)


async def history(rig: Rig, effort: Effort, figures: Figures) -> None:
    """The size of a turn's workflow history, with few tokens and viewers and with many."""
    ours = await rig.stepwire()
    for label, tokens, audience in (("small", 10, 1), ("large", 5000, effort.of(50, least=3))):
        session = new_session()
        viewers = [await join(rig, ours, session) for _ in range(audience)]
        posted = await take_turn(rig, ours, viewers[0], Script(tokens))
        workflow = rig.client.get_workflow_handle(posted.workflow_id)
        await workflow.result()
        events = (await workflow.fetch_history()).events
        figures.add(f"history.{label}.events", len(events))
        figures.add(f"history.{label}.bytes", sum(event.ByteSize() for event in events))
        for viewer in viewers:
            viewer.close()
