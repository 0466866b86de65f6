"""Finding replicas with a store of their own. With a ledger each, they share only Temporal."""

import asyncio
import re
import time
from contextlib import suppress

from temporalio.client import Client
from temporalio.service import RPCError

from stepwire.sessions.feeds.store_check import SplitFinding, StoreCheck
from stepwire_temporal.runs.apps import pollers_of

_MARK = " stepwire.store="
_MARKED = re.compile(f"(.*){re.escape(_MARK)}([0-9a-f]+)")
_INTERVAL = 30.0
_SILENCE = 75.0
"""Temporal lists a poller long after its end. One that runs polls at least once a minute."""


class ReplicaCheck:
    """Compares our store with those that the task queue's pollers name in their identities."""

    def __init__(self, temporal: Client, task_queue: str, store: StoreCheck) -> None:
        self._temporal = temporal
        self._task_queue = task_queue
        self._store = store
        self._first_id = store.store_id
        self._finding = SplitFinding()

    def marked(self, identity: str | None) -> str:
        """The identity for our worker."""
        identity = identity or self._temporal.identity
        return identity + _MARK + self._first_id if self._first_id else identity

    async def require(self) -> None:
        """Raise `SplitStores` while a worker with another store polls."""
        await self._compare()
        self._finding.require()

    async def watch(self) -> None:
        """Compare for ever, so that the log says it even where nothing asks `/readyz`."""
        while True:
            await self._compare()
            await asyncio.sleep(_INTERVAL)

    async def _compare(self) -> None:
        if not self._store.store_id:
            return
        with suppress(RPCError):  # other checks report an outage
            evidence = None
            for poller in await pollers_of(self._temporal, self._task_queue):
                mark = _MARKED.match(poller.identity)
                is_live = time.time() - poller.last_access_time.ToNanoseconds() / 1e9 < _SILENCE
                if mark and is_live and mark[2] not in (self._first_id, self._store.store_id):
                    evidence = (
                        f"The worker {mark[1]} has the task queue {self._task_queue!r}, and "
                        f"another store. If it has stopped, this clears within {_SILENCE:g} s."
                    )
            self._finding.record(evidence)
