"""Keeping a task queue to one app, and a worker to its own app's work.

Temporal lists a queue's pollers, whose identities name their app. A workflow carries its app's
identity in its memo, and passes it on to its children and, in a header, to its activities. Work
with none, such as a workflow that was started by hand, is any worker's.
"""

import asyncio
import inspect
import json
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NoReturn, get_type_hints

from temporalio import activity, client, worker, workflow
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import PollerInfo, TaskQueue
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    DescribeTaskQueueRequest,
)
from temporalio.client import (
    Client,
    ScheduleActionStartWorkflow,
    WorkflowExecutionDescription,
    WorkflowHandle,
)
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from stepwire.errors import ConfigurationError
from stepwire_temporal.runs.naming import OUR_PACKAGES, AppIdentity, WorkflowSource

log = logging.getLogger(__name__)

APP_KEY = "stepwire.app"
"""The key of the name in a memo, and of the whole identity in a header."""
FINGERPRINT_KEY = "stepwire.app.fingerprint"

current_app: ContextVar[AppIdentity | None] = ContextVar(APP_KEY, default=None)
"""In an activity: the app that it works for."""

_OWN_APP = "__stepwire_app"


_MARK = " stepwire.app="
_MAX_IDENTITY_BYTES = 1000  # Temporal's default limit
_LOCK = "stepwire.queue-lock"
_LOCK_TIMEOUT = timedelta(seconds=10)
_RPC_TIMEOUT = timedelta(seconds=2)
_POLL_SECONDS = 0.05


def memo_for(app: AppIdentity | None) -> dict[str, str] | None:
    if app is None:
        return None
    return {APP_KEY: app.name, FINGERPRINT_KEY: app.to_text().partition("\n")[2]}


async def app_of(described: client.WorkflowExecution) -> AppIdentity | None:
    return _in_memo(*[await described.memo_value(key, "") for key in (APP_KEY, FINGERPRINT_KEY)])


def _in_memo(name: str, fingerprint: str) -> AppIdentity | None:
    return AppIdentity.from_text(f"{name}\n{fingerprint}") if name else None


async def find_workflow(
    temporal: Client, workflow_id: str, **options: Any
) -> WorkflowExecutionDescription | None:
    """None if Temporal never had the workflow, or has forgotten it."""
    try:
        return await temporal.get_workflow_handle(workflow_id).describe(**options)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return None


def quoted(text: str) -> str:
    """`text` as a string in a query of Temporal's list of workflows."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def workflow_name(workflow_class: type) -> str:
    """The workflow's type in Temporal. Empty for a class with no `@workflow.defn`."""
    return _definition(workflow_class)[0]


def _definition(workflow_class: type) -> tuple[str, Callable[..., Any] | None]:
    """A schedule's action is the one public thing that tells a run method's workflow type."""
    for method in filter(inspect.isfunction, vars(workflow_class).values()):
        with suppress(ValueError):
            return ScheduleActionStartWorkflow(method, id="-", task_queue="-").workflow, method
    return "", None


def is_ours(workflow_class: type) -> bool:
    return workflow_class.__module__.partition(".")[0] in OUR_PACKAGES


def app_of_workflow(workflow_class: type, activities: Iterable[object]) -> AppIdentity:
    """The default identity of an app with a workflow of its own."""
    return WorkflowSource(workflow_class, workflow_name(workflow_class), activities).identity


def apps_of_workflows(classes: Iterable[type], activities: Iterable[object]) -> list[AppIdentity]:
    """All the apps that a gateway could make of these workflows."""
    own = (each for each in classes if not is_ours(each) and _may_take_invocation(each))
    return [app_of_workflow(each, activities) for each in own]


def _may_take_invocation(workflow_class: type) -> bool:
    """Two apps may share other workflows, such as one that sends mail."""
    run = _definition(workflow_class)[1]
    parameters = list(inspect.signature(run).parameters)[1:] if run else []
    if not parameters:
        return False
    kind = get_type_hints(run).get(parameters[0])
    fields = getattr(kind, "__dataclass_fields__", None)
    return "input_event_id" in fields if fields else kind not in (str, int)


def other_app(theirs: AppIdentity, ours: AppIdentity) -> str:
    """What to say of two apps that meet on a task queue."""
    if theirs.name == ours.name:
        return (
            f"another app that is also called {theirs.name!r}, but has other tools or "
            "instructions. Give each app a name and a queue of its own, with name= and "
            "task_queue=, or --name and --task-queue. If they are one app, set "
            f"name={theirs.name!r} or --name."
        )
    return (
        f"the app {theirs.name!r}, and this is {ours.name!r}. Give this app a queue of its own, "
        "with task_queue= or --task-queue. If it is the same app, moved or renamed, set "
        f"name={theirs.name!r} or --name."
    )


