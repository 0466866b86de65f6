"""The workflow behind a lease. It watches the log, so it does not matter who ends the run."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from stepwire_temporal.agent.resources.resource import Lease
from stepwire_temporal.runs.scope import uninterrupted
from stepwire_temporal.runs.watching import long_wait_options

ACQUIRE = "stepwire.resource.acquire"
AWAIT_RUN_END = "stepwire.resource.outlast"
RELEASE = "stepwire.resource.release"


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
    """Started by the first tool call that needs a resource."""

    @workflow.init
    def __init__(self, holding: LeaseRequest) -> None:
        self._holding = holding
        self._busy = asyncio.Lock()
        self._releasing = False

    @workflow.run
    async def run(self, holding: LeaseRequest) -> None:
        try:
            await workflow.execute_activity(
                AWAIT_RUN_END, holding, **long_wait_options(holding.heartbeat_timeout)
            )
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
                self._holding,
                summary=self._holding.resource,
                start_to_close_timeout=timedelta(seconds=self._holding.timeout),
                heartbeat_timeout=timedelta(seconds=self._holding.heartbeat_timeout),
                retry_policy=retry,
            )
