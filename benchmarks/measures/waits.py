"""What waiting costs: suspended runs that hold something, and messages in a queue.

Calls are counted by Temporal's server, so they include heartbeats, polls and its own housekeeping.
"""

import asyncio
import json
import re
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import asdict
from itertools import pairwise

from benchmarks.conversations import question
from benchmarks.figures import Effort, Figures
from benchmarks.measures.turns import PLAIN, join, take_turn
from benchmarks.rig import Contender, Rig, new_session
from benchmarks.tokens import Script, milliseconds
from stepwire.sessions.feeds.runtime import Runtime
from stepwire.sessions.feeds.saved_feed import SavedFeed

_WITH_RESOURCE = Script(calls=("use_resource", "ask_first"))
_WITH_CHILD = Script(calls=("start_child", "ask_first"))
_ENDLESS = Script(tokens=100_000, rate=0.1)
_AT_ONCE = 8
_REQUESTS = re.compile(r'^service_requests\{.*service_name="frontend".*\} (\S+)$', re.MULTILINE)


async def suspensions(rig: Rig, effort: Effort, figures: Figures) -> None:
    """1,000 suspended runs, one in ten with a child and the rest with a resource."""
    ours, count = await rig.waiting(), effort.of(1000, least=2)
    await _time_turns(rig, ours, effort.of(10), "", Figures())  # to warm up
    await _time_turns(rig, ours, effort.of(30), "none", figures)
    numbers = iter(range(count))

    async def suspend_runs(runtime: Runtime) -> None:
        for number in numbers:
            async with runtime.feed(new_session()) as feed:
                run_id = await _send(
                    rig, ours, feed, _WITH_RESOURCE if number % 10 else _WITH_CHILD
                )
                await _reach(feed, run_id, "suspended")

    async with _open_pool(rig) as runtime:
        await asyncio.gather(*(suspend_runs(runtime) for _ in range(_AT_ONCE)))
    while await _count(rig, "WorkflowType IN ('stepwire.agent', 'stepwire.guard')"):
        await asyncio.sleep(0.5)  # the last children are still at work

    waiting = [each.id async for each in rig.client.list_workflows("ExecutionStatus = 'Running'")]
    described = [await rig.client.get_workflow_handle(each).describe() for each in waiting]
    figures.add("suspensions.sleeping_workflows", len(waiting))
    # A check that a fallback timer has just begun counts too, for the moment that it takes.
    activities = [each for found in described for each in found.raw_description.pending_activities]
    figures.add("suspensions.pending_activities", len(activities))
    figures.add("suspensions.calls_per_second", await _call_rate(rig, effort.of(20)))
    await _time_turns(rig, ours, effort.of(30), "many", figures)


async def queue(rig: Rig, effort: Effort, figures: Figures) -> None:
    """50 messages behind a run that does not end, which is then terminated."""
    ours, count = await rig.waiting(), effort.of(50, least=2)
    async with _open_pool(rig) as runtime, runtime.feed(new_session()) as feed:
        run_ids = []
        for script in (_ENDLESS, *[PLAIN] * count):
            run_ids.append(await _send(rig, ours, feed, script))
            await _reach(feed, run_ids[-1], "active")
        figures.add("queue.calls_per_message_second", await _call_rate(rig, effort.of(30)) / count)
        await rig.client.get_workflow_handle(run_ids[0]).terminate()
        await _reach(feed, run_ids[-1], "complete")
        runs = [feed.conversation.runs_by_id[run_id] for run_id in run_ids]
    gaps = [
        next(iter(later.steps.values()))[0].start.timestamp - earlier.end.timestamp
        for earlier, later in pairwise(runs)
    ]
    figures.add("queue.next_step_ms.after_terminate", gaps[0])
    figures.add("queue.next_step_ms.p50", statistics.median(gaps))
    figures.add("queue.next_step_ms.max", max(gaps))


@asynccontextmanager
async def _open_pool(rig: Rig) -> AsyncIterator[Runtime]:
    runtime = Runtime(rig.settings)
    try:
        yield runtime
    finally:
        await runtime.close()


async def _send(rig: Rig, ours: Contender, feed: SavedFeed, script: Script) -> str:
    """Send a message, and give the id of its run."""
    await feed.publish(asked := question(json.dumps(asdict(script)), None))
    body = {"sessionName": feed.name, "inputEventId": asked.event_id}
    async with rig.http.post(f"{ours.gateway.url}/api/chat", json=body) as response:
        return (await response.json())["invocationId"]


async def _reach(feed: SavedFeed, run_id: str, status: str) -> None:
    runs = feed.conversation.runs_by_id
    await feed.until(lambda: run_id in runs and (runs[run_id].status == status or runs[run_id].end))
    if (run := runs[run_id]).status != status:
        raise AssertionError(f"A run in {feed.name} ended as {run.status}: {run.error}")


async def _time_turns(rig: Rig, ours: Contender, turns: int, name: str, figures: Figures) -> None:
    for _ in range(turns):
        with closing(await join(rig, ours, new_session())) as viewer:
            posted = await take_turn(rig, ours, viewer, PLAIN)
        first_token = milliseconds(posted.at, viewer.arrivals.first_at)
        figures.add(f"suspensions.first_token.{name}", first_token)


async def _count(rig: Rig, query: str) -> int:
    return (await rig.client.count_workflows(f"ExecutionStatus = 'Running' AND {query}")).count


async def _call_rate(rig: Rig, seconds: float) -> float:
    """The calls that Temporal's server takes in a second, from every process."""
    (url,) = re.findall(r"Metrics:\s+(\S+)", rig.temporal.log)

    async def total() -> float:
        async with rig.http.get(url) as response:
            counts = _REQUESTS.findall(await response.text())
        if not counts:
            raise AssertionError("Temporal's metrics have no count of requests.")
        return sum(map(float, counts))

    await asyncio.sleep(1)  # the server reports its counters once a second
    before, started = await total(), time.monotonic()
    await asyncio.sleep(seconds)
    return (await total() - before) / (time.monotonic() - started)
