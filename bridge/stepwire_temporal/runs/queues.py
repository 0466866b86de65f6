"""One app to a task queue. Temporal lists a queue's pollers, whose identities name their app."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import PollerInfo, TaskQueue
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    DescribeTaskQueueRequest,
)
from temporalio.client import Client, WorkflowHandle
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from stepwire.errors import ConfigurationError
from stepwire_temporal.runs.apps import current_app, other_app
from stepwire_temporal.runs.naming import AppIdentity

log = logging.getLogger(__name__)

_MARK = " stepwire.app="
_MAX_IDENTITY_BYTES = 1000  # Temporal's default limit
_LOCK = "stepwire.queue-lock"
_LOCK_TIMEOUT = timedelta(seconds=10)
_RPC_TIMEOUT = timedelta(seconds=2)
_POLL_SECONDS = 0.05


class QueueTaken(ConfigurationError):
    """Another app's workers poll the task queue."""


def identity_with(identity: str, apps: Sequence[AppIdentity]) -> str:
    """A worker's identity in Temporal, with as much of its apps' as fits."""
    forms = ([app.to_text() for app in apps], [app.name for app in apps])
    marked = (identity + _MARK + json.dumps(form, ensure_ascii=False) for form in forms if form)
    return next((text for text in marked if len(text.encode()) <= _MAX_IDENTITY_BYTES), identity)


async def polling_as(
    temporal: Client, task_queue: str, apps: Sequence[AppIdentity]
) -> AppIdentity | None:
    """The identity under which one of `apps` polls the queue. Raises if only another app does."""
    polling = await _apps_on(temporal, task_queue)
    ours = [poller for poller in polling if any(map(poller.matches, apps))]
    if polling and not ours:
        raise QueueTaken(
            f"The task queue {task_queue!r} belongs to {other_app(polling[0], apps[0])} "
            "A queue is free 5 minutes after its last worker has stopped."
        )
    return next((poller for poller in ours if poller in apps), ours[0] if ours else None)


async def app_on(temporal: Client, task_queue: str) -> AppIdentity | None:
    """The app that work for a queue is meant for, if that can be told."""
    if current_app.get() and activity.in_activity() and activity.info().task_queue == task_queue:
        return current_app.get()
    with suppress(RPCError):
        polling = await _apps_on(temporal, task_queue)
        if polling and all(map(polling[0].matches, polling)):
            return polling[0].without_samples()
    return None


@asynccontextmanager
async def holding_queue(
    temporal: Client, task_queue: str, apps: Sequence[AppIdentity]
) -> AsyncIterator[None]:
    """For a worker to run in. Raises `QueueTaken`, before it has polled, if it is a second app."""
    lock = None
    try:
        while apps and not await polling_as(temporal, task_queue, apps) and lock is None:
            # Two apps that start together would each find the queue free, so they look in turn.
            if (lock := await _try_lock(temporal, task_queue)) is None:
                await asyncio.sleep(_POLL_SECONDS)
    except RPCError as error:  # the names on the work still keep apps apart
        log.warning("Cannot tell whether another app has the task queue %r: %s", task_queue, error)
    except BaseException:
        await _unlock(temporal, lock)
        raise
    unlocking = asyncio.create_task(_unlock_once_listed(temporal, task_queue, lock))
    try:
        yield
    finally:
        if not unlocking.done():
            unlocking.cancel()
            await _unlock(temporal, lock)


async def _apps_on(temporal: Client, task_queue: str) -> list[AppIdentity]:
    """The apps of the queue's pollers, those that polled last first."""
    pollers: list[PollerInfo] = []
    for kind in (TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW, TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY):
        request = DescribeTaskQueueRequest(
            namespace=temporal.namespace,
            task_queue=TaskQueue(name=task_queue),
            task_queue_type=kind,
        )
        queue = await temporal.workflow_service.describe_task_queue(request, timeout=_RPC_TIMEOUT)
        pollers += queue.pollers
    marks: list[str] = []
    for poller in sorted(pollers, key=lambda each: -each.last_access_time.ToNanoseconds()):
        with suppress(ValueError):  # not one of ours
            marks += json.loads(poller.identity.partition(_MARK)[2])
    return list(map(AppIdentity.from_text, dict.fromkeys(marks)))


async def _try_lock(temporal: Client, task_queue: str) -> WorkflowHandle[Any, Any] | None:
    """The lock is a workflow that nothing runs: only one at a time can have its id."""
    with suppress(WorkflowAlreadyStartedError):
        return await temporal.start_workflow(
            _LOCK,
            id=f"{_LOCK}-{task_queue}",
            task_queue=_LOCK,
            execution_timeout=_LOCK_TIMEOUT,
            rpc_timeout=_RPC_TIMEOUT,
        )
    return None


async def _unlock_once_listed(
    temporal: Client, task_queue: str, lock: WorkflowHandle[Any, Any] | None
) -> None:
    with suppress(RPCError, TimeoutError):
        async with asyncio.timeout(_LOCK_TIMEOUT.total_seconds()):
            while lock and not await _apps_on(temporal, task_queue):
                await asyncio.sleep(_POLL_SECONDS)
    await _unlock(temporal, lock)


async def _unlock(temporal: Client, lock: WorkflowHandle[Any, Any] | None) -> None:
    if lock is None:
        return
    execution = WorkflowExecution(workflow_id=lock.id, run_id=lock.result_run_id or "")
    request = DeleteWorkflowExecutionRequest(
        namespace=temporal.namespace, workflow_execution=execution
    )
    with suppress(RPCError):  # it times out by itself
        await lock.terminate(rpc_timeout=_RPC_TIMEOUT)  # at once, which a deletion is not
        await temporal.workflow_service.delete_workflow_execution(request, timeout=_RPC_TIMEOUT)
