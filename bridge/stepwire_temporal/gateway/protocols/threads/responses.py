"""A session as the thread routes show it: a thread, its states and its runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from stepwire.fold.parts import tool_name
from stepwire.fold.run import Run
from stepwire.sessions.agent.run import AgentRun
from stepwire.wire.events import Answer
from stepwire.wire.message import json_text
from stepwire.wire.ui import Part
from stepwire_temporal.gateway.caller_session import CallerSession
from stepwire_temporal.gateway.events import InvocationHandle, pending_calls
from stepwire_temporal.gateway.protocols.threads.requests import BREAKPOINT, Json, Place
from stepwire_temporal.state import LANGCHAIN_TYPES, StateView

RUN_RECORD = "thread.run"
"""What the request for a run said. Its owner is the run's id, by which it can then be found."""

INTERRUPT = "__interrupt__"

_STATUSES = {"pending": "pending", "active": "running", "complete": "success", "error": "error"}
_ROLES = {kind: role for role, kind in LANGCHAIN_TYPES.items()}


@dataclass
class Thread:
    """A session, read through its app's `StateView`."""

    session: CallerSession
    view: StateView
    assistant_id: str
    belongs_to_another: bool
    """Whether to show only the conversation, as the `/api` routes do: no metadata or state."""

    def runs(self, through: Run | None = None) -> list[Run]:
        """The runs on the visible branch, or else those that lead up to one."""
        runs = self.session.feed.conversation.tree.runs(through)
        return runs[: runs.index(through) + 1] if through in runs and through else runs

    def readable(self, run: Run) -> AgentRun:
        """A run as a `StateView` takes it."""
        return AgentRun(self.session.feed, run.id, run.invocation_id)

    async def interrupts(self, run: Run | None) -> list[Json]:
        calls = pending_calls(self.session.feed, run)
        return [await self._interrupt(run, call) for call in calls if run]

    async def _interrupt(self, run: Run, call: Part) -> Json:
        """A call or a node may ask again. A new id keeps an answer from settling the next wait."""
        readable = self.readable(run)
        interrupt = await self.view.interrupt(readable, call)
        answered = (run.call(e.call_id) for e in run.transcript.entries if isinstance(e, Answer))
        ids = [(await self.view.interrupt(readable, each))["id"] for each in answered if each]
        if (key := interrupt["id"]) == BREAKPOINT or key not in ids:
            return interrupt
        return interrupt | {"id": f"{key}/{ids.count(key) + 1}"}

    async def has_asked(self, interrupt_ids: Iterable[str]) -> bool:
        """Whether any of its runs has ever waited under one of these ids."""
        keys = {key for each in interrupt_ids for key in (each, each.rpartition("/")[0])}
        runs = [*self.session.feed.conversation.runs_by_id.values()] if keys else []
        for run in reversed(runs):
            for call in [call for calls in run.suspensions for call in calls]:
                if (await self.view.interrupt(self.readable(run), call))["id"] in keys:
                    return True
        return False

    def head(self) -> Run | None:
        """The run on the visible branch that had the last turn."""
        return max(self.runs(), key=lambda run: run.last_turn, default=None)

    def waiting(self, at: Run | None = None) -> list[Run]:
        """The runs that wait for answers, at the head or at another run.

        Any but the last waits for a caller with a role.
        """
        runs = [at] if at and at is not self.head() else self.runs()
        return [run for run in runs if pending_calls(self.session.feed, run)]

    def approvals(self, runs: Sequence[Run]) -> list[Part]:
        """The calls of `runs` that this caller may decide, in the order of a form's decisions."""
        roles = (None, *self.session.caller.roles)
        return [
            call
            for run in runs
            for call in pending_calls(self.session.feed, run)
            if call["state"] == "approval-requested" and call["approval"].get("approver") in roles
        ]

    async def forms(self, runs: Sequence[Run]) -> list[Json]:
        """The interrupts of `runs`. Approvals come first, with Agent Chat UI's form.

        Its decisions name no call, so each of them has the same form, for all of them.
        """
        own = {call["toolCallId"] for call in self.approvals(runs)}
        approvals, others, requests = [], [], []
        for run in runs:
            for call in pending_calls(self.session.feed, run):
                interrupt = await self._interrupt(run, call)
                if call["toolCallId"] in own and isinstance(interrupt["value"], dict):
                    approvals.append(interrupt)
                    requests.append(await self._action_request(run, call))
                else:
                    others.append(interrupt)
        configs = [
            {"action_name": request["name"], "allowed_decisions": ["approve", "reject"]}
            for request in requests
        ]
        form = {"action_requests": requests, "review_configs": configs}
        return [*(each | {"value": each["value"] | form} for each in approvals), *others]

    async def _action_request(self, run: Run, call: Part) -> Json:
        request = {"name": tool_name(call), "args": await self.readable(run).resolve(call["input"])}
        return request | ({"description": call["question"]} if "question" in call else {})

    async def values(self, run: Run | None) -> tuple[Any, list[str]]:
        """The values after a run, and what is to run next."""
        if run is None:
            return {}, []
        view = StateView() if self.belongs_to_another else self.view
        values, upcoming = await view.state(self.readable(run))
        questions = map(self.session.feed.conversation.tree.question_of, self.runs(run))
        names = {
            question.draft.id: found
            for question in filter(None, questions)
            if (found := [s.part["filename"] for s in question.draft.slots if "filename" in s.part])
        }
        if names and (messages := messages_of(values)):
            values = values | {"messages": [_with_attachments(each, names) for each in messages]}
        return values, upcoming

    async def state(self, run: Run | None = None) -> Json:
        """The state after a run, or after the latest. Its checkpoint's id is that run's."""
        runs, last, waiting = self.runs(run), run or self.head(), self.waiting(run)
        values, upcoming = await self.values(last)
        task: Json = {"name": "".join(upcoming[:1]), "error": None, "interrupts": []}
        task |= dict.fromkeys(("checkpoint", "state", "result"))
        tasks = [task | {"id": f["id"], "interrupts": [f]} for f in await self.forms(waiting)]
        if last and last.status == "error":
            tasks.append(task | {"id": last.id, "error": json_text(_failure(last.error))})
        return {
            "values": values,
            "next": upcoming,
            "checkpoint": self.checkpoint(last),
            "parent_checkpoint": self.checkpoint(runs[-2]) if runs[1:] else None,
            "metadata": {"run_id": last.invocation_id} if last else {},
            "created_at": _iso(_updated_at(last)) if last else None,
            "tasks": tasks,
            "interrupts": [each for one in waiting for each in await self.interrupts(one)],
        }

    async def describe(self) -> Json:
        info, state, runs = await self.session.info(), await self.state(), self.runs()
        times = [runs[0].openings[0].timestamp, *map(_updated_at, runs)] if runs else []
        times += [info.created_at] if info else []
        last = "suspended" if state["interrupts"] else runs[-1].status if runs else ""
        at_rest = {"suspended": "interrupted", "error": "error"}.get(last, "idle")
        return {
            "thread_id": self.session.name,
            "created_at": _iso(min(times, default=0)),
            "updated_at": _iso(max(times, default=0)),
            "metadata": info.metadata if info and not self.belongs_to_another else {},
            "status": "busy" if any(run.status == "active" for run in runs) else at_rest,
            "values": state["values"],
            "interrupts": {each["id"]: [each] for each in state["interrupts"]},
        }

    async def invocations(self) -> list["ThreadRun"]:
        """Every run, wherever it was asked for, newest first."""
        feed = self.session.feed
        found = {
            key: ThreadRun(self, InvocationHandle(feed, key, run.id), {})
            for run in feed.conversation.runs_by_id.values()
            for key in (opening.invocation_id or "" for opening in run.openings)
        }
        for record in await feed.ledger.records.in_session(feed.name, RUN_RECORD):
            found[record.key] = self._recorded(record.key, record.value)
        return sorted(found.values(), key=lambda run: run.created_at, reverse=True)

    async def invocation(self, run_id: str) -> "ThreadRun":
        name, records = self.session.name, self.session.feed.ledger.records
        if run_id.isprintable() and (record := await records.get(name, RUN_RECORD, run_id)):
            return self._recorded(run_id, record.value)
        return ThreadRun(self, self.session.invocation(run_id), {})

    async def record(self, handle: InvocationHandle, request: Json) -> "ThreadRun":
        """Keep what the request for a run said."""
        feed = self.session.feed
        run = ThreadRun(self, handle, request | {"run": handle.run_id, "event": handle.event_id})
        run.request["created_at"] = run.created_at
        await feed.ledger.records.put(feed.name, RUN_RECORD, run.id, run.request, owner=run.id)
        return run

    def _recorded(self, run_id: str, request: Json) -> "ThreadRun":
        handle = InvocationHandle(self.session.feed, run_id, request["run"], request["event"])
        return ThreadRun(self, handle, request)

    def checkpoint(self, run: Run | None, place: Place | None = None) -> Json:
        return {
            "thread_id": self.session.name,
            "checkpoint_ns": "",
            "checkpoint_id": run and run.id,
            "checkpoint_map": place and place.model_dump(exclude_defaults=True),
        }


