"""`Resident`: an agent that lives in a session, and is woken by news and by time."""

import itertools
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Annotated, Any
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
from stepwire.wire.identity import Caller, check_session_name
from stepwire_temporal.loop import payloads
from stepwire_temporal.loop.requests import (
    SessionAccess,
    checked_text,
    confirm_steer,
    post_once,
    target_run,
)
from stepwire_temporal.runs.activity import is_over, long_wait_options, open_session, worker_runtime
from stepwire_temporal.runs.apps import app_of, app_on, find_workflow, memo_for
from stepwire_temporal.runs.callers import as_record, put_caller
from stepwire_temporal.runs.naming import AppIdentity
from stepwire_temporal.runs.recovery import recover_input, recover_run, wait_recovering
from stepwire_temporal.runs.starter import WorkflowStarter
from stepwire_temporal.runs.workflow import run_locally

DELIVER = "stepwire.resident.deliver"
FORGET = "stepwire.resident.forget"
FORWARD_SCHEDULE = "stepwire.resident.ring"

_MAX_BATCH_BYTES = 50_000
_HEARTBEAT_SECONDS = 5
_WAKES_PER_HISTORY = 100

NEWS_RECORD = "news"

_LATE = "The news above came too late for the last reply. Take it up now."

_Delay = Annotated[timedelta, Field(ge=timedelta(0), description="a timedelta of 0 s or more")]
_Period = Annotated[
    timedelta, Field(ge=timedelta(seconds=1), description="a timedelta of 1 s or more")
]


@dataclass(frozen=True)
class Notification:
    """A piece of news, whose text is in the ledger. Times are seconds."""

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
    """Delivers one session's news when it is due. With none waiting, it has no timer."""

    @workflow.init
    def __init__(self, state: ResidentState) -> None:
        self._waiting = list(state.waiting)
        self._dismissed = False
        self._after_dismissal: list[Due] = []
        """News for the next resident, so that the dismissal does not drop its timers."""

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
    async def run(self, state: ResidentState) -> None:
        wakes = 0
        while self._due() or not self._dismissed:
            if wakes == _WAKES_PER_HISTORY or workflow.info().is_continue_as_new_suggested():
                self._continue_as_new(state)
            if self._due():
                await workflow.sleep(state.merge_seconds)
                await self._deliver(state)
                wakes += 1
            else:
                await self._sleep_until_due()
        forgotten, self._waiting = [due.news for due in self._waiting], []
        await run_locally(FORGET, Batch(state.session_name, "", forgotten))
        if waiting := self._waiting + self._after_dismissal:
            workflow.continue_as_new(replace(state, waiting=waiting))

    def _continue_as_new(self, state: ResidentState) -> None:
        if not self._dismissed:
            workflow.continue_as_new(replace(state, waiting=self._waiting))

    def _due(self) -> list[Due]:
        return [due for due in self._waiting if due.at <= workflow.time()]

    async def _sleep_until_due(self) -> None:
        count = len(self._waiting)
        pause = min(due.at for due in self._waiting) - workflow.time() if count else None
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: len(self._waiting) != count or self._dismissed,
                timeout=None if pause is None else pause + 0.001,
            )

    async def _deliver(self, state: ResidentState) -> None:
        batch, size = Batch(state.session_name, f"news-{workflow.uuid4()}", []), 0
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
    """Passes a Schedule's news to the resident, since a Schedule cannot send a signal."""

    @workflow.run
    async def run(self, alarm: Alarm) -> None:
        await run_locally(FORWARD_SCHEDULE, alarm)


def resident_id(session_name: str) -> str:
    return f"resident-{session_name}"


async def checked_app(temporal: Client, task_queue: str, session_name: str) -> AppIdentity | None:
    """The queue's app. A session's name is a resident's id, so another app's may have it."""
    app = await app_on(temporal, task_queue)
    resident = await find_workflow(temporal, resident_id(session_name)) if app else None
    is_running = resident and resident.status == WorkflowExecutionStatus.RUNNING
    other = await app_of(resident) if resident and is_running else None
    if app and other and not other.matches(app):
        raise Refused(
            f"The resident of {session_name} belongs to the app {other.name!r}, "
            f"not to {app.name!r}. Use another session name, "
            f"or terminate the workflow {resident_id(session_name)}."
        )
    return app


async def _notify(
    temporal: Client,
    task_queue: str,
    app: AppIdentity | None,
    state: ResidentState,
    news: Notification,
) -> None:
    await temporal.start_workflow(
        ResidentWorkflow.run,
        state,
        id=resident_id(state.session_name),
        task_queue=task_queue,
        memo=memo_for(app),
        start_signal="wake",
        start_signal_args=[news],
    )


@activity.defn(name=FORWARD_SCHEDULE)
async def forward_schedule(alarm: Alarm) -> None:
    temporal, task_queue = activity.client(), activity.info().task_queue
    app = await checked_app(temporal, task_queue, alarm.room.session_name)
    await _notify(temporal, task_queue, app, alarm.room, alarm.news)


