"""Acquiring, finding and releasing. Handles may be secret, so only the ledger holds them."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from temporalio import activity
from temporalio.client import WithStartWorkflowOperation, WorkflowUpdateFailedError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError

from stepwire.errors import ConfigurationError, RunClosed
from stepwire.ledger.records import Record
from stepwire.sessions.agent.run import AgentRun
from stepwire_temporal.agent.children.names import root_session
from stepwire_temporal.agent.resources import keeper
from stepwire_temporal.agent.resources.keeper import LeaseRequest, ResourceWorkflow
from stepwire_temporal.agent.resources.resource import Lease, Resource
from stepwire_temporal.runs.apps import current_app, memo_for
from stepwire_temporal.runs.context import Subject, set_subject
from stepwire_temporal.runs.failures import as_failure, describe
from stepwire_temporal.runs.steps import heartbeating
from stepwire_temporal.runs.watching import is_over, open_session, worker_pool

_SHELF = ("stepwire:leases", "resource")
"""Not under the run's session, whose deletion would take a handle before its release."""


async def handle_of(resource: Resource[Any], run: AgentRun) -> Any:
    """In a tool's activity: the run's handle, acquired now if this is its first use."""
    info = activity.info()
    channel, first_id = run.session_name, run.record.openings[0].run_id
    key = uuid5(NAMESPACE_URL, "\n".join((channel, first_id, resource.name))).hex
    holding = LeaseRequest(
        resource.name,
        Lease(f"{resource.name}-{key}", root_session(channel), first_id, run.caller),
        channel,
        resource.timeout.total_seconds(),
        info.heartbeat_timeout.total_seconds() if info.heartbeat_timeout else 10,
    )
    if (record := await _recorded(holding)) is None:
        await _have_acquired(holding)
        if (record := await _recorded(holding)) is None:
            raise ConfigurationError(
                f"This worker's ledger has no record of {resource.name}, which was just acquired. "
                "Give every worker the same STEPWIRE_LEDGER."
            )
    return record.value


async def _have_acquired(holding: LeaseRequest) -> None:
    start = WithStartWorkflowOperation(
        ResourceWorkflow.run,
        holding,
        id=holding.lease.key,
        task_queue=activity.info().task_queue,
        memo=memo_for(current_app.get()),
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
    )
    try:
        await activity.client().execute_update_with_start_workflow(
            ResourceWorkflow.acquire, start_workflow_operation=start
        )
    except WorkflowUpdateFailedError as error:
        problem = f"Could not acquire {holding.resource}: {describe(error.cause)}"
        raise ApplicationError(problem, type="ResourceUnavailable") from None


async def _recorded(holding: LeaseRequest) -> Record | None:
    return await worker_pool().ledger.records.get(*_SHELF, holding.lease.key)


class ResourceActivities:
    def __init__(self, resources: Iterable[Resource[Any]]) -> None:
        self._resources: dict[str, Resource[Any]] = {}
        for resource in resources:
            if self._resources.setdefault(resource.name, resource) is not resource:
                raise ConfigurationError(f"Two resources are called {resource.name!r}.")

    @property
    def all(self) -> list[Callable[..., Any]]:
        return [self.acquire, self.await_run_end, self.release]

    @activity.defn(name=keeper.ACQUIRE)
    async def acquire(self, holding: LeaseRequest) -> None:
        set_subject(Subject(holding.channel, holding.lease.run_id))
        async with open_session(holding.channel) as feed:
            if is_over(feed, holding.lease.run_id):
                raise RunClosed("The run has ended.")
            if await _recorded(holding) is None:
                handle = await _call(self._resources[holding.resource].acquire, holding.lease)
                records = worker_pool().ledger.records
                await records.put_if_absent(*_SHELF, holding.lease.key, handle)

    @activity.defn(name=keeper.AWAIT_RUN_END)
    async def await_run_end(self, holding: LeaseRequest) -> None:
        async with open_session(holding.channel) as feed:
            await feed.until(lambda: is_over(feed, holding.lease.run_id))

    @activity.defn(name=keeper.RELEASE)
    async def release(self, holding: LeaseRequest) -> None:
        set_subject(Subject(holding.channel, holding.lease.run_id))
        with heartbeating():
            record = await _recorded(holding)
            handle = record.value if record else None
            await _call(self._resources[holding.resource].release, holding.lease, handle)
            await worker_pool().ledger.records.delete(*_SHELF, holding.lease.key)


async def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        result = await asyncio.to_thread(function, *arguments)
        return await result if inspect.isawaitable(result) else result
    except Exception as error:
        raise as_failure(error, what="A resource's function", final=False) from None
