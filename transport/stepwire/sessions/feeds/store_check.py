"""Making sure that the processes which share a ledger reach relays that share a store.

A store's id is the first message of a channel that no client can open. Each process keeps a note in
the ledger of the id that it finds. Notes lapse, so a store that is no longer used is no obstacle.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from uuid import uuid4

import orjson

from stepwire.channel.link import Link
from stepwire.errors import ConfigurationError, ShownError, StepwireError
from stepwire.ledger import Ledger
from stepwire.wire.identity import LEDGER_PREFIX
from stepwire.wire.message import Message

log = logging.getLogger(__name__)

_CHANNEL = f"{LEDGER_PREFIX}store"
_MARK = "stepwire-store"
_NOTE = "store:"
_WAIT = 2.0
_INTERVAL = 10.0
_LEASE = 30.0


class SplitStores(ConfigurationError, ShownError):
    """Two stores are in use. A note says by whom, since callers may see the message."""

    def __init__(self, evidence: str) -> None:
        super().__init__(
            "The relays of this deployment do not share a store, so each has only some of the "
            "messages. Run one replica, or give them all the same PostgreSQL database, "
            "in STEPWIRE_LEDGER and any --store."
        )
        self.add_note(evidence)


class SplitFinding:
    """Whether stores were found to be split. It logs each change."""

    def __init__(self) -> None:
        self._refusal: SplitStores | None = None

    def record(self, evidence: str | None) -> None:
        if evidence and not self._refusal:
            self._refusal = SplitStores(evidence)
            log.error("%s %s", self._refusal, evidence)
        elif self._refusal and not evidence:
            self._refusal = None
            log.warning("Only one store is in use again.")

    def require(self) -> None:
        if self._refusal:
            raise self._refusal.with_traceback(None)


class StoreCheck:
    """Compares the store behind a process's relay with those behind the other processes'."""

    def __init__(self, ledger: Ledger, link: Callable[[], Awaitable[Link]]) -> None:
        self.store_id: str | None = None
        self._metadata = ledger.metadata
        self._link = link
        self._note = _NOTE + uuid4().hex
        self._noted_at = self._changed_at = self._split_until = 0.0
        self._finding = SplitFinding()
        self._checking: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None

    async def start(self, *, wait: bool) -> None:
        """From now on, check at intervals. With `wait`, check at once too."""
        self._watching = self._watching or asyncio.create_task(self._watch())
        if wait:
            await self._check()

    async def require(self) -> None:
        """Once started, check afresh and raise `SplitStores`. An outage leaves the last verdict."""
        if self._watching:
            await self._check()
        self._finding.require()

    async def close(self) -> None:
        if tasks := [task for task in (self._watching, self._checking) if task]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if self._noted_at:
            self._noted_at = 0
            with suppress(StepwireError, TimeoutError):  # it lapses by itself
                await asyncio.wait_for(self._metadata.delete(self._note), _WAIT)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            await self._check()

    async def _check(self) -> None:
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._compare())
        await asyncio.wait([self._checking], timeout=_WAIT)

    async def _compare(self) -> None:
        with suppress(StepwireError):  # other checks report an outage
            if await self._identify():
                await self._renew_note()
            evidence = await self._other_store()
            if time.time() < self._split_until:
                evidence = "The relay's address leads to more than one store."
            self._finding.record(evidence)

    async def _identify(self) -> bool:
        """Learn the store's id. Behind a balancer, the two calls may reach different relays."""
        link = await self._link()
        mark = Message(name=_MARK, data=uuid4().hex)
        [serial] = await link.publish(_CHANNEL, [mark], batch_id=_MARK)
        marks = [message async for message in link.history(_CHANNEL)]
        if not marks or serial not in (each.serial for each in marks):
            if serial:  # the imitation of hosted Ably may give none
                self._split_until = time.time() + _LEASE
            return False
        if self.store_id not in (None, marks[-1].data):
            self._changed_at, self._noted_at = time.time(), 0
        self.store_id = marks[-1].data
        return True

    async def _renew_note(self) -> None:
        if (now := time.time()) - self._noted_at > _INTERVAL / 2:
            note = orjson.dumps([self.store_id, now, socket.gethostname()])
            await self._metadata.put(self._note, note.decode())
            self._noted_at = now

    async def _other_store(self) -> str | None:
        evidence = None
        for kind, note in (await self._metadata.starting_with(_NOTE)).items():
            store_id, noted_at, host = orjson.loads(note)
            if abs(time.time() - noted_at) > _LEASE:
                await self._metadata.delete(kind)
            # If the store was replaced under us, it was under the authors of earlier notes too.
            elif self.store_id not in (None, store_id) and noted_at > self._changed_at:
                evidence = f"A process on {host} has this ledger, and another store."
        return evidence
