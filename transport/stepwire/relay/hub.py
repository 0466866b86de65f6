"""What the connections and routes of one relay share: its store, channels, limits and metrics."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from stepwire.channel.link import LIMIT_CODE
from stepwire.encryption import Keyring
from stepwire.limits import Limits
from stepwire.relay import hosted, limits
from stepwire.relay.appends import AgentAppend
from stepwire.relay.auth import Authenticator
from stepwire.relay.callers import Callers
from stepwire.relay.channel import Channel
from stepwire.relay.failure_log import FailureLog
from stepwire.relay.protocol import Rejection
from stepwire.relay.records import Clock, Publish, position_at
from stepwire.relay.retention import StoreScrubber
from stepwire.relay.stores import encrypted, open_store
from stepwire.wire.identity import LEDGER_PREFIX

_PREFIX = "stepwire_relay_"

NOT_RUNNING = "The relay is shutting down, or its lifespan has not begun."
_CHANGE_RIGHTS = [
    f"message-{verb}-{whose}" for verb in ("update", "delete") for whose in ("own", "any")
]
_MAX_EXPIRY_PAUSE_S = 600.0


class Metrics:
    """What `/metrics` reports. Each relay has its own registry, so several can share a process."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.connections = Gauge(_PREFIX + "connections", "Open sockets.", registry=registry)
        self.channels = Gauge(_PREFIX + "channels", "Channels in memory.", registry=registry)
        self.unsaved_channels = Gauge(
            _PREFIX + "unsaved_channels",
            "Channels kept past the retention because the ledger lacks a part.",
            registry=registry,
        )
        self.publish_seconds = Histogram(
            _PREFIX + "publish_seconds",
            "From a publish's arrival to its acknowledgement.",
            buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1),
            registry=registry,
        )
        self.slow_readers = Counter(
            _PREFIX + "slow_readers", "Sockets dropped for not reading.", registry=registry
        )
        self._refusals = Counter(
            _PREFIX + "refusals", "Errors sent to clients, by code.", ["code"], registry=registry
        )
        for code in (40900, 42911, 42913, 42915, LIMIT_CODE, 50300):
            self._refusals.labels(code)

    def refused(self, rejection: Rejection) -> Rejection:
        self._refusals.labels(rejection.code).inc()
        return rejection


class Hub:
    """The channels in memory, with the checks that a publish meets before it reaches one."""

    def __init__(
        self,
        key: str,
        retention: timedelta | None,
        imitation: hosted.HostedLimits | None,
        allowed: Limits,
    ) -> None:
        self.authenticator = Authenticator(key)
        self.metrics = Metrics()
        self.failures = FailureLog()
        self.hosted = imitation
        self.retention = retention
        self.accepts_sockets = self._is_running = False
        self._clock = Clock()
        self._channels: dict[str, Channel] = {}
        self._idle_since: dict[str, float] = {}
        self.callers = Callers(allowed)
        self.stall_seconds = allowed.stall_seconds
        self.metrics.channels.set_function(lambda: len(self._channels))

    @asynccontextmanager
    async def running(self, store_url: str, keyring: Keyring) -> AsyncIterator[None]:
        """Hold the store open, and keep it and the memory clear of what is no longer needed."""
        opened, tasks = await open_store(store_url), []
        try:
            self.store, self.keyring = await encrypted(opened, keyring), keyring
            self.scrubber = StoreScrubber(self.store)
            tasks = [asyncio.create_task(job) for job in (self._clean_up(), self.scrubber.run())]
            if self.retention:
                tasks.append(asyncio.create_task(self._expire(self.retention)))
            self._channels, self._idle_since = {}, {}
            self.accepts_sockets = self._is_running = True
            yield
        finally:
            self.accepts_sockets = self._is_running = False
            tasks += [channel.worker for channel in self._channels.values() if channel.worker]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await opened.close()

    def channel(self, name: str) -> Channel:
        """The channel, which the caller must enter or submit to before it next awaits."""
        if not self._is_running:
            raise Rejection(50300, NOT_RUNNING)
        self._idle_since.pop(name, None)
        channel = self._channels.get(name)
        if channel is None:
            channel = self._channels[name] = Channel(
                name,
                self.store,
                self._clock,
                self.failures,
                enforces_rules=not self.hosted,
                has_serials=not self.hosted or self.hosted.has_serials(name),
                on_idle=self._note_idle,
            )
            self.store.watch(name, channel.announce)
        return channel

    def submit(self, publish: Publish) -> None:
        """Answer the publish exactly once: now if it is turned away, or else once it is stored."""
        try:
            self._admit(publish)
            self.channel(publish.channel).submit(publish)
        except Rejection as rejection:
            publish.answer(rejection)

    def append_at_once(self, name: str, append: AgentAppend) -> bool:
        channel = self._channels.get(name)
        return self._is_running and channel is not None and channel.append_at_once(append)

    async def _clean_up(self) -> None:
        while True:
            await asyncio.sleep(limits.CLEANUP_S)
            oldest = time.monotonic() - limits.IDLE_CHANNEL_S
            for name in [name for name, since in self._idle_since.items() if since < oldest]:
                self._drop(name)
            self._drop_past_budget()
            self.callers.messages.forget_full()
            self.authenticator.forget_old_nonces()
            if self.hosted:
                self.hosted.forget_full()
            try:
                await self.store.trim_logs(position_at(time.time() - limits.RESUME_WINDOW_S))
            except Exception as error:
                self.failures.report(error)

    async def _expire(self, retention: timedelta) -> None:
        seconds = retention.total_seconds()
        while True:
            cutoff = position_at(time.time() - seconds)
            unsaved_cutoff = position_at(time.time() - seconds - limits.UNSAVED_GRACE_S)
            try:
                waiting = 0
                for name in await self.store.begun_before(cutoff):
                    if self.hosted or not name.startswith(LEDGER_PREFIX):
                        waiting += await self._expire_one(name, cutoff, unsaved_cutoff)
                self.metrics.unsaved_channels.set(waiting)
            except Exception as error:
                self.failures.report(error)
            await asyncio.sleep(min(seconds / 4, _MAX_EXPIRY_PAUSE_S))

    async def _expire_one(self, name: str, cutoff: int, unsaved_cutoff: int) -> bool:
        """Whether it waits for the ledger. One that cannot be read must not hold up the rest."""
        try:
            with self.channel(name) as channel:
                return (await channel.expire(cutoff, unsaved_cutoff)).awaits_ledger
        except Exception as error:
            await self.store.ping()  # in an outage, the rest would only fail too
            self.failures.report(error)
            return False

    def _admit(self, publish: Publish) -> None:
        credential, channel = publish.credential, publish.channel
        changes = publish.messages[0]["action"]
        if not changes:
            credential.require(channel, "publish")
        elif not credential.allows(channel, *_CHANGE_RIGHTS):
            raise Rejection(40160, f"This token may not change messages on channel {channel!r}.")
        if self.hosted:
            self.hosted.admit(publish)
        elif not changes:
            self.callers.admit(publish)

    def _note_idle(self, name: str) -> None:
        self._idle_since[name] = time.monotonic()
        if len(self._idle_since) > limits.MAX_IDLE_CHANNELS:
            self._drop(next(iter(self._idle_since)))

    def _drop_past_budget(self) -> None:
        """Those that have been idle for longest go first."""
        room = limits.MAX_IDLE_BYTES
        for name in reversed([*self._idle_since]):
            if (room := room - self._channels[name].size) < 0:
                self._drop(name)

    def _drop(self, name: str) -> None:
        del self._idle_since[name], self._channels[name]
        self.store.unwatch(name)
