"""What the gateway's routes act through: the channel, Temporal, and a watch on open runs."""

import asyncio
import time
from contextlib import suppress

from temporalio.client import Client
from temporalio.service import RPCError

from stepwire.sessions.agent.invocation import Plan, plan
from stepwire.sessions.feeds.pool import FeedPool
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.settings import Settings
from stepwire.wire.events import Cancel, ClientEvent, Input
from stepwire_temporal.app import App, names_of, workflow_name
from stepwire_temporal.gateway.watcher import Watcher
from stepwire_temporal.runs.client import check_temporal, connect, with_plugin
from stepwire_temporal.runs.queues import check_queue
from stepwire_temporal.runs.starter import WorkflowStarter

_QUEUE_CHECK_SECONDS = 10


class Backend:
    """Connects on first use, since an app that mounts the gateway sends it no lifespan events."""

    def __init__(self, app: App, temporal: Client | None, settings: Settings | None) -> None:
        self.pool = FeedPool(settings)
        self.watcher = Watcher(self.pool, self.starter)
        self._app = app
        self._name = names_of(app)[0]
        self._queue_trusted_until = 0.0
        self._temporal = temporal and with_plugin(temporal, settings)
        self._connecting = asyncio.Lock()

    async def starter(self) -> WorkflowStarter:
        async with self._connecting:
            self._temporal = self._temporal or await connect(self.pool.settings)
        workflow = workflow_name(self._app.workflow)
        return WorkflowStarter(self._temporal, workflow, self._app.task_queue, self._name)

    async def act(self, feed: SavedFeed, event: ClientEvent) -> Plan | None:
        """Set going what a client's event calls for. None for a cancel that names no run yet."""
        if isinstance(event, Input):
            planned = plan(feed, event)
            if planned.trigger:
                await self.check_queue()
            await (await self.starter()).launch(feed.name, planned)
            self.watcher.watch(feed.name, planned)
            return planned
        self.watcher.watch(feed.name)
        run_id = feed.conversation.state.cancelled_run(event) if isinstance(event, Cancel) else None
        run = feed.conversation.runs_by_id.get(run_id or "")
        return Plan(run.id, run.invocation_id or "", None) if run else None

    async def check(self) -> None:
        """Raise unless the channel and Temporal can be reached, and the queue is this app's."""
        await self.pool.check()
        await check_temporal((await self.starter()).temporal)
        await self.check_queue()

    async def check_queue(self) -> None:
        """Raise `QueueTaken` if only another app's workers poll. They would not do our work."""
        if time.monotonic() < self._queue_trusted_until:
            return
        starter, trust = await self.starter(), _QUEUE_CHECK_SECONDS
        with suppress(RPCError):
            if not await check_queue(starter.temporal, starter.task_queue, [self._name]):
                trust = 0  # the queue has no worker yet, and the first may be anyone's
        self._queue_trusted_until = time.monotonic() + trust

    async def close(self) -> None:
        await self.watcher.close()
        await self.pool.close()