@dataclass
class ThreadRun:
    """One invocation. `request` is empty for one that was not asked for through these routes."""

    thread: Thread
    handle: InvocationHandle
    request: Json

    @property
    def id(self) -> str:
        return self.handle.id

    @property
    def status(self) -> str:
        status = _STATUSES.get(self.handle.status, "interrupted")
        return "pending" if status == "running" and not self.handle.attempts else status

    @property
    def error(self) -> Json | None:
        has_failed = self.handle.status == "error"
        return _failure(self.handle.error) if has_failed else None

    @property
    def created_at(self) -> int:
        asked = self.handle.feed.conversation.received.get(self.handle.event_id)
        in_log = asked.event.timestamp if asked else self.handle.opened_at or 0
        return int(self.request.get("created_at", in_log))

    @property
    def is_waiting(self) -> bool:
        """Whether it ended in interrupts that are still open."""
        handle = self.handle
        return handle.is_over and handle.is_last and bool(pending_calls(handle.feed, handle.run))

    async def output(self) -> Any:
        thread, run = self.thread, self.handle.run
        values, _ = await thread.values(run or thread.head())
        return await thread.view.output(thread.readable(run), values) if run else values

    async def values(self) -> Any:
        """Its output, with the interrupts that it ended in."""
        values = await self.output()
        if not self.is_waiting:
            return values
        interrupts = await self.thread.interrupts(self.handle.run)
        return (values if isinstance(values, dict) else {}) | {INTERRUPT: interrupts}

    async def result(self, in_protocol: bool) -> Any:
        """Its values or, in Agent Protocol's shape, those with the run and its messages apart."""
        values = {"__error__": self.error} if self.error else await self.values()
        if not in_protocol:
            return values
        result = {"run": self.describe(in_protocol), "values": values}
        if isinstance(values, dict) and isinstance(values.get("messages"), list):
            result["messages"] = [*map(_with_role, values.pop("messages"))]
        return result

    def describe(self, in_protocol: bool = False) -> Json:
        """Agent Protocol has no status for a run that is under way."""
        run = self.handle.run
        return {
            "run_id": self.id,
            "thread_id": self.thread.session.name,
            "assistant_id": self.thread.assistant_id,
            "agent_id": self.thread.assistant_id,
            "created_at": _iso(self.created_at),
            "updated_at": _iso(max(self.created_at, _updated_at(run) if run else 0)),
            "status": "pending" if in_protocol and not self.handle.is_over else self.status,
            "metadata": {} if self.thread.belongs_to_another else self.request.get("metadata", {}),
            "multitask_strategy": self.request.get("multitask_strategy", "enqueue"),
        }


