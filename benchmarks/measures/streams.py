"""Tokens from an activity to subscribers, with no model."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing
from datetime import timedelta
from typing import Any
from uuid import uuid4

from temporalio.client import WorkflowHandle
from temporalio.contrib.workflow_streams import WorkflowStreamClient
from websockets.asyncio.client import connect

from benchmarks.figures import Effort, Figures, interleaved
from benchmarks.rig import Rig, Server, new_session
from benchmarks.servers.pipe_workflows import TASK_QUEUE, TOPIC, Job, Turn
from benchmarks.tokens import Arrivals, Script, milliseconds
from benchmarks.viewer import Socket, Viewer
from stepwire import ClientSession

Stream = Callable[[Rig, Script], Awaitable[Arrivals]]

_SETTLE_SECONDS = 0.3


async def start(rig: Rig, workflow: str, work: Job | Turn) -> WorkflowHandle[Any, Any]:
    return await rig.client.start_workflow(workflow, work, id=uuid4().hex, task_queue=TASK_QUEUE)


async def start_step(
    rig: Rig, viewer: Viewer, activity: str, script: Script
) -> WorkflowHandle[Any, Any]:
    return await start(rig, "OneStep", Turn(activity, await viewer.ask("Go."), script))


async def to_client_session(rig: Rig, script: Script, relay: Server | None = None) -> Arrivals:
    arrivals, name = Arrivals(), new_session()
    settings = rig.settings.model_copy(update={"relay_url": (relay or rig.relay).url})
    async with ClientSession(name, settings=settings) as subscriber:
        updates = subscriber.updates()
        with closing(await rig.viewer(name)) as asker:
            await start_step(rig, asker, "pipe_tokens", script)
        async for update in updates:
            arrivals.take(update.text)
            if update.run and update.run.end and update.status:
                break
    return arrivals


async def _to_viewer(rig: Rig, script: Script) -> Arrivals:
    with closing(await rig.viewer(new_session())) as viewer:
        await start_step(rig, viewer, "pipe_tokens", script)
        await viewer.finish()
    return viewer.arrivals


async def _hub_channel(rig: Rig) -> str:
    return f"ws://127.0.0.1:{(await rig.hub()).port}/{uuid4().hex}"


async def _through_hub(rig: Rig, script: Script) -> Arrivals:
    arrivals, url = Arrivals(), await _hub_channel(rig)
    async with connect(url, compression=None, proxy=None) as socket:
        workflow = await start(rig, "OneActivity", Job("send_to_hub", url, script))
        for _ in range(script.tokens):
            arrivals.take(await socket.recv())
    await workflow.result()
    return arrivals


async def _through_workflow_streams(rig: Rig, script: Script) -> Arrivals:
    arrivals = Arrivals()
    workflow = await start(rig, "WithWorkflowStream", Job("publish_to_workflow", "", script))
    stream = WorkflowStreamClient.create(rig.client, workflow.id)
    items = stream.subscribe(TOPIC, result_type=str, poll_cooldown=timedelta(0))
    async with aclosing(items):
        async for item in items:
            arrivals.take(item.data)
            if len(arrivals.numbers) == script.tokens:
                break
    await workflow.terminate()
    return arrivals


async def run_streams(rig: Rig, stream: Stream, script: Script) -> list[Arrivals]:
    """Run the script's streams at once, and fail if any subscriber missed a token."""
    subscribers = await asyncio.gather(*(stream(rig, script) for _ in range(script.streams)))
    for arrivals in subscribers:
        arrivals.check(script)
    await asyncio.sleep(_SETTLE_SECONDS)
    return subscribers


def pooled(subscribers: list[Arrivals]) -> list[float]:
    return [latency for arrivals in subscribers for latency in arrivals.latencies]


def add_arrivals(name: str, subscribers: list[Arrivals], figures: Figures) -> None:
    """Their latencies, and how many tokens came in one append."""
    figures.add_latencies(name, latencies := pooled(subscribers))
    deliveries = sum(arrivals.deliveries for arrivals in subscribers)
    figures.add(f"{name}.tokens_per_append", len(latencies) / deliveries)


async def latency(rig: Rig, effort: Effort, figures: Figures) -> None:
    """One stream, and then 20, at 100 tokens a second."""
    await rig.pipe_worker()
    await rig.hub()
    ways: dict[str, Stream] = {
        "stepwire": to_client_session,
        "hub": _through_hub,
        "workflow_streams": _through_workflow_streams,
    }
    for stream in ways.values():
        await run_streams(rig, stream, Script(10, 100))
    for label, streams in (("one", 1), ("twenty", effort.of(20, least=2))):
        script = Script(effort.of(300, least=20), 100, streams)
        for name in interleaved(list(ways), effort.of(3)):
            subscribers = await run_streams(rig, ways[name], script)
            figures.add_latencies(f"latency.{label}.{name}", pooled(subscribers))


async def load(rig: Rig, effort: Effort, figures: Figures) -> None:
    """200 streams at 50 tokens a second, each to a viewer with a socket of its own."""
    await rig.pipe_worker()
    script = Script(effort.of(400, least=20), 50, effort.of(200, least=5))
    for _ in range(effort.of(2)):
        add_arrivals("load", await run_streams(rig, _to_viewer, script), figures)


async def fanout(rig: Rig, effort: Effort, figures: Figures) -> None:
    """One stream to 1,000 subscribers, as fast as it will go, with no tokens merged."""
    await rig.pipe_worker()
    audience, script = effort.of(1000, least=10), Script(effort.of(200, least=10))
    for name in interleaved(["stepwire", "hub"], effort.of(3)):
        if name == "hub":
            url = await _hub_channel(rig)
            sockets = [await Socket(url).open() for _ in range(audience)]
            counting = [socket.count(script.tokens) for socket in sockets]
            workflow = await start(rig, "OneActivity", Job("send_to_hub", url, script))
        else:
            session = new_session()
            sockets = [await rig.viewer(session) for _ in range(audience)]
            counting = [socket.count(script.tokens) for socket in sockets]
            with closing(await rig.viewer(session)) as asker:
                workflow = await start_step(rig, asker, "send_tokens", script)
        last_at = max(await asyncio.gather(*counting))
        seconds = milliseconds(min(socket.first_counted_at for socket in sockets), last_at) / 1e3
        figures.add(f"fanout.{name}", audience * script.tokens / seconds)
        await workflow.result()
        for socket in sockets:
            socket.close()
        await asyncio.sleep(_SETTLE_SECONDS)
