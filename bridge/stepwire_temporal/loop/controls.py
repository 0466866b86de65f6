"""`Controls`: steer and stop from Python, such as a script or another agent's tool."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from temporalio import activity
from temporalio.client import Client

from stepwire.options import Name, checked, checked_call
from stepwire.sessions.feeds.pool import FeedPool, ambient_pool
from stepwire.settings import Settings
from stepwire.wire.identity import check_session_name
from stepwire_temporal.loop import requests
from stepwire_temporal.loop.payloads import Findings
from stepwire_temporal.runs.client import connect, with_plugin
from stepwire_temporal.runs.payloads import DEFAULT_TASK_QUEUE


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


@checked
class Controls(Reach):
    """Acts on a session's run in progress, with the server's own credentials.

    Args:
        temporal: The default is the worker's client, or else as Temporal's configuration says.
        settings: The default is the worker's connection, or else the environment.
        task_queue: The agent's. It is only needed once Temporal has forgotten a suspended run.
    """

    @checked_call
    async def steer(
        self, text: str, *, run_id: str | None = None, message_id: str | None = None
    ) -> None:
        """Give the run new context. Raises `Refused` if it is stopping, concluding or over.

        Calls with the same `message_id` make one steer.
        """
        temporal = await self._client()
        async with self._pool() as pool, pool.feed(self.name) as feed:
            await feed.refresh()
            await requests.steer(temporal, feed, text, run_id=run_id, message_id=message_id)

    @checked_call
    async def stop(self, reason: str, *, run_id: str | None = None) -> Findings | None:
        """Stop the run, and wait for what it had established. None if a cancel cut that short."""
        temporal = await self._client()
        async with self._pool() as pool, pool.feed(self.name) as feed:
            await feed.refresh()
            run, workflow_id = await requests.stop(
                temporal, feed, reason, run_id=run_id, task_queue=self._task_queue
            )
            return await requests.findings_of(temporal, feed, run.id, workflow_id)
