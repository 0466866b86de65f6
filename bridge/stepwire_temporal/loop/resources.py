"""`Resource`: something that a run holds from its first use until its end.

Handles may be secret, so only the ledger holds them.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, Generic, TypeVar
from uuid import NAMESPACE_URL, uuid5

from temporalio import activity, workflow
from temporalio.client import WithStartWorkflowOperation, WorkflowUpdateFailedError
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError

from stepwire.errors import ConfigurationError, RunClosed
from stepwire.ledger.records import Record
from stepwire.options import Duration, checked
from stepwire.sessions.agent.run import AgentRun
from stepwire.wire.identity import root_session
from stepwire_temporal.runs.activity import (
    heartbeating,
    is_over,
    long_wait_options,
    open_session,
    worker_runtime,
)
from stepwire_temporal.runs.apps import current_app, memo_for
from stepwire_temporal.runs.context import Subject, set_subject
from stepwire_temporal.runs.failures import as_failure, describe
from stepwire_temporal.runs.functions import call_function
from stepwire_temporal.runs.recovery import recover_run
from stepwire_temporal.runs.waiting import Waiter, check_when_woken
from stepwire_temporal.runs.workflow import uninterrupted

H = TypeVar("H")

_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)

ACQUIRE = "stepwire.resource.acquire"
CHECK_RUN_END = "stepwire.resource.check"
AWAIT_RUN_END = "stepwire.resource.outlast"
RELEASE = "stepwire.resource.release"

_HANDLES = ("stepwire:leases", "resource")
"""Not under the run's session, whose deletion would take a handle before its release."""


@dataclass(frozen=True)
class Lease:
    """One run's hold on one resource."""

    key: str
    """The same in every attempt to acquire or release, and safe in a file's name."""
    session: str
    run_id: str
    caller: str | None


@checked
@dataclass(frozen=True, eq=False)
class Resource(Generic[H]):
    """Something that a run's tools share, such as a shell. List it in `@tool(resources=...)`.

    Both functions may be repeated after a crash, so name what they make after `Lease.key`.

    Args:
        acquire: Returns a handle, as JSON data, with which any worker can use the resource.
        release: Gets that handle, or None if an acquisition began and left no record.
        timeout: For one attempt at either.
    """

    name: str
    _: KW_ONLY
    acquire: Callable[[Lease], Awaitable[H] | H]
    release: Callable[[Lease, H | None], object]
    timeout: Duration = timedelta(minutes=2)

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ConfigurationError(
                f"A resource's name is 1 to 64 letters, digits, '_' and '-', not {self.name!r}."
            )


@dataclass(frozen=True)
class LeaseRequest:
    resource: str
    lease: Lease
    channel: str
    """The run's own session, which for a child is not the lease's."""
    timeout: float
    heartbeat_timeout: float


@workflow.defn(name="stepwire.keeper")
class ResourceWorkflow:
    """Holds one lease, from the first tool call that needs it until the run is over."""

    @workflow.init
    def __init__(self, request: LeaseRequest) -> None:
        self._request = request
        self._busy = asyncio.Lock()
        self._releasing = False

    @workflow.run
    async def run(self, request: LeaseRequest) -> None:
        try:
            options = long_wait_options(request.heartbeat_timeout)
            if workflow.patched("stepwire.resource-by-signal"):
                await check_when_woken(
                    lambda: workflow.execute_activity(CHECK_RUN_END, request, **options)
                )
            else:
                await workflow.execute_activity(AWAIT_RUN_END, request, **options)
        except (Exception, asyncio.CancelledError):
            await uninterrupted(self._release())
            raise
        await uninterrupted(self._release())

    @workflow.update
    async def acquire(self) -> None:
        # One attempt: the tool's own retry policy decides whether there is another.
        await self._execute(ACQUIRE, RetryPolicy(maximum_attempts=1))

    @acquire.validator
    def _check_open(self) -> None:
        if self._releasing:
            raise ApplicationError("The run has ended.", non_retryable=True)

    async def _release(self) -> None:
        self._releasing = True
        await self._execute(RELEASE, RetryPolicy(maximum_interval=timedelta(minutes=5)))

    async def _execute(self, name: str, retry: RetryPolicy) -> None:
        async with self._busy:
            await workflow.execute_activity(
                name,
                self._request,
                summary=self._request.resource,
                start_to_close_timeout=timedelta(seconds=self._request.timeout),
                heartbeat_timeout=timedelta(seconds=self._request.heartbeat_timeout),
                retry_policy=retry,
            )