class AppInterceptor(worker.Interceptor):
    """Names the work that a worker starts, and hands back any that has another app's name.

    Args:
        apps: The worker's app. A gateway may start any of a worker's own workflows, so an app
            that was given no name has one for each. With none, the worker takes all work.
    """

    def __init__(self, apps: Sequence[AppIdentity]) -> None:
        self.apps = tuple(dict.fromkeys(apps))
        self.admitted = asyncio.Event()
        """Set once the worker has found that no other app has its task queue."""

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _ActivityInbound(next, self)

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        input.unsafe_extern_functions[_OWN_APP] = self.own_app
        return _WorkflowInbound

    def own_app(self, marked: AppIdentity | None, task_queue: str) -> AppIdentity | None:
        """The identity under which the worker does work with this mark. Raises if it may not."""
        if marked is None:
            return self.apps[0].without_samples() if len(self.apps) == 1 else None
        own = next((app for app in self.apps or [marked] if app.matches(marked)), None)
        if own is None:
            raise ConfigurationError(
                f"This worker leaves a task on the queue {task_queue!r}. It is work of "
                + other_app(marked, self.apps[0])
            )
        return own.without_samples()


class _WorkflowInbound(worker.WorkflowInboundInterceptor):
    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        # An error here fails the task, never the workflow, and before any of the workflow's code.
        marked = _in_memo(*(workflow.memo_value(key, "") for key in (APP_KEY, FINGERPRINT_KEY)))
        app = workflow.extern_functions()[_OWN_APP](marked, outbound.info().task_queue)
        super().init(_WorkflowOutbound(outbound, app) if app else outbound)


class _WorkflowOutbound(worker.WorkflowOutboundInterceptor):
    def __init__(self, next: worker.WorkflowOutboundInterceptor, app: AppIdentity) -> None:
        super().__init__(next)
        self._memo = memo_for(app) or {}
        # Not through the payload converter, which is the user's.
        payload = Payload(metadata={"encoding": b"binary/plain"}, data=app.to_text().encode())
        self._header = {APP_KEY: payload}

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        if _stays_in_app(input.activity, input.task_queue):
            input.headers = {**input.headers, **self._header}
        return super().start_activity(input)

    def start_local_activity(
        self, input: worker.StartLocalActivityInput
    ) -> workflow.ActivityHandle[Any]:
        input.headers = {**input.headers, **self._header}
        return super().start_local_activity(input)

    async def start_child_workflow(
        self, input: worker.StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        if _stays_in_app(input.workflow, input.task_queue):
            input.memo = {**(input.memo or {}), **self._memo}
        return await super().start_child_workflow(input)

    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        if input.memo:  # with none, the next run gets this one's
            input.memo = {**input.memo, **self._memo}
        super().continue_as_new(input)


def _stays_in_app(kind: str, task_queue: str | None) -> bool:
    """A user's workflow that names another queue may well mean to call another service."""
    return kind.startswith("stepwire.") or task_queue in (None, workflow.info().task_queue)


class _ActivityInbound(worker.ActivityInboundInterceptor):
    def __init__(self, next: worker.ActivityInboundInterceptor, owner: AppInterceptor) -> None:
        super().__init__(next)
        self._owner = owner

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        header = input.headers.get(APP_KEY)
        marked = AppIdentity.from_text(header.data.decode()) if header else None
        try:
            current_app.set(self._owner.own_app(marked, activity.info().task_queue))
        except ConfigurationError as error:
            log.error("%s", error)
            raise ApplicationError("Only another app's worker took this step.") from None
        return await super().execute_activity(input)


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


async def pollers_of(temporal: Client, task_queue: str) -> list[PollerInfo]:
    pollers: list[PollerInfo] = []
    for kind in (TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW, TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY):
        request = DescribeTaskQueueRequest(
            namespace=temporal.namespace,
            task_queue=TaskQueue(name=task_queue),
            task_queue_type=kind,
        )
        queue = await temporal.workflow_service.describe_task_queue(request, timeout=_RPC_TIMEOUT)
        pollers += queue.pollers
    return pollers


async def _apps_on(temporal: Client, task_queue: str) -> list[AppIdentity]:
    """The apps of the queue's pollers, those that polled last first."""
    pollers = await pollers_of(temporal, task_queue)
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
