"""`Resident`: wake the agent in a session, now, later or on a schedule."""

from datetime import timedelta
from typing import Annotated
from uuid import uuid4

from pydantic import Field
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleHandle,
    ScheduleSpec,
)
from temporalio.service import RPCError, RPCStatusCode

from stepwire.options import Name, checked, checked_call
from stepwire.settings import Settings
from stepwire.wire.identity import check_session_name
from stepwire_temporal.agent.control.posting import checked_text
from stepwire_temporal.agent.control.reach import Reach
from stepwire_temporal.agent.resident.activities import KIND, checked_app, resident_id, wake
from stepwire_temporal.agent.resident.workflows import (
    Alarm,
    AlarmWorkflow,
    Notification,
    ResidentState,
    ResidentWorkflow,
)
from stepwire_temporal.runs.apps import memo_for

_Delay = Annotated[timedelta, Field(ge=timedelta(0), description="a timedelta of 0 s or more")]
_Period = Annotated[
    timedelta, Field(ge=timedelta(seconds=1), description="a timedelta of 1 s or more")
]


@checked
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
        merge: _Delay = timedelta(seconds=2),
        temporal: Client | None = None,
        settings: Settings | None = None,
        task_queue: Name | None = None,
    ) -> None:
        check_session_name(session_name)
        super().__init__(session_name, temporal=temporal, settings=settings, task_queue=task_queue)
        self._room = ResidentState(self.name, merge.total_seconds())

    @checked_call
    async def notify(
        self, text: str, *, after: _Delay = timedelta(0), every: _Period | None = None
    ) -> None:
        """Start a run with `text`, or steer the one in flight. Returns once that is durable.

        Args:
            after: Wait this long first.
            every: Then repeat it, until `dismiss`.
        """
        text, period = checked_text(text, "News"), every.total_seconds() if every else None
        temporal = await self._client()
        app = await checked_app(temporal, self._task_queue, self.name)
        news = Notification(*await self._keep(text), after=after.total_seconds(), every=period)
        await wake(temporal, self._task_queue, app, self._room, news)

    @checked_call
    async def schedule(self, schedule_id: Name, spec: ScheduleSpec, text: str) -> ScheduleHandle:
        """Create a Temporal Schedule that brings `text`. It lasts until you delete it."""
        text, temporal = checked_text(text, "News"), await self._client()
        app = await checked_app(temporal, self._task_queue, self.name)
        action = ScheduleActionStartWorkflow(
            AlarmWorkflow.run,
            Alarm(self._room, Notification(*await self._keep(text), scheduled=True)),
            id=f"alarm-{schedule_id}",
            task_queue=self._task_queue,
            memo=memo_for(app),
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
        news_id = uuid4().hex
        async with self._pool() as pool:
            await pool.verify_ledger()
            await pool.ledger.records.put(self.name, KIND, news_id, text)
        return news_id, len(text.encode()) + len("\n\n")
