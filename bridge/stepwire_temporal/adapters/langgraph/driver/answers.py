"""Keeps each answer, and each subgraph's checkpoints, with the tool call that they belong to.

LangGraph hands out both by position within a task, and the tools of one task run in any order.
So a task's record says who asked what. When the task runs again, `ordering` holds its tools to
that order. If something is about to reach the wrong tool all the same, the task is stopped, and
runs again without it.
"""

import hashlib
import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from stepwire_temporal.adapters.langgraph.driver.protocol import Answer, Changes, plain

_INSIDE = "/"
"""Joins the key of a tool call to that of one that it makes."""

_PREFIX = "task-"


@dataclass
class TaskRecord:
    """What is saved of an unfinished task. Calls are named by key, and the node itself by ""."""

    answers: list[tuple[str, Any]] = field(default_factory=list)
    """Each with the call that asked for it."""
    question: tuple[str, str] | None = None
    """The id of the latest interrupt, and the call that raised it."""
    invocation: str = ""
    """The last one that asked or answered `question`. Only a later one can bring its answer."""
    keys: dict[str, str] = field(default_factory=dict)
    """By a call's name, arguments and id, which alone tells two equal calls apart."""
    earlier: list[str] = field(default_factory=list)
    """The tools that had ended before a call that asked began. It may depend on them."""
    subgraphs: dict[str, tuple[str, int]] = field(default_factory=dict)
    """By position in the task: the call that ran it, and as which of that call's children."""
    leads: dict[str, int] = field(default_factory=dict)
    """For a call that asked, the child that was its last subgraph before its first question."""


@dataclass(eq=False)
class Call:
    """One run of a tool."""

    task: "Task"
    key: str
    name: str
    parent: "Call | None"
    follows: int
    """How many of its task's calls had ended when it began."""
    children: int = 0
    ended: bool = False

    @property
    def outermost(self) -> "Call":
        return self.parent.outermost if self.parent else self


class Halted(GraphInterrupt):
    """Ends a tool whose task cannot go on."""

    def __repr__(self) -> str:
        return "Halted()"  # LangChain logs it, and a question is private


class Task:
    """One run of a task."""

    def __init__(self, record: TaskRecord, is_recorded: bool) -> None:
        self.record = record
        self.is_recorded = is_recorded
        self.calls: dict[str, Call] = {}
        self.ended: list[Call] = []
        self.input: Any = None
        self.opened: set[str] = set()
        self.answers_read = 0
        self.halt: Sequence[Interrupt] | None = None
        """What its waiting tools must raise. If that is nothing, the task has to run again."""
        self.has_foreign_subgraph = False

    def begin(self, name: str, arguments: Any, call_id: str | None, parent: Call | None) -> Call:
        asked = json.dumps([name, plain(arguments)], sort_keys=True)
        digest = hashlib.sha256(asked.encode()).hexdigest()[:16]
        key = self._key(parent.key + _INSIDE + digest if parent else digest, call_id)
        self.calls[key] = Call(self, key, name, parent, len(self.ended))
        return self.calls[key]

    def _key(self, stem: str, call_id: str | None) -> str:
        keys = self.record.keys
        if (known := keys.get(f"{stem} {call_id}")) and known not in self.calls:
            return known
        free = (key for n in count() if (key := f"{stem}.{n}") not in self.calls)
        key = next(free)
        # An id from the task's input is the same in each run. One that the task made up is not.
        if call_id and key in keys.values() and call_id in repr(self.input):
            key = next(key for key in free if key not in keys.values())
        if call_id:
            keys[f"{stem} {call_id}"] = key
        return key

    def has_turn(self, call: Call) -> bool:
        """Whether the calls beside it whose answers come before its own have ended."""
        prefix = call.parent.key + _INSIDE if call.parent else ""
        askers = [
            prefix + asker.removeprefix(prefix).partition(_INSIDE)[0]
            for asker, _ in self.record.answers
            if asker and asker.startswith(prefix)
        ]
        if call.key in askers:
            askers = askers[: askers.index(call.key)]
        elif call.key in self.record.earlier or call.name in self.record.earlier:
            return True
        return all(key in self.calls and self.calls[key].ended for key in askers)

    def lead(self, call: Call) -> int:
        """The child after which a call waits for its turn. Other subgraphs may wait for its own."""
        return self.record.leads.get(call.key, self.last_subgraph(call))

    def last_subgraph(self, call: Call) -> int:
        return max((n for key, n in self.record.subgraphs.values() if key == call.key), default=0)

    def may_begin_child(self, call: Call, child: int) -> bool:
        """Whether the subgraphs that must open before this child, which may be one, have."""
        order = sorted(self.record.subgraphs.items(), key=lambda entry: int(entry[0]))
        owners = [(key, n) for _, (key, n) in order]
        if (call.key, child) in owners:
            order = order[: owners.index((call.key, child))]
        elif child < self.last_subgraph(call):
            return True
        return all(position in self.opened or key == call.key for position, (key, _) in order)

    def drop_misplaced(self) -> None:
        """Leave out the answers that nobody came for, or else the rest. Those are asked again."""
        record, read = self.record, self.answers_read
        if self.has_foreign_subgraph:
            record.subgraphs, record.leads = {}, {}
        elif not self.is_recorded:
            record.answers = []
        elif read < len(record.answers):
            absent = record.answers[read][0]
            rest = [answer for answer in record.answers[read:] if answer[0] != absent]
            record.answers = record.answers[:read] + rest


