"""Connections for code that may run in a worker, where they are shared, or anywhere else."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from temporalio import activity
from temporalio.client import Client

from stepwire.options import Name
from stepwire.sessions.feeds.pool import FeedPool, ambient_pool
from stepwire.settings import Settings
from stepwire.wire.identity import check_session_name
from stepwire_temporal.agent.agent import DEFAULT_TASK_QUEUE
from stepwire_temporal.connection import connect, with_plugin


class Reach:
    """A session's name, and the means to act on it from the server's side."""

    def __init__(
        self,
        session_name: str,
        *,
        temporal: Client | None = None,
        settings: Settings | None = None,
        task_queue: Name | None = None,
    ) -> None:
        self.name = check_session_name(session_name, allow_reserved=True)
        self._temporal = temporal and with_plugin(temporal, settings)
        self._settings = settings
        own_queue = activity.info().task_queue if activity.in_activity() else DEFAULT_TASK_QUEUE
        self._task_queue = task_queue or own_queue

    async def _client(self) -> Client:
        if self._temporal is None:
            is_inside = activity.in_activity()
            self._temporal = activity.client() if is_inside else await connect(self._settings)
        return self._temporal

    @asynccontextmanager
    async def _pool(self) -> AsyncIterator[FeedPool]:
        async with AsyncExitStack() as cleanup:
            if self._settings or not (pool := ambient_pool.get()):
                pool = FeedPool(self._settings)
                cleanup.push_async_callback(pool.close)
            yield pool
