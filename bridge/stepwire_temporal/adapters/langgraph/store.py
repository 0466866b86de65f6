"""A thread's checkpoints in the ledger. They are filed by run, so a branch can start from any."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from stepwire import ConfigurationError, FencedState, SavedState
from stepwire_temporal.adapters.langgraph.driver.protocol import (
    MEMORY_PREFIX,
    Changes,
    Interrupt,
    State,
)

FORMAT = 2
"""2 added the records of unfinished tasks, which say who asked what."""

NAMESPACE = "graph"
_HEAD, _STATE, _RESULT, _STATEFUL = "head", "state", "result", "stateful"
_RECORDS_OF = "records."
"""With a run's id, the table of the driver's records that the run wrote."""
_THREAD = "thread"
"""In place of a run, for the items of a store that does not branch."""


@dataclass
class Head:
    """How far a run's graph has got. It is stored with every save."""

    run: str
    lineage: list[str] = field(default_factory=list)
    """The runs whose records add up to its checkpoint, oldest first."""
    serial: str = ""
    """The graph's state has taken in what the run showed up to here."""
    last_step: str | None = None
    """The step of the task that was saved last, which its worker may not have lived to end."""
    rested_in: str | None = None
    """The invocation in which the graph last finished or was interrupted."""
    interrupts: list[Interrupt] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    """The keys of its state that are not the graph's output."""
    by_guest: bool = False
    """LangGraph revives objects from records, so only a guest may load those that one wrote."""
    format: int = FORMAT


async def read_heads(saved: SavedState) -> dict[str, Head]:
    """Each run's head, oldest first."""
    stored = (await saved.read(_HEAD)).values()
    if newer := [head["format"] for head in stored if head["format"] > FORMAT]:
        raise ConfigurationError(
            f"This thread's checkpoints have format {newer[0]}, and this stepwire reads up to "
            f"format {FORMAT}. Upgrade stepwire."
        )
    return {head["run"]: Head(**head) for head in stored}


async def read_state(saved: SavedState, head: Head | None) -> State | None:
    return await saved.get(_STATE, head.run) if head else None


async def read_result(saved: SavedState, run: str) -> dict[str, Any] | None:
    result: dict[str, Any] | None = await saved.get(_RESULT, run)
    return result


async def read_stateful(saved: SavedState) -> set[str]:
    """The runs whose state ever held more than messages, so that the log cannot rebuild it."""
    return {run for _, run in await saved.read(_STATEFUL)}


def _is_only_messages(values: Any) -> bool:
    return isinstance(values, dict) and all(
        key == "messages" or value in (None, "", [], {}) for key, value in values.items()
    )


class Checkpoints:
    """A thread's checkpoints, as one attempt loads and changes them."""

    def __init__(self, state: FencedState, keep_history: bool) -> None:
        self.state = state
        self.keep_history = keep_history
        self._filed_under: dict[str, str] = {}
        self._unsaved: dict[tuple[str, str], Any] = {}

    async def load(self, run: str, base: Head | None, outdated: list[Head]) -> dict[str, str]:
        """The records for `run` to start from: those of `base`, which may be its own head.

        The first save drops the `outdated` heads.
        """
        is_own = base is not None and base.run == run
        lineage = base.lineage if base else []
        self.head = replace(base) if base and is_own else Head(run, lineage)
        abandoned = {other for head in outdated for other in head.lineage} - set(lineage)
        self._unsaved = {(kind, head.run): None for head in outdated for kind in (_HEAD, _STATE)}
        tables = [_RECORDS_OF + each for each in (_THREAD, *lineage, *abandoned)]
        stored = await self.state.read(*tables)
        loaded = {}
        for table, key in sorted(stored, key=lambda address: tables.index(address[0])):
            if (filed_under := table.removeprefix(_RECORDS_OF)) in abandoned:
                self._unsaved[table, key] = None
            else:
                loaded[key], self._filed_under[key] = stored[table, key], filed_under
        return loaded

    def add(self, changes: Changes, state: State | None = None) -> None:
        """Take changes in, for the next `save`."""
        run = self.head.run
        for key, value in changes.items():
            old = self._filed_under.pop(key, None)
            if old == run or (old and not self.keep_history):
                self._unsaved[_RECORDS_OF + old, key] = None
            if value is not None:
                home = _THREAD if key.startswith(MEMORY_PREFIX) and not self.keep_history else run
                self._unsaved[_RECORDS_OF + home, key] = value
                self._filed_under[key] = home
        if state:
            self._unsaved[_STATE, run], self.head.hidden = state, state["hidden"]
            if not _is_only_messages(state["values"]):
                self._unsaved[_STATEFUL, run] = True

    def add_result(self, values: Any) -> None:
        """Keep the final values past any pruning, less their messages, which the log has."""
        if isinstance(values, dict) and isinstance(values.get("messages"), list):
            values = values | {"messages": []}
        self._unsaved[_RESULT, self.head.run] = {"values": values}

    async def save(self) -> None:
        head, in_use = self.head, set(self._filed_under.values())
        head.format = FORMAT
        head.lineage = [run for run in dict.fromkeys([*head.lineage, head.run]) if run in in_use]
        changes, self._unsaved = self._unsaved | {(_HEAD, head.run): asdict(head)}, {}
        await self.state.save(changes)
