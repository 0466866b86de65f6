"""Tokens on their way to the HTTP protocols' clients, against those to our own."""

import json
import statistics
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

from benchmarks.figures import Effort, Figures, interleaved
from benchmarks.measures.turns import join, take_turn
from benchmarks.rig import Contender, Rig, cpu_ms, new_session
from benchmarks.tokens import Arrivals, Script

PROTOCOLS = ("use_chat", "ag_ui", "threads")
_OWN = "own"


def _request(protocol: str, text: str) -> tuple[str, dict[str, Any], str]:
    """A first message's path and body, and what marks the events that add text."""
    session, message = new_session(), {"id": "1", "role": "user", "content": text}
    if protocol == "use_chat":
        message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": text}]}
        return "/api/chat", {"id": session, "messages": [message]}, "text-delta"
    if protocol == "ag_ui":
        body = {"threadId": session, "runId": "1", "messages": [message]}
        return "/api/ag-ui", body, "TEXT_MESSAGE_CONTENT"
    run = {"assistant_id": "agent", "stream_mode": "messages-tuple", "if_not_exists": "create"}
    return f"/threads/{session}/runs/stream", run | {"input": {"messages": [message]}}, "Chunk"


async def _follow(
    rig: Rig, ours: Contender, protocol: str, script: Script
) -> AsyncIterator[Arrivals]:
    """Take a turn, and give what has arrived after each event that adds text."""
    path, body, mark = _request(protocol, json.dumps(asdict(script)))
    arrivals = Arrivals()
    async with rig.http.post(ours.gateway.url + path, json=body) as response:
        async for line in _lines(response.content.iter_any()):
            if mark in line:
                arrivals.take(line)
                yield arrivals
    arrivals.check(script)


async def _lines(pieces: AsyncIterator[bytes]) -> AsyncIterator[str]:
    """aiohttp's own reader refuses a line as long as a snapshot of a long reply."""
    rest = b""
    async for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            yield line.decode()


async def _latencies(rig: Rig, ours: Contender, protocol: str, script: Script) -> list[float]:
    if protocol != _OWN:
        return [each async for each in _follow(rig, ours, protocol, script)][-1].latencies
    with closing(await join(rig, ours, new_session())) as viewer:
        await take_turn(rig, ours, viewer, script)
    return viewer.arrivals.latencies


async def _long_reply(
    rig: Rig, ours: Contender, protocol: str, script: Script, figures: Figures
) -> None:
    """The latency and the gateway's CPU, in a reply's first fifth and in its last."""
    fifth = script.tokens // 5
    due = [1, fifth, script.tokens - fifth, script.tokens]
    cpu: list[float] = []
    async for arrivals in _follow(rig, ours, protocol, script):
        while len(cpu) < len(due) and len(arrivals.numbers) >= due[len(cpu)]:
            cpu.append(cpu_ms(ours.gateway.pid))
    for label, at in (("start", 0), ("end", 2)):
        name, latencies = f"sse.{protocol}.{label}", arrivals.latencies[due[at] : due[at + 1]]
        figures.add(f"{name}.p50", statistics.median(latencies))
        figures.add(f"{name}.cpu", (cpu[at + 1] - cpu[at]) / len(latencies))


async def sse(rig: Rig, effort: Effort, figures: Figures) -> None:
    """A token to a client of each HTTP protocol and to our own; then early and late in a reply."""
    ours, ways = await rig.stepwire(), [_OWN, *PROTOCOLS]
    for way in ways:
        await _latencies(rig, ours, way, Script(effort.of(50), 200))
    for way in interleaved(ways, effort.of(4)):
        latencies = await _latencies(rig, ours, way, Script(effort.of(150, least=10), 100))
        figures.add_latencies(f"sse.{way}", latencies)
    for protocol in PROTOCOLS:
        await _long_reply(rig, ours, protocol, Script(effort.of(5000, least=20), 250), figures)
