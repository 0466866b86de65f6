"""Callbacks that follow each task's tool calls, and hold them to the order in its record."""

import asyncio
import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt

from stepwire_temporal.adapters.langgraph.driver.answers import Answers, Call, Halted
from stepwire_temporal.adapters.langgraph.driver.internals import tasks_in

MAX_IDLE_SECONDS = 5.0
"""How long tools wait for one that has not begun, while none runs. `Answers` guards the rest."""


@dataclass
class _Run:
    """A chain or a tool, with the innermost call of its task that it is, or is part of."""

    task_id: str
    call: Call | None
    is_tool: bool
    child: int = 0
    """Which child it is of an outermost call, counting from 1."""


@dataclass(eq=False)
class _Wait:
    call: Call
    is_over: Callable[[], bool]
    has_expired: bool = False


class ToolOrder(BaseCallbackHandler):
    """A callback that follows runs. `handlers` adds two that wait, if there is an order to keep."""

    run_inline = True

    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._runs: dict[UUID, _Run] = {}
        self._waits: dict[tuple[UUID, bool], _Wait] = {}
        self._blocked: set[_Wait] = set()
        self._changed: futures.Future[None] = futures.Future()
        self._is_closed = False
        answers.current_call, answers.on_change = self._current_call, self.notify

    def handlers(self) -> list[BaseCallbackHandler]:
        return [self, _AsyncDelay(self), _SyncDelay(self)] if self._answers.has_records else [self]

    def close(self) -> None:
        self._is_closed = True
        self.notify()

    def notify(self) -> None:
        with self._answers.lock:
            changed, self._changed = self._changed, futures.Future()
        changed.set_result(None)

    def on_chain_start(self, serialized: Any, inputs: Any, **details: Any) -> None:
        self.begin(None, details)
        if tasks := tasks_in(details):
            task = self._answers.task(tasks[-1][1])
            task.input = inputs if task.input is None else task.input

    def on_chain_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._runs.pop(run_id, None)

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **details: Any) -> None:
        self.begin((serialized, input_str), details)

    def on_tool_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._end_call(run_id, None)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._note_error(run_id, error)
        self._end_call(run_id, error)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._note_error(run_id, error)
        self._runs.pop(run_id, None)

    def begin(self, tool: tuple[dict[str, Any], str] | None, details: dict[str, Any]) -> None:
        """Take a run in. Handlers are called in any order, so each does this first."""
        run_id, tasks = details["run_id"], tasks_in(details)
        with self._answers.lock:
            if run_id in self._runs or not tasks:
                return
            task_id, parent = tasks[-1][1], self._runs.get(details.get("parent_run_id") or run_id)
            outer = parent.call if parent and parent.task_id == task_id else None
            run = self._runs[run_id] = _Run(task_id, outer, is_tool=tool is not None)
            if outer and not outer.parent and parent and parent.is_tool:
                outer.children = run.child = outer.children + 1
            if tool:
                name, arguments = tool[0].get("name") or "", details.get("inputs") or tool[1]
                task = outer.task if outer else self._answers.task(task_id)
                run.call = task.begin(name, arguments, details.get("tool_call_id"), outer)
            self._plan_waits(run_id, run)

    def blocking(self, run_id: UUID, at_end: bool) -> "tuple[_Wait, futures.Future[None]] | None":
        """What a run still waits for at its start or its end, and when to ask again."""
        with self._answers.lock:
            if (wait := self._waits.get((run_id, at_end))) is None:
                return None
            is_ended = self._is_closed or wait.call.task.halt is not None
            if is_ended or wait.has_expired or wait.is_over():
                self._blocked.discard(wait)
                return None
            self._blocked.add(wait)
            return wait, self._changed

    def expire_if_idle(self, wait: _Wait) -> None:
        """End a wait if no call runs. The awaited one may never come: a node can change paths."""
        with self._answers.lock:
            waiting = [
                other.call.key for other in self._blocked if other.call.task is wait.call.task
            ]
            wait.has_expired = all(
                call.ended or any(key.startswith(call.key) for key in waiting)
                for call in wait.call.task.calls.values()
            )

    def check(self, run_id: UUID, at_end: bool) -> None:
        if wait := self._waits.pop((run_id, at_end), None):
            self._blocked.discard(wait)
            if self._is_closed or wait.call.task.halt is not None:
                raise Halted(wait.call.task.halt or ())

    def _plan_waits(self, run_id: UUID, run: _Run) -> None:
        if (call := run.call) is None or not call.task.is_recorded:
            return
        task, outermost = call.task, call.outermost
        takes_turn = run.is_tool and not task.lead(call)

        def may_begin() -> bool:
            in_order = not run.child or task.may_begin_child(outermost, run.child)
            return in_order and (not takes_turn or task.has_turn(call))

        if takes_turn or run.child:
            self._waits[run_id, False] = _Wait(call, may_begin)
        if run.child and run.child == task.lead(outermost):
            self._waits[run_id, True] = _Wait(outermost, lambda: task.has_turn(outermost))

    def _note_error(self, run_id: UUID, error: BaseException) -> None:
        if isinstance(error, GraphInterrupt) and (run := self._runs.get(run_id)):
            self._answers.note_raised(error, run.task_id, run.call)

    def _end_call(self, run_id: UUID, error: BaseException | None) -> None:
        with self._answers.lock:
            if (run := self._runs.pop(run_id, None)) and (call := run.call):
                call.ended, task = True, call.task
                if not isinstance(error, GraphInterrupt):  # or it left nothing to depend on
                    task.ended.append(call)
                # Its next question must be the one that shows, so that its answers stay together.
                has_answers = any(asker == call.key for asker, _ in task.record.answers)
                if isinstance(error, GraphInterrupt) and has_answers and task.halt is None:
                    task.halt = error.args[0]
        self.notify()

    def _current_call(self) -> Call | None:
        try:
            run_id = getattr(get_config().get("callbacks"), "parent_run_id", None)
        except RuntimeError:  # outside any run
            return None
        run = self._runs.get(run_id) if run_id else None
        return run.call if run else None


