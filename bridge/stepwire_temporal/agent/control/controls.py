"""`Controls`: steer and stop from Python, such as a script or another agent's tool."""

from stepwire.options import checked, checked_call
from stepwire_temporal.agent.contracts import Findings
from stepwire_temporal.agent.control import requests
from stepwire_temporal.agent.control.reach import Reach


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
