"""LangGraph's in-memory saver, with its contents mirrored as opaque records."""

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver

from stepwire_temporal.langgraph.driver.protocol import Changes

Path = tuple[Any, ...]

_INTERRUPT = "__interrupt__"
# How many levels of dictionary each of the saver's tables has above its entries.
_DEPTHS = {"storage": 3, "writes": 2, "blobs": 1, "transcripts": 1, "transcript_entries": 2}


class RecordSaver(InMemorySaver):
    """Starts from the records that earlier savers gave as their `changes`."""

    def __init__(self, records: Mapping[str, str]) -> None:
        super().__init__()
        for record in records.values():
            (table, *parents, last), entry = _decode(json.loads(record))
            level = getattr(self, table)
            for key in parents:
                level = level[key] if table == "storage" else level.setdefault(key, {})
            level[last] = entry
        self._mirrored = dict(self._entries())
        self._versions: dict[str, Mapping[str, Any]] = {}

    def changes(self) -> Changes:
        """What has changed since the last call."""
        entries, mirrored = dict(self._entries()), self._mirrored
        changes: Changes = {_key(path): None for path in mirrored.keys() - entries.keys()}
        for path, entry in entries.items():
            if path not in mirrored or mirrored[path] is not entry:
                changes[_key(path)] = json.dumps([path, entry], default=_encode_bytes)
        # In place, since LangGraph may work on a shallow copy of its saver.
        mirrored.clear()
        mirrored.update(entries)
        return changes

    def forget_before(self, thread_id: str, namespace: str, checkpoint_id: str) -> None:
        """Drop whatever is not needed to carry on from a checkpoint that was just put."""
        namespaces = self.storage[thread_id]
        if not namespace:  # every task has finished, and with it any subgraph that it ran
            for finished in [name for name in list(namespaces) if ":" in name]:
                del namespaces[finished]
        checkpoints = namespaces[namespace]
        kept, versions = self._needed(checkpoints, checkpoint_id)
        for old in checkpoints.keys() - kept:
            del checkpoints[old]
            self._versions.pop(old, None)

        def is_stale(key: Path, is_needed: bool) -> bool:
            is_own = key[1] == namespace
            return key[0] == thread_id and (not is_needed if is_own else key[1] not in namespaces)

        tables: list[tuple[dict[Any, Any], Any]] = [
            (self.writes, lambda key: key[2] in kept),
            (self.blobs, lambda key: key[2:] in versions),
            (self.transcripts, bool),
            (self.transcript_entries, bool),
        ]
        for table, needs in tables:
            for key in [key for key in list(table) if is_stale(key, needs(key))]:
                del table[key]

    def forget_subgraphs(self, thread_id: str, task_id: str) -> None:
        """Drop the checkpoints of the subgraphs that a task has run, so that they start anew."""
        namespaces = self.storage[thread_id]
        for namespace in [name for name in list(namespaces) if task_id in name]:
            del namespaces[namespace]
        tables: list[dict[Any, Any]] = [self.writes, self.blobs, self.transcripts]
        for table in [*tables, self.transcript_entries]:
            for key in [key for key in list(table) if task_id in key[1]]:
                del table[key]

    def fingerprint(self, interrupt_id: str) -> str:
        """Names the tasks, in the graph and its subgraphs, that are waiting on an interrupt."""
        waiting = sorted(
            (*checkpoint, task_id)
            for checkpoint, writes in self.writes.items()
            for task_id, channel, value, _ in writes.values()
            if channel == _INTERRUPT
            and any(raised.id == interrupt_id for raised in self.serde.loads_typed(value))
        )
        return _key(tuple(waiting))

    def _needed(self, checkpoints: Mapping[str, Any], latest: str) -> tuple[set[str], set[Path]]:
        """Checkpoint ids and channel versions. A `DeltaChannel` is rebuilt from its ancestors."""
        metadata = self.serde.loads_typed(checkpoints[latest][1])
        deltas = metadata.get("counters_since_delta_snapshot") or {}
        kept, versions = {latest}, set(self._versions_at(checkpoints, latest).items())
        ancestor = checkpoints[latest][2]
        for _ in range(max((steps for _, steps in deltas.values()), default=0)):
            if ancestor not in checkpoints:
                break
            kept.add(ancestor)
            older = self._versions_at(checkpoints, ancestor)
            versions.update((channel, older.get(channel)) for channel in deltas)
            ancestor = checkpoints[ancestor][2]
        return kept, set(versions)

    def _versions_at(self, checkpoints: Mapping[str, Any], checkpoint_id: str) -> Mapping[str, Any]:
        if checkpoint_id not in self._versions:
            checkpoint = self.serde.loads_typed(checkpoints[checkpoint_id][0])
            self._versions[checkpoint_id] = checkpoint["channel_versions"]
        return self._versions[checkpoint_id]

    def _entries(self) -> Iterator[tuple[Path, Any]]:
        for table, depth in _DEPTHS.items():
            yield from _flatten(getattr(self, table), (table,), depth)


def _flatten(level: dict[Any, Any], path: Path, depth: int) -> Iterator[tuple[Path, Any]]:
    for key, value in list(level.items()):  # a read from another thread may add an empty level
        if depth == 1:
            yield (*path, key), value
        else:
            yield from _flatten(value, (*path, key), depth - 1)


def _key(path: Path) -> str:
    # Hashed, because keys are stored in the clear and a path holds the graph's own names.
    return hashlib.sha256(json.dumps(path).encode()).hexdigest()[:32]


def _encode_bytes(value: bytes) -> dict[str, str]:
    return {"base64": b64encode(value).decode()}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    return b64decode(value["base64"]) if isinstance(value, dict) else value
