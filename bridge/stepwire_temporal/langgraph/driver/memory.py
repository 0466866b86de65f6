"""A LangGraph store whose writes are kept with the thread's checkpoints."""

import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from operator import itemgetter

from langgraph.store.base import BaseStore, GetOp, Item, Op, PutOp, Result

from stepwire_temporal.langgraph.driver.plain import plain
from stepwire_temporal.langgraph.driver.protocol import MEMORY_PREFIX, Changes


def is_memory(record_key: str) -> bool:
    return record_key.startswith(MEMORY_PREFIX)


class ThreadMemory(BaseStore):
    """Reads and searches are left to `inner`, which has whatever the graph's module put in it."""

    def __init__(self, inner: BaseStore) -> None:
        self.supports_ttl, self.ttl_config = inner.supports_ttl, inner.ttl_config
        self._inner = inner
        self._unsaved: Changes = {}

    async def recall(self, records: Mapping[str, str]) -> None:
        """Put the saved items back, in their order and with their times."""
        loaded = (json.loads(record) for key, record in records.items() if is_memory(key))
        saved = sorted(loaded, key=itemgetter(0))
        puts = [PutOp(tuple(namespace), *rest) for _, namespace, *rest in saved]
        await self._inner.abatch(puts)
        items = await self._inner.abatch([GetOp(put.namespace, put.key) for put in puts])
        for (written_ns, *_), item in zip(saved, items, strict=True):
            if isinstance(item, Item):
                item.created_at = item.updated_at = datetime.fromtimestamp(written_ns / 1e9, UTC)

    def changes(self) -> Changes:
        """What was written since the last call."""
        return {key: self._unsaved.pop(key) for key in list(self._unsaved)}

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        results = self._inner.batch(ops := list(ops))
        self._note(ops)
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        results = await self._inner.abatch(ops := list(ops))
        self._note(ops)
        return results

    def _note(self, ops: list[Op]) -> None:
        # A deletion is a record too, since the module may put the item back at its next import.
        for put in (op for op in ops if isinstance(op, PutOp)):
            digest = hashlib.sha256(json.dumps([put.namespace, put.key]).encode()).hexdigest()
            self._unsaved[MEMORY_PREFIX + digest[:32]] = json.dumps([time.time_ns(), *plain(put)])
