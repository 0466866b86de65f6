"""A session, read as a thread and its runs. Everything here follows from the log."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, cast

from starlette.exceptions import HTTPException

from stepwire.fold.run import AUDIT_STEP_PREFIX, Attempt, Run
from stepwire.ledger.records import Record
from stepwire.sessions.agent.invocation import plan
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import Input, Regenerate, UserPart
from stepwire.wire.identity import Caller
from stepwire.wire.ui import Part
from stepwire_temporal.gateway.threads.bodies import Json
from stepwire_temporal.gateway.threads.dialect import StateView

RUN_RECORD = "thread.run"
"""What the request for a run said. Its owner is the run's id, by which it can then be found."""

Status = Literal["pending", "running", "success", "error", "interrupted"]

_STATUSES: dict[str, Status] = {"complete": "success", "error": "error"}
_DELETED = "The thread was deleted."


@dataclass
class Thread:
    feed: SavedFeed
    caller: Caller
    record: Record | None
    """None for a session that was not created through these routes."""
    dialect: StateView
    assistant_id: str

    @property
    def id(self) -> str:
        return self.feed.name

    def runs(self, through: Run | None = None) -> list[Run]:
        """Those on the visible branch, or else those that lead up to one."""
        runs = self.feed.conversation.tree.runs(through)
        return runs[: runs.index(through) + 1] if through in runs and through else runs

    @property
    def status(self) -> str:
        runs = self.runs()
        if any(run.status == "active" for run in runs):
            return "busy"
        last = runs[-1].status if runs else ""
        return {"suspended": "interrupted", "error": "error"}.get(last, "idle")

    def waiting_calls(self, run: Run | None) -> list[Part]:
        state = self.feed.conversation.state.runs.get(run.id) if run else None
        if not (run and state and state.suspension):
            return []
        return [run.transcript.calls[key].part for key, call in state.calls.items() if call.pending]

    async def interrupts(self, run: Run | None) -> list[Json]:
        return [await self.dialect.interrupt(self.feed, call) for call in self.waiting_calls(run)]

    async def state(self, run: Run | None = None) -> Json:
        """After a run, or after the latest. A state's checkpoint id is its run's id."""
        runs = self.runs(run)
        last = runs[-1] if runs else None
        values, upcoming = await self.dialect.state(self.feed, runs) if runs else ({}, [])
        interrupts = await self.interrupts(last)
        task = {"error": None, "checkpoint": None, "state": None, "result": None}
        return {
            "values": values,
            "next": upcoming,
            "checkpoint": self._checkpoint(last),
            "parent_checkpoint": self._checkpoint(runs[-2]) if runs[1:] else None,
            "metadata": {"run_id": last.invocation_id} if last else {},
            "created_at": iso(_updated_at(last)) if last else None,
            "tasks": [
                task | {"id": each["id"], "name": "".join(upcoming[:1]), "interrupts": [each]}
                for each in interrupts
            ],
            "interrupts": interrupts,
        }

    async def describe(self) -> Json:
        runs, state = self.runs(), await self.state()
        times = [runs[0].openings[0].timestamp, *map(_updated_at, runs)] if runs else []
        times += [self.record.created_at // 1000] if self.record else []
        return {
            "thread_id": self.id,
            "created_at": iso(min(times, default=0)),
            "updated_at": iso(max(times, default=0)),
            "metadata": self.record.value["metadata"] if self.record else {},
            "status": self.status,
            "values": state["values"],
            "interrupts": {each["id"]: [each] for each in state["interrupts"]},
        }

    async def invocations(self) -> list["ThreadRun"]:
        """Every run, wherever it was asked for, newest first."""
        stored = await self.feed.ledger.records.in_session(self.id, RUN_RECORD)
        requests = {record.key: record.value for record in stored}
        runs = self.feed.conversation.runs_by_id.values()
        opened = [opening.invocation_id or "" for run in runs for opening in run.openings]
        found = [ThreadRun(self, key, requests.get(key, {})) for key in {*opened, *requests}]
        return sorted(found, key=lambda run: run.created_at, reverse=True)

    async def invocation(self, run_id: str) -> "ThreadRun":
        records = self.feed.ledger.records
        record = await records.get(self.id, RUN_RECORD, run_id) if run_id.isprintable() else None
        found = ThreadRun(self, run_id, record.value if record else {})
        if record or found.run:
            return found
        # Another client may have asked for it, so lately that no worker has opened it.
        for event, verdict in self.feed.conversation.received.values():
            is_question = isinstance(event, UserPart | Regenerate) and verdict.kind == "count"
            if is_question and plan(self.feed, cast(Input, event)).invocation_id == run_id:
                request = {"event": event.event_id, "created_at": event.timestamp}
                return ThreadRun(self, run_id, request)
        raise HTTPException(404, "This thread has no such run.")

    def _checkpoint(self, run: Run | None) -> Json:
        place = {"thread_id": self.id, "checkpoint_ns": "", "checkpoint_map": None}
        return place | {"checkpoint_id": run and run.id}


@dataclass
class ThreadRun:
    """One invocation. `request` is empty for one that was not asked for through these routes."""

    thread: Thread
    id: str
    request: Json

    @property
    def run(self) -> Run | None:
        """The reply that it is a part of, once that has started."""
        runs = self.thread.feed.conversation.runs_by_id
        return runs.get(self.request.get("run", self.id)) or next(
            (run for run in runs.values() if self._position(run) is not None), None
        )

    @property
    def is_last(self) -> bool:
        """Whether no later invocation has taken the reply on."""
        run = self.run
        return run is None or self._position(run) in (None, len(run.openings) - 1)

    @property
    def status(self) -> Status:
        run, received = self.run, self.thread.feed.conversation.received
        if run is None:
            return "pending" if self.request.get("event") in received else "error"
        if not self.is_last:
            return "interrupted"
        if run.status == "active" or (self._position(run) is None and not run.end):
            return "running" if self.attempts else "pending"
        return _STATUSES.get(run.status, "interrupted")

    @property
    def is_over(self) -> bool:
        return self.status not in ("pending", "running")

    @property
    def error(self) -> Json | None:
        if self.status != "error":
            return None
        return {"error": "RunFailed", "message": self.run.error if self.run else _DELETED}

    @property
    def attempts(self) -> list[Attempt]:
        """In the order of their starts, so the list only grows."""
        steps = self.run.steps if self.run else {}
        work = (tries for key, tries in steps.items() if not key.startswith(AUDIT_STEP_PREFIX))
        own = [each for tries in work for each in tries if each.start.invocation_id == self.id]
        return sorted(own, key=lambda attempt: attempt.start.serial)

    @property
    def created_at(self) -> int:
        run = self.run
        position = self._position(run) if run else None
        opened_at = run.openings[position].timestamp if run and position is not None else 0
        return int(self.request.get("created_at", opened_at))

    async def values(self) -> Any:
        state = await self.thread.state(self.run)
        values = await self.thread.dialect.output(self.thread.feed, state["values"])
        interrupts = await self.thread.interrupts(self.run if self.is_over else None)
        if not (interrupts and self.is_last):
            return values
        return (values if isinstance(values, dict) else {}) | {"__interrupt__": interrupts}

    def describe(self) -> Json:
        return {
            "run_id": self.id,
            "thread_id": self.thread.id,
            "assistant_id": self.thread.assistant_id,
            "agent_id": self.thread.assistant_id,
            "created_at": iso(self.created_at),
            "updated_at": iso(max(self.created_at, _updated_at(self.run) if self.run else 0)),
            "status": self.status,
            "metadata": self.request.get("metadata", {}),
            "multitask_strategy": self.request.get("multitask_strategy", "enqueue"),
        }

    def _position(self, run: Run) -> int | None:
        ids = [opening.invocation_id for opening in run.openings]
        return ids.index(self.id) if self.id in ids else None


def iso(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat()


def _updated_at(run: Run) -> int:
    ends = [attempts[-1].ended_at or 0 for attempts in run.steps.values()]
    return run.end.timestamp if run.end else max([run.openings[-1].timestamp, *ends])
