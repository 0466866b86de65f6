"""Waits that hold no activity: a workflow sleeps until it is signalled, and then checks the log.

A queued run is found through the log. Any other waiter, such as a resource's workflow, leaves a
record in the ledger. A signal says only "check again", so a spare one does no harm, and a timer
makes up for one that is lost.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import TypeVar

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from stepwire.errors import LedgerUnavailable
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire_temporal.runs.activity import is_over
from stepwire_temporal.runs.starter import RPC_TIMEOUT

T = TypeVar("T")

WAKE = "stepwire.wake"
WAITERS = "stepwire:waiters:"

_LEDGER_TIMEOUT = 2.0


async def check_when_woken(
    check: Callable[[], Awaitable[T | None]], *, fallback: timedelta = timedelta(minutes=2)
) -> T:
    """In a workflow: call `check` now and at each wake, until it gives something true.

    With no signal it is called after `fallback`, or after a tenth of the time slept if that is
    longer. So a year's wait makes under 120 checks, and never needs to continue as new.
    """
    woken, slept = asyncio.Event(), timedelta(0)
    workflow.set_signal_handler(WAKE, woken.set)
    while not (result := await check()):
        pause = max(fallback, slept / 10)
        with suppress(TimeoutError):
            await workflow.wait_condition(woken.is_set, timeout=pause)
        slept = timedelta(0) if woken.is_set() else slept + pause
        woken.clear()
    return result


async def wake(temporal: Client, workflow_id: str) -> bool:
    """Signal a workflow to check again. False if Temporal could not be told."""
    if activity.in_activity() and activity.info().workflow_id == workflow_id:
        return True  # this is its check
    try:
        await temporal.get_workflow_handle(workflow_id).signal(WAKE, rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        return error.status == RPCStatusCode.NOT_FOUND
    return True


def runs_ahead(run: AgentRun) -> list[str]:
    return run.feed.conversation.state.ahead_of(run.open_state) if run.open_state else []


def runs_passed(run: AgentRun) -> list[str]:
    """The earlier runs that are still open, and let `run` go ahead while an approver decided."""
    if (own := run.open_state) is None or own.requeued:
        return []
    return [
        run_id
        for run_id, other in run.feed.conversation.state.runs.items()
        if other.started_at < own.started_at
        and (other.awaits_approver or other.queued_at > own.queued_at)
    ]


async def wake_next(temporal: Client, run: AgentRun) -> None:
    """After `run` has ended or suspended: wake the run that was queued behind it, if any."""
    state = run.feed.conversation.state
    closed = run.feed.conversation.runs_by_id.get(run.id)
    others = [key for key in state.queue if key != run.id and not state.runs[key].suspension]
    if closed and others:
        first = state.runs[others[0]]
        came_later = closed.end and first.queued_at > closed.end.serial
        if not (came_later or (first.steps and not first.requeued)):
            await wake(temporal, first.invocations[-1] or others[0])


@dataclass(frozen=True)
class Waiter:
    """A workflow that sleeps until a run is over or, with `on_resume`, is active again.

    Its record's kind is the session's name, its key is the workflow's id, and its owner is the
    serial through which the session is known to hold no reason to wake it.
    """

    run_id: str
    on_resume: bool = False

    def is_due(self, feed: SavedFeed) -> bool:
        if is_over(feed, self.run_id):
            return True
        return self.on_resume and feed.conversation.runs_by_id[self.run_id].status == "active"

    async def register(self, feed: SavedFeed) -> bool:
        """In an activity: ask for its workflow to be woken. False if there is no need to wait."""
        temporal, workflow_id = activity.client(), activity.info().workflow_id or ""
        if not self.is_due(feed):
            await self._store(temporal, feed, workflow_id)
            await feed.refresh()  # whoever closes the run after this will find the record
            if not self.is_due(feed):
                return True
        await feed.ledger.records.delete(waiters_of(temporal), feed.name, workflow_id)
        return False

    async def _store(self, temporal: Client, feed: SavedFeed, workflow_id: str) -> None:
        records, serial = feed.ledger.records, feed.conversation.state.last_serial
        place = (waiters_of(temporal), feed.name, workflow_id)
        await records.delete(*place)  # a record that exists would keep its owner
        await records.put(*place, asdict(self), owner=serial)


def waiters_of(temporal: Client) -> str:
    """What waiters' records have in place of a session, so that they outlive its deletion."""
    return WAITERS + temporal.namespace


async def wake_waiters(temporal: Client, feed: SavedFeed) -> None:
    """Wake the session's waiters that are due. After an outage, the workers' sweep does it."""
    records, waiters = feed.ledger.records, waiters_of(temporal)
    with suppress(LedgerUnavailable, TimeoutError):
        async with asyncio.timeout(_LEDGER_TIMEOUT):
            found = await records.in_session(waiters, feed.name)
        for record in found:
            waiter = Waiter(**record.value)
            if (record.owner or "") >= feed.conversation.state.last_serial:
                continue
            await feed.recall([waiter.run_id])
            if not waiter.is_due(feed):
                await waiter._store(temporal, feed, record.key)
            elif await wake(temporal, record.key):
                # It may have woken and registered again by now, with a later serial.
                await records.delete(waiters, feed.name, record.key, owner=record.owner)