def is_task_record(record_key: str) -> bool:
    return record_key.startswith(_PREFIX)


class _Delivery(list[Any]):
    """A task's answers, as the saver gives them to LangGraph. It checks who takes each."""

    def __init__(self, values: Iterable[Any], check: Callable[[int, Any], None]) -> None:
        super().__init__(values)
        self._check = check

    def __getitem__(self, index: Any) -> Any:
        value = super().__getitem__(index)
        if isinstance(index, int):
            self._check(index, value)
        return value


class Answers:
    """The unfinished tasks of one attempt. Hold `lock` to use a `Task`: tools run in threads."""

    def __init__(self, records: Mapping[str, str], invocation_id: str) -> None:
        self.lock = threading.RLock()
        self.current_call: Callable[[], Call | None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None
        self._invocation_id = invocation_id
        self._tasks = {
            key.removeprefix(_PREFIX): Task(TaskRecord(**json.loads(record)), is_recorded=True)
            for key, record in records.items()
            if is_task_record(key)
        }
        self._saved = set(self._tasks)
        self._unsaved: set[str] = set()
        self._raised: dict[int, tuple[Interrupt, str, Call | None]] = {}
        self._unplaced: list[Answer] = []
        self._has_withheld = False

    @property
    def has_records(self) -> bool:
        return any(task.is_recorded for task in self._tasks.values())

    def task(self, task_id: str) -> Task:
        with self.lock:
            if task_id not in self._tasks:
                self._tasks[task_id] = Task(TaskRecord(), is_recorded=False)
            return self._tasks[task_id]

    def take(self, answers: Iterable[Answer]) -> list[Answer]:
        """File each answer under the call that asked. Returns those whose task has no record."""
        asked = {t.record.question[0]: key for key, t in self._tasks.items() if t.record.question}
        for answer in answers:
            if (task_id := asked.get(answer["interrupt"]["id"])) is None:
                self._unplaced.append(answer)
                continue
            record = self._tasks[task_id].record
            if record.question and record.invocation != self._invocation_id:
                record.answers.append((record.question[1], answer["value"]))
                record.invocation = self._invocation_id
                self._unsaved.add(task_id)
        return list(self._unplaced)

    def for_task(self, task_id: str, stored: list[Any]) -> list[Any]:
        """The answers for a task's `interrupt` calls. `stored` is LangGraph's own list of them."""
        task = self.task(task_id)

        def check(index: int, value: Any) -> None:
            with self.lock:
                call, answers = self.current_call(), task.record.answers
                asker = call.key if call and call.task is task else ""
                if not (task.is_recorded or asker) and index == len(answers):
                    answers.append(("", plain(value)))
                if task.halt == () or index >= len(answers) or answers[index][0] != asker:
                    raise self._stop(task)
                task.answers_read = index + 1
                if not task.is_recorded:  # it is used, so it must not be placed again
                    self._unplaced = [each for each in self._unplaced if each["value"] != value]

        own = [deepcopy(value) for _, value in task.record.answers]
        return _Delivery(own if task.is_recorded else stored, check)

    def open_subgraph(self, task_id: str, position: str, has_checkpoint: bool) -> None:
        """Note which call opens a subgraph, and stop one that would carry on another's."""
        with self.lock:
            if (inner := self.current_call()) is None:
                return
            call, task = inner.outermost, inner.task
            if task.halt == ():
                raise Halted()
            if task is not self._tasks.get(task_id) or position in task.opened:
                return
            owner = task.record.subgraphs.get(position)
            tools = sum(other.parent is None for other in task.calls.values())
            if has_checkpoint and (owner[0] != call.key if owner else tools > 1):
                task.has_foreign_subgraph = True
                raise self._stop(task)
            task.record.subgraphs[position] = (call.key, call.children)
            task.opened.add(position)
            self._unsaved.add(task_id)
            self.on_change()

    def note_raised(self, error: GraphInterrupt, task_id: str, call: Call | None) -> None:
        """Note where an interrupt came from: the first of the runs that it passes through."""
        with self.lock:
            for interrupt in error.args[0]:
                self._raised.setdefault(id(interrupt), (interrupt, task_id, call))

    def note_asked(self, task_id: str, interrupts: Iterable[Interrupt]) -> None:
        """A task has ended on these. Of the questions that its tools raised, they alone show."""
        with self.lock:
            for interrupt in interrupts:
                _, origin, call = self._raised.get(id(interrupt), (None, None, None))
                if origin == task_id:
                    self._ask(task_id, interrupt, call)

    def prepare_rerun(self) -> list[str] | None:
        """If the graph must run again before it ends: the tasks whose subgraphs start anew."""
        with self.lock:
            stopped = {key: task for key, task in self._tasks.items() if task.halt == ()}
            for task in stopped.values():
                task.drop_misplaced()
            if stopped:
                self._has_withheld = True
            elif not (self._has_withheld and self._place_by_question()):
                return None
            self._unsaved.update(stopped)
            self._raised.clear()
            self._tasks = {
                key: Task(task.record, is_recorded=True)
                for key, task in self._tasks.items()
                if key in self._saved | self._unsaved
            }
            return [key for key, task in stopped.items() if task.has_foreign_subgraph]

    def changes(self, is_step_over: bool) -> Changes:
        """What has changed since the last call. A finished super-step needs no records."""
        with self.lock:
            changes: Changes
            if is_step_over:
                changes = {_PREFIX + key: None for key in self._saved}
                self._tasks, self._saved, self._raised, self._unplaced = {}, set(), {}, []
            else:
                changes = {
                    _PREFIX + key: json.dumps(asdict(self._tasks[key].record))
                    for key in self._unsaved
                }
                self._saved |= self._unsaved
            self._unsaved = set()
            return changes

    def _stop(self, task: Task) -> Halted:
        task.halt = ()
        self.on_change()
        return Halted()

    def _ask(self, task_id: str, interrupt: Interrupt, call: Call | None) -> None:
        task = self.task(task_id)
        record = task.record
        record.question = (interrupt.id, call.key if call else "")
        record.invocation = self._invocation_id
        if call:
            record.leads.setdefault(call.outermost.key, task.last_subgraph(call.outermost))
            # By name where that is enough, since arguments may differ from run to run.
            ended = task.ended[: call.follows]
            before = [each.key if each.name == call.name else each.name for each in ended]
            record.earlier = sorted({*record.earlier, *before})
        self._unsaved.add(task_id)

    def _place_by_question(self) -> bool:
        """Give each answer that came with no record to the one call that has asked for it again."""
        waiting, self._unplaced = self._unplaced, []
        fresh = [each for each in self._raised.values() if not self.task(each[1]).answers_read]
        has_placed = False
        for answer in waiting:
            asked = answer["interrupt"]
            matches = [each for each in fresh if plain(each[0].value) == asked["value"]]
            if sum(other["interrupt"]["value"] == asked["value"] for other in waiting) > 1:
                matches = [each for each in matches if each[0].id == asked["id"]]
            if len(matches) == 1:
                interrupt, task_id, call = matches[0]
                self._ask(task_id, interrupt, call)
                answers = self.task(task_id).record.answers
                answers.append((call.key if call else "", answer["value"]))
                has_placed = True
        return has_placed
