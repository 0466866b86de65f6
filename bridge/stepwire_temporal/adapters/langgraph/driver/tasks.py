"""A task's tool calls: who asked what, who ran which subgraph, and so whose turn it is."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from stepwire_temporal.adapters.langgraph.driver.plain import plain

_INSIDE = "/"
"""Joins the key of a tool call to that of one that it makes."""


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

    def drop_what_misled(self) -> None:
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
