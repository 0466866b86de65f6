"""A worker whose activities make their own tokens."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.contrib.workflow_streams import WorkflowStreamClient
from websockets.asyncio.client import connect

from benchmarks.conversations import write_turns
from benchmarks.servers.pipe_workflows import (
    TASK_QUEUE,
    TOPIC,
    Job,
    OneActivity,
    OneStep,
    WithWorkflowStream,
)
from benchmarks.tokens import Script, now, play
from stepwire.channel.relay import RelayLink
from stepwire.wire.message import Message
from stepwire_temporal import App, open_step
from stepwire_temporal.cli.running import announce, run_until_stopped
from stepwire_temporal.cli.services import worker_service
from stepwire_temporal.runs.activity import worker_runtime

_SESSIONS_AT_ONCE = 20
_history_read: Counter[str] = Counter()


@activity.defn
async def pipe_tokens(script: Script) -> None:
    async with open_step() as step:
        await step.pipe(play(script))


@activity.defn
async def send_tokens(script: Script) -> None:
    """One append for each token: none is merged."""
    async with open_step() as step:
        async for token in play(script):
            await step.send(token)


@activity.defn
async def open_for_request(_: Script) -> dict[str, int]:
    """Gets as far as a model activity does before it builds its request."""
    async with open_step() as step:
        ready_at = now()
        messages = len(step.messages)
        await step.send("Done.")
    history_read = _history_read.total()
    _history_read.clear()
    return {"ready_at": ready_at, "messages": messages, "history_read": history_read}


@activity.defn
async def send_to_hub(job: Job) -> None:
    async with connect(job.target, compression=None, proxy=None) as socket:
        async for token in play(job.script):
            await socket.send(token)


@activity.defn
async def publish_to_workflow(job: Job) -> None:
    """Workflow Streams at its fastest: each token asks for a flush."""
    async with WorkflowStreamClient.from_within_activity(
        batch_interval=timedelta(milliseconds=50)
    ) as stream:
        topic = stream.topic(TOPIC, type=str)
        async for token in play(job.script):
            topic.publish(token, force_flush=True)


@activity.defn
async def short_sessions(job: Job) -> None:
    """As many sessions of one turn as the script has streams, on the worker's own connection."""
    names = (f"{job.target}-{number}" for number in range(job.script.streams))

    async def take_turns() -> None:
        for name in names:
            await write_turns(worker_runtime(), name, 1)

    await asyncio.gather(*(take_turns() for _ in range(_SESSIONS_AT_ONCE)))


def _count_history() -> None:
    read = RelayLink.history

    async def counted(link: RelayLink, channel: str, **options: Any) -> AsyncIterator[Message]:
        async for message in read(link, channel, **options):
            if channel.startswith("bench:"):  # and not the ledger's notes, which a timer reads
                _history_read[channel] += 1
            yield message

    RelayLink.history = counted


app = App(
    workflow=OneStep,
    workflows=[OneActivity, WithWorkflowStream],
    activities=[
        pipe_tokens,
        send_tokens,
        open_for_request,
        send_to_hub,
        publish_to_workflow,
        short_sessions,
    ],
    task_queue=TASK_QUEUE,
)

if __name__ == "__main__":
    _count_history()
    run_until_stopped(announce(worker_service(app), "ready"))
