"""Keeping a worker to its own app's work.

A workflow carries its app's name in its memo, and passes it on to its children and, in a header, to
its activities. Work with no name, such as a workflow that was started by hand, is any worker's.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from temporalio import activity, worker, workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from stepwire.errors import ConfigurationError
from stepwire_temporal.runs.naming import OUR_PACKAGES, name_in_module

log = logging.getLogger(__name__)

APP_KEY = "stepwire.app"
"""The key of the name, in a memo and in a header."""

current_app: ContextVar[str | None] = ContextVar(APP_KEY, default=None)
"""In an activity: the app that it works for."""

_NAMES = "__stepwire_apps"


def memo_for(app: str | None) -> dict[str, str] | None:
    return {APP_KEY: app} if app else None


async def app_of(described: WorkflowExecutionDescription) -> str | None:
    name: str | None = await described.memo_value(APP_KEY, None)
    return name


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


def workflow_name(workflow_class: type) -> str:
    definition = workflow._Definition.from_class(workflow_class)
    return (definition.name or "") if definition else ""


def name_of_workflow(workflow_class: type) -> str | None:
    """An app with a workflow of its own is named after that, which every worker of it knows."""
    if workflow_class.__module__.partition(".")[0] in OUR_PACKAGES:
        return None
    return name_in_module(workflow_class.__module__, workflow_name(workflow_class))


def names_of_workflows(classes: Sequence[type]) -> list[str]:
    """The names of all the apps that a gateway could make of these workflows."""
    return list(filter(None, map(name_of_workflow, filter(_may_take_invocation, classes))))


def _may_take_invocation(workflow_class: type) -> bool:
    """Two apps may share other workflows, such as one that sends mail."""
    definition = workflow._Definition.from_class(workflow_class)
    types = definition.arg_types if definition else []
    if not types:
        return types is None  # it has no annotations
    fields = getattr(types[0], "__dataclass_fields__", None)
    return "input_event_id" in fields if fields else types[0] not in (str, int)


class AppInterceptor(worker.Interceptor):
    """Names the work that a worker starts, and hands back any that has another app's name.

    Args:
        names: The worker's app. A gateway may start any of a worker's own workflows, so an app
            that was given no name has one for each. With none, the worker takes all work.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(dict.fromkeys(names))
        self.admitted = asyncio.Event()
        """Set once the worker has found that no other app has its task queue."""

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _ActivityInbound(next, self.names)

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        input.unsafe_extern_functions[_NAMES] = lambda: self.names
        return _WorkflowInbound


def _own(app: str | None, names: Sequence[str], task_queue: str) -> str | None:
    """The name under which a worker does work that is marked `app`. Raises if it may not."""
    if app and names and app not in names:
        raise ConfigurationError(
            f"This is work of the app {app!r}, so this worker of {names[0]!r} leaves it on the "
            f"task queue {task_queue!r}. Give each app a task_queue of its own. If they are one "
            f"app that was moved or renamed, set name={app!r}."
        )
    return app or (names[0] if len(names) == 1 else None)


class _WorkflowInbound(worker.WorkflowInboundInterceptor):
    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        # An error here fails the task, never the workflow, and before any of the workflow's code.
        marked, names = workflow.memo_value(APP_KEY, None), workflow.extern_functions()[_NAMES]()
        app = _own(marked, names, outbound.info().task_queue)
        super().init(_WorkflowOutbound(outbound, app) if app else outbound)


class _WorkflowOutbound(worker.WorkflowOutboundInterceptor):
    def __init__(self, next: worker.WorkflowOutboundInterceptor, app: str) -> None:
        super().__init__(next)
        self._app = app
        # Not through the payload converter, which is the user's.
        self._header = {APP_KEY: Payload(metadata={"encoding": b"binary/plain"}, data=app.encode())}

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
            input.memo = {**(input.memo or {}), APP_KEY: self._app}
        return await super().start_child_workflow(input)

    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        if input.memo:  # with none, the next run gets this one's
            input.memo = {**input.memo, APP_KEY: self._app}
        super().continue_as_new(input)


def _stays_in_app(kind: str, task_queue: str | None) -> bool:
    """A user's workflow that names another queue may well mean to call another service."""
    return kind.startswith("stepwire.") or task_queue in (None, workflow.info().task_queue)


class _ActivityInbound(worker.ActivityInboundInterceptor):
    def __init__(self, next: worker.ActivityInboundInterceptor, names: Sequence[str]) -> None:
        super().__init__(next)
        self._names = names

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        header = input.headers.get(APP_KEY)
        marked = header.data.decode() if header else None
        try:
            current_app.set(_own(marked, self._names, activity.info().task_queue))
        except ConfigurationError as error:
            log.error("%s", error)
            raise ApplicationError("Only another app's worker took this step.") from None
        return await super().execute_activity(input)
