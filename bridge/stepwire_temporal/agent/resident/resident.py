"""`Resident`: wake the agent in a session, now, later or on a schedule."""

from datetime import timedelta
from uuid import uuid4

from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleHandle,
    ScheduleSpec,
)
from temporalio.service import RPCError, RPCStatusCode

from stepwire.errors import InvalidInput
from stepwire.settings import Settings
from stepwire.wire.identity import check_session_name
from stepwire_temporal.agent.control.posting import checked_text
from stepwire_temporal.agent.control.reach import Reach
from stepwire_temporal.agent.resident.activities import KIND, resident_id, wake
from stepwire_temporal.agent.resident.workflows import (
    Alarm,
    AlarmWorkflow,
    News,
    ResidentWorkflow,
    Room,
)

_SHORTEST_PERIOD = timedelta(seconds=1)


class Resident(Reach):
    """The agent of a task queue, living in one session. The first news moves it in.

    Args:
        merge: How long it gathers a burst of news. The value at the first news holds.
        temporal: The default is the worker's client, or else as Temporal's configuration says.
        settings: The default is the worker's, or else the environment.
        task_queue: The agent's. The default is the worker's own, or else `stepwire`.
    """

    def __init__(
        self,
        session_name: str,
        *,
        merge: timedelta = timedelta(seconds=2),
        temporal: Client | None = None,
        settings: Settings | None = None,
        task_queue: str | None = None,
    ) -> None:
        check_session_name(session_name)
        super().__init__(session_name, temporal=temporal, settings=settings, task_queue=task_queue)
        self._room = Room(self.name, _seconds("merge", merge))

    async def notify(
        self, text: str, *, after: timedelta = timedelta(0), every: timedelta | None = None
    ) -> None:
        """Start a run with `text`, or steer the one in flight. Returns once that is durable.

        Args:
            after: Wait this long first.
            every: Then repeat it, until `dismiss`.
        """
        delay = _seconds("after", after)
        period = None if every is None else _seconds("every", every, _SHORTEST_PERIOD)
        news = News(*await self._keep(text), after=delay, every=period)
        await wake(await self._client(), self._task_queue, self._room, news)

    async def schedule(self, schedule_id: str, spec: ScheduleSpec, text: str) -> ScheduleHandle:
        """Create a Temporal Schedule that brings `text`. It lasts until you delete it."""
        temporal = await self._client()
        action = ScheduleActionStartWorkflow(
            AlarmWorkflow.run,
            Alarm(self._room, News(*await self._keep(text), scheduled=True)),
            id=f"alarm-{schedule_id}",
            task_queue=self._task_queue,
        )
        return await temporal.create_schedule(schedule_id, Schedule(action, spec))

    async def dismiss(self) -> None:
        """Deliver what is due, drop the timers and end the workflow. A run carries on."""
        handle = (await self._client()).get_workflow_handle(resident_id(self.name))
        try:
            await handle.signal(ResidentWorkflow.dismiss)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise

    async def _keep(self, text: str) -> tuple[str, int]:
        text, news_id = checked_text(text, "News"), uuid4().hex
        async with self._pool() as pool:
            await pool.ledger.records.put(self.name, KIND, news_id, text)
        return news_id, len(text.encode()) + len("\n\n")


def _seconds(name: str, value: object, least: timedelta = timedelta(0)) -> float:
    if not (isinstance(value, timedelta) and value >= least):
        seconds = least.total_seconds()
        raise InvalidInput(f"{name} must be a timedelta of {seconds:g} s or more, not {value!r}.")
    return value.total_seconds()
