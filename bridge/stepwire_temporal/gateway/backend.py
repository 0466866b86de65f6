"""What the gateway's routes act through: the channel, Temporal, and a watch on open runs."""

import asyncio

from temporalio.client import Client

from stepwire.sessions.agent.invocation import Plan, plan
from stepwire.sessions.feeds.pool import FeedPool
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.settings import Settings
from stepwire.wire.events import Cancel, ClientEvent, Input
from stepwire_temporal.app import App, workflow_name
from stepwire_temporal.connection import connect, with_plugin
from stepwire_temporal.gateway.watcher import Watcher
from stepwire_temporal.runs.upkeep import Upkeep


class Backend:
    """Connects on first use, since an app that mounts the gateway sends it no lifespan events."""

    def __init__(self, app: App, temporal: Client | None, settings: Settings | None) -> None:
        self.pool = FeedPool(settings)
        self.watcher = Watcher(self.pool, self.upkeep)
        self._app = app
        self._temporal = temporal and with_plugin(temporal, settings)
        self._connecting = asyncio.Lock()

    async def upkeep(self) -> Upkeep:
        async with self._connecting:
            self._temporal = self._temporal or await connect(self.pool.settings)
        return Upkeep(self._temporal, workflow_name(self._app.workflow), self._app.task_queue)

    async def act(self, feed: SavedFeed, event: ClientEvent) -> Plan | None:
        """Set going what a client's event calls for. None for a cancel that names no run yet."""
        if isinstance(event, Input):
            planned = plan(feed, event)
            await (await self.upkeep()).launch(feed.name, planned)
            self.watcher.watch(feed.name, planned)
            return planned
        self.watcher.watch(feed.name)
        run_id = feed.conversation.state.cancelled_run(event) if isinstance(event, Cancel) else None
        run = feed.conversation.runs_by_id.get(run_id or "")
        return Plan(run.id, run.invocation_id or "", None) if run else None

    async def check(self) -> None:
        """Raise unless the channel and Temporal can both be reached."""
        await self.pool.check()
        await (await self.upkeep()).check()

    async def close(self) -> None:
        await self.watcher.close()
        await self.pool.close()
