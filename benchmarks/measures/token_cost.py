"""What a token costs, beside the last release and beside NATS JetStream."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing
from functools import partial

from benchmarks.figures import Effort, Figures, interleaved
from benchmarks.jetstream import JetStream
from benchmarks.measures.release import released_rig
from benchmarks.measures.streams import add_arrivals, run_streams, start_step
from benchmarks.measures.turns import join, take_turn
from benchmarks.rig import Contender, Rig, cpu_ms, new_session
from benchmarks.tokens import Arrivals, Script, play

Progress = list[Callable[[], int]]
"""For each stream that has begun, a way to ask how many tokens its subscriber has had."""
Stream = Callable[[Progress, Rig, Script], Awaitable[Arrivals]]

_RATE = 50
_LOOK_SECONDS = 0.05
_START_GAP_SECONDS = 0.05
"""Between turns, or their starts would crowd out Temporal's heartbeats. They stream together."""


async def tokens(rig: Rig, effort: Effort, figures: Figures) -> None:
    """20 whole `Agent` streams, beside the last release: each process's CPU, and latency."""
    script = Script(effort.of(400, least=50), _RATE, effort.of(20, least=2))
    await _beside_release("tokens", rig, script, effort.of(3), figures)


async def crowd(rig: Rig, effort: Effort, figures: Figures) -> None:
    """The same with 200 streams on the one worker."""
    script = Script(effort.of(250, least=50), _RATE, effort.of(200, least=2))
    await _beside_release("crowd", rig, script, effort.of(5), figures)


async def saturation(rig: Rig, effort: Effort, figures: Figures) -> None:
    """More and more streams on one worker."""
    stack = await rig.plain()
    await run_streams(rig, partial(_through_agent, stack, []), Script(20, _RATE, 5))
    for streams in (50, 100, 150, 400):
        script = Script(effort.of(250, least=50), _RATE, effort.of(streams))
        subscribers = await run_streams(rig, partial(_through_agent, stack, []), script)
        add_arrivals(f"saturation.{streams}", subscribers, figures)


async def jetstream(rig: Rig, effort: Effort, figures: Figures) -> None:
    """The relay's CPU for a token, beside that of NATS JetStream, with one token in flight."""
    script = Script(effort.of(4000, least=200), 500)
    await rig.pipe_worker()
    server = await rig.jetstream()
    async with JetStream(server.port) as publisher:
        ways = {
            "stepwire": (_through_relay, rig.relay.pid),
            "nats": (partial(_through_jetstream, publisher, server.port), server.pid),
        }
        for name in interleaved(list(ways), effort.of(3)):
            stream, pid = ways[name]
            await _measure(f"jetstream.{name}", rig, stream, script, {"server": pid}, figures)


async def _beside_release(
    prefix: str, rig: Rig, script: Script, rounds: int, figures: Figures
) -> None:
    async with released_rig() as released:
        rigs = {"now": rig, "released": released}
        stacks = {name: await each.plain() for name, each in rigs.items()}
        for name, stack in stacks.items():
            await run_streams(rigs[name], partial(_through_agent, stack, []), Script(20, _RATE, 5))
        for name in interleaved(list(rigs), rounds):
            stack = stacks[name]
            processes = {
                "worker": stack.worker.pid,
                "relay": stack.relay.pid,
                "gateway": stack.gateway.pid,
                "temporal": rigs[name].temporal.pid,
                "model": (await rigs[name].model()).pid,
                "viewers": os.getpid(),
            }
            stream = partial(_through_agent, stack)
            await _measure(f"{prefix}.{name}", rigs[name], stream, script, processes, figures)


async def _measure(
    name: str,
    rig: Rig,
    stream: Stream,
    script: Script,
    processes: Mapping[str, int],
    figures: Figures,
) -> None:
    """CPU is counted over the middle 80% of the tokens, which leaves out the turns' own cost."""
    progress: Progress = []

    async def usage_at(share: float) -> tuple[int, dict[str, float]]:
        due = share * script.tokens * script.streams
        while (count := sum(each() for each in progress)) < due:
            await asyncio.sleep(_LOOK_SECONDS)
        return count, {role: cpu_ms(pid) for role, pid in processes.items()}

    async with asyncio.TaskGroup() as group:
        streaming = group.create_task(run_streams(rig, partial(stream, progress), script))
        (first, before), (last, after) = await usage_at(0.1), await usage_at(0.9)
    micros = {role: (after[role] - before[role]) * 1000 / (last - first) for role in processes}
    if "worker" in micros:
        micros["all"] = micros["worker"] + micros["relay"] + micros["gateway"]
        micros["harness"] = micros.pop("model") + micros.pop("viewers")
    for role, value in micros.items():
        figures.add(f"{name}.cpu.{role}", value)
    add_arrivals(name, streaming.result(), figures)


async def _through_agent(
    stack: Contender, progress: Progress, rig: Rig, script: Script
) -> Arrivals:
    with closing(await join(rig, stack, new_session())) as viewer:
        progress.append(lambda: len(viewer.arrivals.numbers))
        await asyncio.sleep(len(progress) * _START_GAP_SECONDS)
        await take_turn(rig, stack, viewer, script)
    return viewer.arrivals


async def _through_relay(progress: Progress, rig: Rig, script: Script) -> Arrivals:
    with closing(await rig.viewer(new_session())) as viewer:
        progress.append(lambda: len(viewer.arrivals.numbers))
        await start_step(rig, viewer, "send_tokens", script)
        await viewer.finish()
    return viewer.arrivals


async def _through_jetstream(
    publisher: JetStream, port: int, progress: Progress, _: Rig, script: Script
) -> Arrivals:
    arrivals = Arrivals()
    progress.append(lambda: len(arrivals.numbers))
    async with JetStream(port) as subscriber:
        subject = await subscriber.follow_new_stream(arrivals.take)
        async for token in play(script):
            await publisher.request(subject, token.encode())
        while len(arrivals.numbers) < script.tokens:
            await asyncio.sleep(_LOOK_SECONDS)
    return arrivals
