"""What sessions are acted on through: the channel, Temporal, and the tasks that outlive a call."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from uuid import uuid4

from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError

from stepwire.channel.tokens import caller_token
from stepwire.errors import Refused, StepwireError
from stepwire.sessions.agent.invocation import Plan, find_input, plan
from stepwire.sessions.feeds.runtime import Runtime
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.settings import Settings, relay_address
from stepwire.wire.codec import encode
from stepwire.wire.events import Answer, Cancel, ClientEvent, Input
from stepwire.wire.identity import Caller
from stepwire.wire.message import checked_size
from stepwire_temporal.app import App
from stepwire_temporal.gateway.events import InvocationHandle
from stepwire_temporal.gateway.watcher import Watcher
from stepwire_temporal.runs.apps import find_workflow
from stepwire_temporal.runs.callers import record_caller
from stepwire_temporal.runs.client import check_temporal, connect, with_plugin
from stepwire_temporal.runs.payloads import hooks_workflow_id
from stepwire_temporal.runs.plugin import lend_runtime
from stepwire_temporal.runs.starter import WorkflowStarter

log = logging.getLogger(__name__)

DELETION_RECORD = "deletion.due"
"""Marks a session that is to be deleted once the invocation in the record's key is over."""

_RETRY_SECONDS = 30.0
_REJOIN_SECONDS = 5.0
"""How long a result outlasts its run, for a client that has only lost its connection."""