@activity.defn(name=DELIVER)
async def deliver(batch: Batch) -> None:
    records = worker_runtime().ledger.records
    async with open_session(batch.session_name) as feed:
        found = [await records.get(feed.name, NEWS_RECORD, news.id) for news in batch.news]
        values = [record.value for record in found if record]
        if text := "\n\n".join(each if isinstance(each, str) else each["text"] for each in values):
            by = next((each for each in values if isinstance(each, dict)), {})
            await _tell(feed, batch.message_id, text, by)
        for news in batch.news:
            if not news.recurs:
                await records.delete(feed.name, NEWS_RECORD, news.id)


@activity.defn(name=FORGET)
async def forget(batch: Batch) -> None:
    for news in batch.news:
        if not news.scheduled:
            await worker_runtime().ledger.records.delete(batch.session_name, NEWS_RECORD, news.id)


async def _tell(feed: SavedFeed, message_id: str, text: str, by: dict[str, Any]) -> None:
    """`by` is the record of a piece of news that has a caller, or else empty."""
    starter = WorkflowStarter(activity.client(), payloads.WORKFLOW, activity.info().task_queue)
    for round_number in itertools.count():
        placement = _placement(feed) | {"run_client_id": by.get("client_id"), "news": True}
        message = await post_once(feed, f"{message_id}-{round_number}", text, **placement)
        if message.run_id is None:
            if by:
                await put_caller(feed, feed.name, message.message_id, by["caller"])
            return await _start_run(starter, feed, message)
        try:
            return await confirm_steer(starter.temporal, feed, message)
        except Refused:
            await _wait_for_end(starter.temporal, feed, message.run_id)
            text = _LATE  # an unread steer stays in the conversation, so it is not repeated
    return None


def _placement(feed: SavedFeed) -> dict[str, str | None]:
    if feed.conversation.state.queue:
        return {"run_id": target_run(feed, None).id}
    keys = [draft.key for shown in feed.conversation.tree.path() for draft in shown.drafts]
    return {"parent": keys[-1] if keys else None}


async def _wait_for_end(temporal: Client, feed: SavedFeed, run_id: str) -> None:
    await wait_recovering(
        feed, lambda: is_over(feed, run_id), lambda: recover_run(temporal, feed, run_id)
    )


async def _start_run(starter: WorkflowStarter, feed: SavedFeed, message: UserPart) -> None:
    """Returns once the log shows the run, so that the next news finds it in flight."""
    planned = plan(feed, message)
    await starter.launch(feed.name, planned)
    await wait_recovering(
        feed,
        lambda: message.message_id not in feed.conversation.state.waiting,
        lambda: recover_input(starter, feed, planned),
    )


@checked
class Resident(SessionAccess):
    """An agent that events wake, in one session. The first piece of news starts it.

    Args:
        caller: Whom the runs that its news starts work for. By default, nobody.
        merge: How long it gathers a burst of news. The value at the first news holds.
        temporal: The default is the worker's client, or else as Temporal's configuration says.
        settings: The default is the worker's, or else the environment.
        task_queue: The agent's. The default is the worker's own, or else `stepwire`.
    """

    def __init__(
        self,
        session_name: str,
        *,
        caller: Caller | None = None,
        merge: _Delay = timedelta(seconds=2),
        temporal: Client | None = None,
        settings: Settings | None = None,
        task_queue: Name | None = None,
    ) -> None:
        check_session_name(session_name)
        super().__init__(session_name, temporal=temporal, settings=settings, task_queue=task_queue)
        self._state = ResidentState(self.name, merge.total_seconds())
        self._caller = caller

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
        news = Notification(*await self._store(text), after=after.total_seconds(), every=period)
        await _notify(temporal, self._task_queue, app, self._state, news)

    @checked_call
    async def schedule(self, schedule_id: Name, spec: ScheduleSpec, text: str) -> ScheduleHandle:
        """Create a Temporal Schedule that brings `text`. It lasts until you delete it."""
        text, temporal = checked_text(text, "News"), await self._client()
        app = await checked_app(temporal, self._task_queue, self.name)
        action = ScheduleActionStartWorkflow(
            AlarmWorkflow.run,
            Alarm(self._state, Notification(*await self._store(text), scheduled=True)),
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

    async def _store(self, text: str) -> tuple[str, int]:
        news_id = uuid4().hex
        value: object = text
        if caller := self._caller:
            value = {"text": text, "client_id": caller.client_id, "caller": as_record(caller)}
        async with self._runtime() as runtime:
            await runtime.verify_ledger()
            if caller:  # erasing them must find it, though the news is not due for a year
                await runtime.ledger.conversations.claim(self.name, caller.id)
            await runtime.ledger.records.put(self.name, NEWS_RECORD, news_id, value)
        return news_id, len(text.encode()) + len("\n\n")
