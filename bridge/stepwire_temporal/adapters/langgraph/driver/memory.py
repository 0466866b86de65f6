"""A LangGraph store whose writes are kept with the thread's checkpoints."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from operator import itemgetter
from pathlib import PurePath
from typing import Any
from uuid import UUID

from langgraph.store.base import BaseStore, GetOp, Item, Op, PutOp, Result

from stepwire import InvalidInput
from stepwire_temporal.adapters.langgraph.driver.protocol import MEMORY_PREFIX, Changes, plain


def is_memory(record_key: str) -> bool:
    return record_key.startswith(MEMORY_PREFIX)


class ThreadMemory(BaseStore):
    """A store that records each write to `inner`, which has what the graph's module put in it."""

    def __init__(self, inner: BaseStore) -> None:
        self.supports_ttl, self.ttl_config = inner.supports_ttl, inner.ttl_config
        self._inner = inner
        self._unsaved: Changes = {}

    async def restore(self, records: Mapping[str, str]) -> None:
        """Put the saved items back, in their order and with their times."""
        loaded = (json.loads(record) for key, record in records.items() if is_memory(key))
        saved = sorted(loaded, key=itemgetter(0))
        puts = [PutOp(tuple(namespace), *rest) for _, namespace, *rest in saved]
        await self._inner.abatch(puts)
        self._unsaved.clear()
        items = await self._inner.abatch([GetOp(put.namespace, put.key) for put in puts])
        for (written_ns, *_), item in zip(saved, items, strict=True):
            if isinstance(item, Item):
                item.created_at = item.updated_at = datetime.fromtimestamp(written_ns / 1e9, UTC)

    def changes(self) -> Changes:
        """What was written since the last call."""
        return {key: self._unsaved.pop(key) for key in list(self._unsaved)}

    def keep_direct_writes(self) -> None:
        """Also keep what code writes to `inner` itself. Only a guest may: it serves one thread."""
        _intercept(self._inner, self._records_of, self._unsaved.update)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        records = self._records_of(ops := list(ops))
        results = self._inner.batch(ops)
        self._unsaved.update(records)
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        records = self._records_of(ops := list(ops))
        results = await self._inner.abatch(ops)
        self._unsaved.update(records)
        return results

    def _records_of(self, ops: list[Op]) -> Changes:
        # A deletion is a record too, since the module may put the item back at its next import.
        records: Changes = {}
        for put in (op for op in ops if isinstance(op, PutOp)):
            digest = hashlib.sha256(json.dumps([put.namespace, put.key]).encode()).hexdigest()
            record = json.dumps([time.time_ns(), *put], default=_as_json)
            records[MEMORY_PREFIX + digest[:32]] = record
        return records


def refuse_writes(store: BaseStore, subgraph: str) -> None:
    """Make writes to a subgraph's own store fail, where nothing would keep them."""

    def refuse(ops: list[Op]) -> Changes:
        if any(isinstance(op, PutOp) for op in ops):
            raise InvalidInput(
                f"In the sandbox, a write to the own store of the subgraph {subgraph!r} would be "
                "lost. Write to get_store(), or compile the outermost graph with that store."
            )
        return {}

    _intercept(store, refuse, lambda _: None)


def _intercept(
    store: BaseStore, before: Callable[[list[Op]], Changes], after: Callable[[Changes], None]
) -> None:
    """Every method of a store goes through these two. A store may have slots, hence a subclass."""
    base = type(store)

    def batch(self: BaseStore, ops: Iterable[Op]) -> list[Result]:
        records = before(ops := list(ops))
        results = base.batch(self, ops)
        after(records)
        return results

    async def abatch(self: BaseStore, ops: Iterable[Op]) -> list[Result]:
        records = before(ops := list(ops))
        results = await base.abatch(self, ops)
        after(records)
        return results

    members = {"__slots__": (), "batch": batch, "abatch": abatch}
    store.__class__ = type(base.__name__, (base,), members)


def _as_json(value: Any) -> Any:
    """For what JSON has no form of its own, but a usual one."""
    is_usual = isinstance(value, Enum | UUID | Decimal | PurePath | Mapping | set | frozenset)
    has_method = hasattr(value, "model_dump") or hasattr(value, "isoformat")
    if is_usual or has_method or is_dataclass(value):
        return plain(value)
    raise InvalidInput(f"A thread's store holds JSON, and cannot keep a {type(value).__name__}.")
