"""The stored form of a thread's checkpoints: tables in memory, with one record for each row.

A record is the JSON of `[path, row]`. A typed value is `[type, {"base64": ...}]`, from LangGraph's
serializer. `place` stands for `thread, namespace`.

    ["storage", place, checkpoint]                    [typed checkpoint, typed metadata, parent]
    ["writes", [place, checkpoint], [task, index]]    [task, channel, typed value, task path]
    ["blobs", [place, channel, version]]              typed value
    ["transcripts", [place, transcript]]              [parent transcript, last shared seq] or null
    ["transcript_entries", [place, transcript], seq]  [message id, typed message]
"""

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from stepwire_temporal.adapters.langgraph.driver.protocol import Changes

Place = tuple[str, str]
"""A thread and a namespace."""
Key = tuple[Any, ...]

CHECKPOINTS, WRITES, BLOBS = "storage", "writes", "blobs"
TRANSCRIPTS, TRANSCRIPT_ENTRIES = "transcripts", "transcript_entries"


class Tables:
    """Rows by place, table and key. A key is what its path holds besides the table and place."""

    def __init__(self, records: Mapping[str, str]) -> None:
        self._rows: dict[Place, dict[str, dict[Key, Any]]] = {}
        self._changes: Changes = {}
        for record in records.values():
            (table, *rest), row = _decode(json.loads(record))
            thread, namespace, *key = rest if table == CHECKPOINTS else (*rest[0], *rest[1:])
            self._table((thread, namespace), table)[tuple(key)] = row

    def places(self) -> list[Place]:
        return list(self._rows)

    def rows(self, place: Place, table: str) -> dict[Key, Any]:
        """A copy, since another thread may write meanwhile."""
        return self._rows.get(place, {}).get(table, {}).copy()

    def get(self, place: Place, table: str, key: Key) -> Any:
        return self._rows.get(place, {}).get(table, {}).get(key)

    def put(self, place: Place, table: str, key: Key, row: Any) -> None:
        self._table(place, table)[key] = row
        path = _path(place, table, key)
        self._changes[digest(path)] = json.dumps([path, row], default=_encode_bytes)

    def delete(self, place: Place, table: str, key: Key) -> None:
        del self._rows[place][table][key]
        self._changes[digest(_path(place, table, key))] = None

    def delete_place(self, place: Place) -> None:
        for table, rows in self._rows.pop(place).items():
            self._changes.update(dict.fromkeys(digest(_path(place, table, key)) for key in rows))

    def changes(self) -> Changes:
        """What has changed since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _table(self, place: Place, table: str) -> dict[Key, Any]:
        return self._rows.setdefault(place, {}).setdefault(table, {})


def digest(value: Any) -> str:
    """A record's key is stored in the clear, and its path holds the graph's own names."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _path(place: Place, table: str, key: Key) -> Key:
    if table == CHECKPOINTS:
        return table, *place, *key
    if table in (WRITES, TRANSCRIPT_ENTRIES):
        return table, (*place, key[0]), key[1]
    return table, (*place, *key)


def _encode_bytes(value: bytes) -> dict[str, str]:
    return {"base64": b64encode(value).decode()}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    return b64decode(value["base64"]) if isinstance(value, dict) else value