def messages_of(values: Any) -> list[Any]:
    messages = values.get("messages") if isinstance(values, dict) else None
    return messages if isinstance(messages, list) else []


def _with_attachments(message: Any, names: dict[str, list[str]]) -> Any:
    """A message whose files have `names`, with them in the blocks that Agent Chat UI shows."""
    match message:
        case {"type": "human", "id": str(key), "content": list(blocks)} if key in names:
            files = [block for block in map(_attachment, blocks) if block]
            # A file that no model can read has become text, and then names cannot be matched.
            if len(files) == len(names[key]):
                for block, name in zip(files, names[key], strict=True):
                    block["metadata"] = {"name" if block["type"] == "image" else "filename": name}
            return message | {"content": [b for b in blocks if not _attachment(b)] + files}
    return message


def _attachment(block: Any) -> Json | None:
    match block:
        case {"image_url": {"url": str(url)}} | {"file": {"file_data": str(url)}}:
            head, is_inline, data = url.partition(";base64,")
            if is_inline and head.startswith("data:"):
                kind = "file" if "file" in block else "image"
                return {"type": kind, "mimeType": head.removeprefix("data:"), "data": data}
    return None


def _failure(message: str | None) -> Json:
    return {"error": "RunFailed", "message": message}


def _with_role(message: Any) -> Any:
    if not (isinstance(message, dict) and "type" in message):
        return message
    return message | {"role": _ROLES.get(message["type"], message["type"])}


def _iso(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat()


def _updated_at(run: Run) -> int:
    ends = [attempts[-1].ended_at or 0 for attempts in run.steps.values()]
    return run.end.timestamp if run.end else max([run.openings[-1].timestamp, *ends])