class _AsyncDelay(BaseCallbackHandler):
    """A callback that delays an async run with no thread. Being inline, it precedes the other."""

    run_inline = True

    def __init__(self, order: ToolOrder) -> None:
        self._order = order

    async def on_chain_start(self, *_: Any, **details: Any) -> None:
        self._order.begin(None, details)
        await self._wait(details["run_id"], at_end=False)

    async def on_tool_start(
        self, serialized: dict[str, Any], input_str: str, **details: Any
    ) -> None:
        self._order.begin((serialized, input_str), details)
        await self._wait(details["run_id"], at_end=False)

    async def on_chain_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        await self._wait(run_id, at_end=True)

    on_tool_end = on_chain_end

    async def _wait(self, run_id: UUID, at_end: bool) -> None:
        while blocked := self._order.blocking(run_id, at_end):
            wait, changed = blocked
            done, _ = await asyncio.wait([asyncio.wrap_future(changed)], timeout=MAX_IDLE_SECONDS)
            if not done:
                self._order.expire_if_idle(wait)


class _SyncDelay(BaseCallbackHandler):
    """A callback that delays a run in a thread, and ends any run whose task has stopped."""

    raise_error = True
    ignore_llm = ignore_chat_model = True

    def __init__(self, order: ToolOrder) -> None:
        self._order = order
        self._loop_thread = threading.current_thread()

    def on_chain_start(self, *_: Any, **details: Any) -> None:
        self._order.begin(None, details)
        self._wait(details["run_id"], at_end=False)

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **details: Any) -> None:
        self._order.begin((serialized, input_str), details)
        self._wait(details["run_id"], at_end=False)

    def on_chain_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._wait(run_id, at_end=True)

    on_tool_end = on_chain_end

    def _wait(self, run_id: UUID, at_end: bool) -> None:
        can_wait = threading.current_thread() is not self._loop_thread
        while can_wait and (blocked := self._order.blocking(run_id, at_end)):
            wait, changed = blocked
            if not futures.wait([changed], MAX_IDLE_SECONDS).done:
                self._order.expire_if_idle(wait)
        self._order.check(run_id, at_end)
