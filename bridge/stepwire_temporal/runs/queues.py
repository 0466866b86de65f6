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
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    DescribeTaskQueueRequest,
)
from temporalio.client import Client, WorkflowHandle
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from stepwire.errors import ConfigurationError
from stepwire_temporal.runs.apps import current_app

log = logging.getLogger(__name__)

_MARK = " stepwire.app="
_MAX_IDENTITY_BYTES = 1000  # Temporal's default limit
_LOCK = "stepwire.queue-lock"
_LOCK_TIMEOUT = timedelta(seconds=10)
_RPC_TIMEOUT = timedelta(seconds=2)
_POLL_SECONDS = 0.05


class QueueTaken(ConfigurationError):
    """Another app's workers poll the task queue."""


def identity_with(identity: str, names: Sequence[str]) -> str:
    marked = identity + _MARK + json.dumps(names, ensure_ascii=False)
    return marked if names and len(marked.encode()) <= _MAX_IDENTITY_BYTES else identity


async def check_queue(temporal: Client, task_queue: str, names: Sequence[str]) -> bool:
    """Raise if only another app polls the queue. Returns whether the app with these names does."""
    polling = await _apps_on(temporal, task_queue)
    if polling and set(polling).isdisjoint(names):
        raise QueueTaken(
            f"The task queue {task_queue!r} belongs to the app {polling[0]!r}, and this is "
            f"{names[0]!r}. Give this app a queue of its own, with task_queue= or --task-queue. "
            f"If it is the same app, moved or renamed, set name={polling[0]!r} or --name. "
            "A queue is free 5 minutes after its last worker has stopped."
        )
    return bool(polling)


async def app_on(temporal: Client, task_queue: str) -> str | None:
    """The app that work for a queue is meant for, if that can be told."""
    if current_app.get() and activity.in_activity() and activity.info().task_queue == task_queue:
        return current_app.get()
    with suppress(RPCError):
        if len(polling := await _apps_on(temporal, task_queue)) == 1:
            return polling[0]
    return None


@asynccontextmanager
async def holding_queue(
    temporal: Client, task_queue: str, names: Sequence[str]
) -> AsyncIterator[None]:
    """For a worker to run in. Raises `QueueTaken`, before it has polled, if it is a second app."""
    lock = None
    try:
        while names and not await check_queue(temporal, task_queue, names) and lock is None:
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


async def _apps_on(temporal: Client, task_queue: str) -> list[str]:
    names: list[str] = []
    for kind in (TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW, TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY):
        request = DescribeTaskQueueRequest(
            namespace=temporal.namespace,
            task_queue=TaskQueue(name=task_queue),
            task_queue_type=kind,
        )
        queue = await temporal.workflow_service.describe_task_queue(request, timeout=_RPC_TIMEOUT)
        for poller in queue.pollers:
            with suppress(ValueError):  # not one of ours
                names += json.loads(poller.identity.partition(_MARK)[2])
    return list(dict.fromkeys(names))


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
