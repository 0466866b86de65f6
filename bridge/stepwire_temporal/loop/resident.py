"""`Resident`: an agent that lives in a session, and is woken by news and by time."""

import itertools
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Annotated
from uuid import uuid4

from pydantic import Field
from temporalio import activity, workflow
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleHandle,
    ScheduleSpec,
    WorkflowExecutionStatus,
)
from temporalio.service import RPCError, RPCStatusCode

from stepwire.errors import Refused
from stepwire.options import Name, checked, checked_call
from stepwire.sessions.agent.invocation import plan
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.settings import Settings
from stepwire.wire.events import UserPart
from stepwire.wire.identity import check_session_name
from stepwire_temporal.loop import payloads
from stepwire_temporal.loop.controls import Reach
from stepwire_temporal.loop.inputs import checked_text, post_once
from stepwire_temporal.loop.requests import confirm_steer, target_run
from stepwire_temporal.runs.activity import is_over, long_wait_options, open_session, worker_pool
from stepwire_temporal.runs.apps import app_of, find_workflow, memo_for
from stepwire_temporal.runs.queues import app_on
from stepwire_temporal.runs.recovery import ending_of, recover_run
from stepwire_temporal.runs.starter import WorkflowStarter
from stepwire_temporal.runs.workflow import run_locally

DELIVER = "stepwire.resident.deliver"
FORGET = "stepwire.resident.forget"
FORWARD_SCHEDULE = "stepwire.resident.ring"

_MAX_BATCH_BYTES = 50_000
_HEARTBEAT_SECONDS = 5
_WAKES_PER_HISTORY = 100

KIND = "news"

_TENDING_INTERVAL = 3.0
_LATE = "The news above came too late for the last reply. Take it up now."

_Delay = Annotated[timedelta, Field(ge=timedelta(0), description="a timedelta of 0 s or more")]
_Period = Annotated[
    timedelta, Field(ge=timedelta(seconds=1), description="a timedelta of 1 s or more")
]


@dataclass(frozen=True)
class Notification:
    """Times are seconds."""

    id: str
    size: int
    after: float = 0
    every: float | None = None
    scheduled: bool = False

    @property
    def recurs(self) -> bool:
        return self.scheduled or self.every is not None


@dataclass(frozen=True)
class Due:
    at: float
    news: Notification


@dataclass(frozen=True)
class ResidentState:
    session_name: str
    merge_seconds: float
    waiting: list[Due] = field(default_factory=list)


@dataclass(frozen=True)
class Batch:
    session_name: str
    message_id: str
    news: list[Notification]


@dataclass(frozen=True)
class Alarm:
    room: ResidentState
    news: Notification


@workflow.defn(name="stepwire.resident")
class ResidentWorkflow:
    """With nothing due it has no timer, no activity and no connection."""

    @workflow.init
    def __init__(self, room: ResidentState) -> None:
        self._waiting = list(room.waiting)
        self._dismissed = False
        self._after_dismissal: list[Due] = []
        """News that begins a new residence, so that the dismissal does not drop its timers."""

    @workflow.signal
    def wake(self, news: Notification) -> None:
        waiting = self._after_dismissal if self._dismissed else self._waiting
        if all(due.news.id != news.id for due in waiting):
            waiting.append(Due(workflow.time() + news.after, news))

    @workflow.signal
    def dismiss(self) -> None:
        self._dismissed = True
        self._waiting += self._after_dismissal
        self._after_dismissal = []

    @workflow.run
    async def run(self, room: ResidentState) -> None:
        wakes = 0
        while self._due() or not self._dismissed:
            if wakes == _WAKES_PER_HISTORY or workflow.info().is_continue_as_new_suggested():
                self._carry_on(room)
            if self._due():
                await workflow.sleep(room.merge_seconds)
                await self._deliver(room)
                wakes += 1
            else:
                await self._rest()
        forgotten, self._waiting = [due.news for due in self._waiting], []
        await run_locally(FORGET, Batch(room.session_name, "", forgotten))
        if waiting := self._waiting + self._after_dismissal:
            workflow.continue_as_new(replace(room, waiting=waiting))

    def _carry_on(self, room: ResidentState) -> None:
        if not self._dismissed:
            workflow.continue_as_new(replace(room, waiting=self._waiting))

    def _due(self) -> list[Due]:
        return [due for due in self._waiting if due.at <= workflow.time()]

    async def _rest(self) -> None:
        count = len(self._waiting)
        pause = min(due.at for due in self._waiting) - workflow.time() if count else None
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: len(self._waiting) != count or self._dismissed,
                timeout=None if pause is None else pause + 0.001,
            )

    async def _deliver(self, room: ResidentState) -> None:
        batch, size = Batch(room.session_name, str(workflow.uuid4()), []), 0
        for due in self._due():
            size += due.news.size
            if batch.news and size > _MAX_BATCH_BYTES:
                break
            batch.news.append(due.news)
            self._waiting.remove(due)
            if due.news.every:
                at = float("inf") if self._dismissed else workflow.time() + due.news.every
                self._waiting.append(Due(at, due.news))
        await workflow.execute_activity(DELIVER, batch, **long_wait_options(_HEARTBEAT_SECONDS))