class Backend:
    """One app's connections. They open on first use: a mounted gateway gets no lifespan events."""

    def __init__(self, app: App, temporal: Client | None, settings: Settings | None) -> None:
        self.app = app
        self.runtime = Runtime(settings)
        own, public = self.runtime.access.relay_url, self.runtime.settings.public_relay_url
        self.public_relay_url = relay_address(public) if own and public else own
        """Where clients are told that the relay is. None for hosted Ably."""
        self.watcher = Watcher(self.runtime, self.starter)
        self._temporal = temporal and with_plugin(temporal, settings)
        self._starter: WorkflowStarter | None = None
        self._connecting = asyncio.Lock()
        self._deletions: set[asyncio.Task[None]] = set()
        self._has_resumed_deletions = False

    async def starter(self) -> WorkflowStarter:
        async with self._connecting:
            if self._starter is None:
                if (temporal := self._temporal) is None:
                    temporal = await connect(self.runtime.settings)
                    lend_runtime(temporal, self.runtime)  # a session is then folded only once
                self._starter = self.app.starter(temporal)
            return self._starter

    async def publish(
        self, feed: SavedFeed, caller: Caller, events: Sequence[ClientEvent]
    ) -> ClientEvent:
        """Publish with the caller's token, so that the channel stamps the events as theirs.

        Returns the last as the log has it, or raises `Refused` if it did not count.
        """
        messages, batch_id = [*map(encode, events)], uuid4().hex
        checked_size(*messages)
        token = caller_token(self.runtime.access, caller, feed.name)

        async def attempt() -> list[str]:
            return await (await feed.sync()).publish_as(token, feed.name, messages, batch_id)

        await feed.reach((await feed.with_retries(attempt))[-1])
        return await find_input(feed, events[-1].event_id)

    async def act(self, feed: SavedFeed, caller: Caller, event: ClientEvent) -> Plan | None:
        """Set going what a client's event calls for. None for a cancel that names no run yet."""
        if isinstance(event, Input):
            try:
                planned = await self._launch(feed, caller, event)
            finally:
                await feed.index_if_new()  # even with no run, erasing its sender must find it
            if planned.waiting:  # no closing follows, and the other answers may take days
                await feed.save()
            return planned
        self.watcher.watch(feed.name)
        run_id = feed.conversation.state.cancelled_run(event) if isinstance(event, Cancel) else None
        run = feed.conversation.runs_by_id.get(run_id or "")
        return Plan(run.id, run.invocation_id or "", None) if run else None

    async def _launch(self, feed: SavedFeed, caller: Caller, event: Input) -> Plan:
        planned, starter = plan(feed, event), await self.starter()
        if planned.trigger:
            await starter.check_queue()
            if not isinstance(event, Answer):  # a run resumes as whoever asked for it
                await record_caller(feed, event, caller)
        await starter.launch(feed.name, planned)
        self.watcher.watch(feed.name, planned)
        return planned

    async def delete_after(self, handle: InvocationHandle) -> None:
        """Delete a session soon after an invocation is over, unless another has followed it."""
        name, ids = handle.feed.name, {"run": handle.run_id, "event": handle.event_id}
        await self.runtime.ledger.records.put(name, DELETION_RECORD, handle.id, ids, owner="")
        self._in_background(partial(self._delete, name, handle.id, ids))

    def resume_deletions(self) -> None:
        """Take up, once, the deletions that any gateway has yet to finish."""

        async def resume() -> None:
            for due in await self.runtime.ledger.records.owned_by("", DELETION_RECORD):
                self._in_background(partial(self._delete, due.session, due.key, due.value))

        if not self._has_resumed_deletions:
            self._has_resumed_deletions = True
            self._in_background(resume)

    async def _delete(self, name: str, invocation_id: str, ids: dict[str, str]) -> None:
        records = self.runtime.ledger.records
        async with self.runtime.feed(name) as feed:
            await feed.refresh()
            handle = InvocationHandle(feed, invocation_id, ids["run"], ids["event"])
            self.watch(handle)
            await feed.until(lambda: handle.is_over)
            await asyncio.sleep(_REJOIN_SECONDS)
            if self.app.watches_runs and handle.run and handle.run.end:
                await self._wait_for_hooks(handle.run.first_id)
            newest = next(reversed(feed.conversation.runs_by_id.values()), None)
            is_unused = handle.is_last and handle.run is newest
        # With the record gone, the session was deleted, and its name may be in use again.
        if is_unused and await records.get(name, DELETION_RECORD, invocation_id):
            with suppress(Refused):
                await self.runtime.delete_session(name)
        await records.delete(name, DELETION_RECORD, invocation_id)

    async def _wait_for_hooks(self, run_id: str) -> None:
        """However long they fail: nobody asked for the deletion, and they need the run's log."""
        temporal, workflow_id = (await self.starter()).temporal, hooks_workflow_id(run_id)
        if await find_workflow(temporal, workflow_id):
            with suppress(WorkflowFailureError):
                await temporal.get_workflow_handle(workflow_id).result()

    def _in_background(self, job: Callable[[], Awaitable[None]]) -> None:
        async def through_outages() -> None:
            while True:
                try:
                    return await job()
                except (StepwireError, RPCError) as error:
                    log.info("Deleting sessions that are due will have to wait: %s", error)
                    await asyncio.sleep(_RETRY_SECONDS)

        self._deletions.add(task := asyncio.create_task(through_outages()))
        task.add_done_callback(self._deletions.discard)

    def watch(self, handle: InvocationHandle) -> None:
        """See that an invocation gets its ending, though the gateway that took it may be gone."""
        feed = handle.feed
        event, _ = feed.conversation.received.get(handle.event_id, (None, None))
        if isinstance(event, Input) and handle.is_accepted and handle.run is None:
            self.watcher.watch(feed.name, plan(feed, event))
        else:
            self.watcher.watch(feed.name)

    async def check(self) -> None:
        """Raise unless the channel and Temporal can be reached, and the queue is this app's."""
        await self.runtime.check()
        await check_temporal((await self.starter()).temporal)
        await self.check_queue()

    async def check_queue(self) -> None:
        await (await self.starter()).check_queue()

    async def close(self) -> None:
        for task in self._deletions:
            task.cancel()
        await asyncio.gather(*self._deletions, return_exceptions=True)
        await self.watcher.close()
        await self.runtime.close()
