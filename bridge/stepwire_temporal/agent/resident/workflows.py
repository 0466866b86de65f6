"""The resident's one long-lived workflow. It carries ids: the news itself is in the ledger."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from temporalio import workflow

from stepwire_temporal.runs.scope import run_locally
from stepwire_temporal.runs.watching import long_wait_options

DELIVER = "stepwire.resident.deliver"
FORGET = "stepwire.resident.forget"
FORWARD_SCHEDULE = "stepwire.resident.ring"

_MAX_BATCH_BYTES = 50_000
_HEARTBEAT_SECONDS = 5
_WAKES_PER_HISTORY = 100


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