@workflow.defn(name="stepwire.resident.alarm")
class AlarmWorkflow:
    """A Schedule can only start a workflow, so this one passes the signal on."""

    @workflow.run
    async def run(self, alarm: Alarm) -> None:
        await run_locally(FORWARD_SCHEDULE, alarm)


def resident_id(session_name: str) -> str:
    return f"resident-{session_name}"


async def checked_app(temporal: Client, task_queue: str, session_name: str) -> str | None:
    """The queue's app. A session's name is a resident's id, so another app's may have it."""
    app = await app_on(temporal, task_queue)
    resident = await find_workflow(temporal, resident_id(session_name)) if app else None
    is_running = resident and resident.status == WorkflowExecutionStatus.RUNNING
    if resident and is_running and (other := await app_of(resident)) not in (None, app):
        raise Refused(
            f"The resident of {session_name} belongs to the app {other!r}, not to {app!r}. "
            f"Use another session name, or terminate the workflow {resident.id}."
        )
    return app


async def wake(
    temporal: Client, task_queue: str, app: str | None, room: ResidentState, news: Notification
) -> None:
    await temporal.start_workflow(
        ResidentWorkflow.run,
        room,
        id=resident_id(room.session_name),
        task_queue=task_queue,
        memo=memo_for(app),
        start_signal="wake",
        start_signal_args=[news],
    )


@activity.defn(name=FORWARD_SCHEDULE)
async def forward_schedule(alarm: Alarm) -> None:
    temporal, task_queue = activity.client(), activity.info().task_queue
    app = await checked_app(temporal, task_queue, alarm.room.session_name)
    await wake(temporal, task_queue, app, alarm.room, alarm.news)


@activity.defn(name=DELIVER)
async def deliver(batch: Batch) -> None:
    records = worker_pool().ledger.records
    async with open_session(batch.session_name) as feed:
        found = [await records.get(feed.name, KIND, news.id) for news in batch.news]
        if text := "\n\n".join(record.value for record in found if record):
            await _tell(feed, batch.message_id, text)
        for news in batch.news:
            if not news.recurs:
                await records.delete(feed.name, KIND, news.id)


@activity.defn(name=FORGET)
async def forget(batch: Batch) -> None:
    for news in batch.news:
        if not news.scheduled:
            await worker_pool().ledger.records.delete(batch.session_name, KIND, news.id)


async def _tell(feed: SavedFeed, message_id: str, text: str) -> None:
    starter = WorkflowStarter(activity.client(), payloads.WORKFLOW, activity.info().task_queue)
    for round_number in itertools.count():
        message = await post_once(feed, f"{message_id}-{round_number}", text, **_placement(feed))
        if message.run_id is None:
            return await _start_run(starter, feed, message)
        try:
            return await confirm_steer(starter.temporal, feed, message)
        except Refused:
            await _outlast(starter, feed, message.run_id)
            text = _LATE  # an unread steer stays in the conversation, so it is not repeated
    return None


def _placement(feed: SavedFeed) -> dict[str, str | None]:
    if feed.conversation.state.runs:
        return {"run_id": target_run(feed, None).id}
    keys = [draft.key for shown in feed.conversation.tree.path() for draft in shown.drafts]
    return {"parent": keys[-1] if keys else None}


async def _outlast(starter: WorkflowStarter, feed: SavedFeed, run_id: str) -> None:
    while not await feed.until(lambda: is_over(feed, run_id), _TENDING_INTERVAL):
        await recover_run(starter, feed, run_id)


async def _start_run(starter: WorkflowStarter, feed: SavedFeed, message: UserPart) -> None:
    """Returns once the log shows the run, so that the next news finds it in flight."""
    planned = plan(feed, message)
    await starter.launch(feed.name, planned)
    while not await feed.until(
        lambda: message.message_id in feed.conversation.state.served, _TENDING_INTERVAL
    ):
        if await ending_of(starter.temporal, planned.invocation_id, 0):
            return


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