async def handle_of(resource: Resource[Any], run: AgentRun) -> Any:
    """In a tool's activity: the run's handle, acquired now if this is its first use."""
    info = activity.info()
    channel, first_id = run.session_name, run.record.openings[0].run_id
    key = uuid5(NAMESPACE_URL, "\n".join((channel, first_id, resource.name))).hex
    request = LeaseRequest(
        resource.name,
        Lease(f"{resource.name}-{key}", root_session(channel), first_id, run.caller),
        channel,
        resource.timeout.total_seconds(),
        info.heartbeat_timeout.total_seconds() if info.heartbeat_timeout else 10,
    )
    if (record := await _recorded(request)) is None:
        await _have_acquired(request)
        if (record := await _recorded(request)) is None:
            raise ConfigurationError(
                f"This worker's ledger has no record of {resource.name}, which was just acquired. "
                "Give every worker the same STEPWIRE_LEDGER."
            )
    return record.value


async def _have_acquired(request: LeaseRequest) -> None:
    start = WithStartWorkflowOperation(
        ResourceWorkflow.run,
        request,
        id=request.lease.key,
        task_queue=activity.info().task_queue,
        memo=memo_for(current_app.get()),
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
    )
    try:
        await activity.client().execute_update_with_start_workflow(
            ResourceWorkflow.acquire, start_workflow_operation=start
        )
    except WorkflowUpdateFailedError as error:
        problem = f"Could not acquire {request.resource}: {describe(error.cause)}"
        raise ApplicationError(problem, type="ResourceUnavailable") from None


async def _recorded(request: LeaseRequest) -> Record | None:
    return await worker_runtime().ledger.records.get(*_HANDLES, request.lease.key)


class ResourceActivities:
    """The activities of `ResourceWorkflow`, for one app's resources."""

    def __init__(self, resources: Iterable[Resource[Any]]) -> None:
        self._resources: dict[str, Resource[Any]] = {}
        for resource in resources:
            if self._resources.setdefault(resource.name, resource) is not resource:
                raise ConfigurationError(f"Two resources are called {resource.name!r}.")

    @property
    def all(self) -> list[Callable[..., Any]]:
        return [self.acquire, self.check_run_end, self.await_run_end, self.release]

    @activity.defn(name=ACQUIRE)
    async def acquire(self, request: LeaseRequest) -> None:
        set_subject(Subject(request.channel, request.lease.run_id))
        async with open_session(request.channel, request.lease.run_id) as feed:
            if is_over(feed, request.lease.run_id):
                raise RunClosed("The run has ended.")
            if await _recorded(request) is None:
                handle = await _call(self._resources[request.resource].acquire, request.lease)
                records = worker_runtime().ledger.records
                await records.put_if_absent(*_HANDLES, request.lease.key, handle)

    @activity.defn(name=CHECK_RUN_END)
    async def check_run_end(self, request: LeaseRequest) -> bool:
        """Whether the run is over. If not, the workflow will be woken when it is."""
        async with open_session(request.channel, request.lease.run_id) as feed:
            await recover_run(activity.client(), feed, request.lease.run_id)
            return not await Waiter(request.lease.run_id).register(feed)

    @activity.defn(name=AWAIT_RUN_END)
    async def await_run_end(self, request: LeaseRequest) -> None:
        """For histories that scheduled this in place of `check_run_end`."""
        async with open_session(request.channel, request.lease.run_id) as feed:
            await feed.until(lambda: is_over(feed, request.lease.run_id))

    @activity.defn(name=RELEASE)
    async def release(self, request: LeaseRequest) -> None:
        set_subject(Subject(request.channel, request.lease.run_id))
        with heartbeating():
            record = await _recorded(request)
            handle = record.value if record else None
            await _call(self._resources[request.resource].release, request.lease, handle)
            await worker_runtime().ledger.records.delete(*_HANDLES, request.lease.key)


async def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return await call_function(function, *arguments)
    except Exception as error:
        raise as_failure(error, what="A resource's function", final=False) from None
