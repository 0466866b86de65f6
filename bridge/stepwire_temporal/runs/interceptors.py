"""Carries the open run from a workflow to its activities, and keeps their exceptions private."""

from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any, NoReturn

from temporalio import activity, worker, workflow
from temporalio.exceptions import ApplicationError, CancelledError, FailureError

from stepwire.failures import ambient_run
from stepwire.sessions.agent.invocation import Invocation
from stepwire.sessions.feeds.runtime import Runtime, ambient_runtime
from stepwire_temporal.runs.context import (
    HEADER,
    SUBJECT_HEADER,
    ActivityContext,
    RunHeader,
    StepSlots,
    Subject,
    activity_context,
    current_subject,
    set_subject,
)
from stepwire_temporal.runs.failures import as_failure, describe
from stepwire_temporal.runs.payloads import RUN_ACTIVITIES
from stepwire_temporal.runs.workflow import PLUGIN_MARK, current_generation, run_of_workflow

_Start = worker.StartActivityInput | worker.StartLocalActivityInput

_OUR_PREFIX = "stepwire."


class WorkflowBug(Exception):
    """Stands in for an exception that fails a workflow's task, and not the workflow."""


class RunInterceptor(worker.Interceptor):
    """The worker interceptor that `StepwirePlugin` installs."""

    def __init__(self, get_runtime: Callable[[], Runtime | None]) -> None:
        self._get_runtime = get_runtime

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _ActivityInbound(next, self._get_runtime())

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        input.unsafe_extern_functions[PLUGIN_MARK] = lambda: None
        return _WorkflowInbound


class _WorkflowInbound(worker.WorkflowInboundInterceptor):
    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        super().init(_WorkflowOutbound(outbound))

    async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
        if subject := _subject_of_workflow(input):
            set_subject(subject)
        with _private_exceptions():
            return await super().execute_workflow(input)

    async def handle_signal(self, input: worker.HandleSignalInput) -> None:
        with _private_exceptions():
            await super().handle_signal(input)

    async def handle_update_handler(self, input: worker.HandleUpdateInput) -> Any:
        with _private_exceptions():
            return await super().handle_update_handler(input)


def _subject_of_workflow(input: worker.ExecuteWorkflowInput) -> Subject | None:
    """Any other workflow has one only from the time that it opens a run."""
    match input.args:
        case [Invocation(session_name=name), *_]:
            return Subject(name)
        case [{"session_name": str(name), "input_event_id": _}, *_]:  # it has no type hints
            return Subject(name)
    inherited = Subject.from_payload(input.headers.get(SUBJECT_HEADER))
    if inherited is None and workflow.info().workflow_type.startswith(_OUR_PREFIX):
        return Subject(getattr(input.args[0], "session_name", None) if input.args else None)
    return inherited


@contextmanager
def _private_exceptions() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_temporals = isinstance(error, FailureError) and not isinstance(error, ApplicationError)
        if is_temporals or current_subject() is None:
            raise
        if workflow.is_failure_exception(error):
            raise as_failure(error) from None
        raise WorkflowBug(describe(error)) from None


def _pass_subject_on(
    input: _Start | worker.StartChildWorkflowInput | worker.ContinueAsNewInput,
) -> None:
    if subject := current_subject():
        input.headers = {**input.headers, SUBJECT_HEADER: subject.to_payload()}


class _WorkflowOutbound(worker.WorkflowOutboundInterceptor):
    def __init__(self, next: worker.WorkflowOutboundInterceptor) -> None:
        super().__init__(next)
        self._local_count = 0
        self._slots = StepSlots()

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        return self._start(input, self.next.start_activity)

    def start_local_activity(
        self, input: worker.StartLocalActivityInput
    ) -> workflow.ActivityHandle[Any]:
        return self._start(input, self.next.start_local_activity)

    async def start_child_workflow(
        self, input: worker.StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        _pass_subject_on(input)
        return await super().start_child_workflow(input)

    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        _pass_subject_on(input)
        super().continue_as_new(input)

    def _start(
        self, input: _Start, start: Callable[[Any], workflow.ActivityHandle[Any]]
    ) -> workflow.ActivityHandle[Any]:
        # Inside a run, the run's header names the subject.
        if input.activity in RUN_ACTIVITIES or not run_of_workflow():
            _pass_subject_on(input)
        if input.activity in RUN_ACTIVITIES:
            return start(input)
        run, slot = run_of_workflow(), ""
        # Replay checks activity ids, so only those inside a run are ours to choose.
        if run:
            next_id = run._admit_activity()
            input.activity_id = input.activity_id or next_id
            slot = run._slots.next_for(input.activity_id)
        elif isinstance(input, worker.StartLocalActivityInput) and not input.activity_id:
            self._local_count += 1
            slot = f"local{self._local_count}"
        elif input.activity_id:
            slot = self._slots.next_for(input.activity_id)
        header = RunHeader(run.ref if run else None, current_generation(), slot)
        if header != RunHeader():
            input.headers = {**input.headers, HEADER: header.to_payload()}
        handle = start(input)
        if run and input.activity_id:
            run._fail_step_on_error(handle, input.activity, slot or input.activity_id)
        return handle


class _ActivityInbound(worker.ActivityInboundInterceptor):
    def __init__(self, next: worker.ActivityInboundInterceptor, runtime: Runtime | None) -> None:
        super().__init__(next)
        self._runtime = runtime
        self._context = ActivityContext()

    def init(self, outbound: worker.ActivityOutboundInterceptor) -> None:
        super().init(_ActivityOutbound(outbound, self._context))

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        self._context.header = RunHeader.from_payload(input.headers.get(HEADER))
        self._context.subject = subject = self._subject(input)
        if subject:
            ambient_run.set((subject.session, subject.run_id))
        activity_context.set(self._context)
        if input.executor is None:  # a thread's own event loop cannot use this one's connection
            ambient_runtime.set(self._runtime)
        try:
            return await super().execute_activity(input)
        except (Exception, BaseExceptionGroup, SystemExit) as error:
            is_cancel = isinstance(error, CancelledError) and activity.is_cancelled()
            # Temporal acts on these two by their class.
            if self._context.subject is None or is_cancel or isinstance(error, BrokenExecutor):
                raise
            raise as_failure(error) from None

    def _subject(self, input: worker.ExecuteActivityInput) -> Subject | None:
        if run := self._context.header.run:
            return Subject(run.session_name, run.run_id)
        if subject := Subject.from_payload(input.headers.get(SUBJECT_HEADER)):
            return subject
        return Subject() if activity.info().activity_type.startswith(_OUR_PREFIX) else None


class _ActivityOutbound(worker.ActivityOutboundInterceptor):
    def __init__(self, next: worker.ActivityOutboundInterceptor, context: ActivityContext) -> None:
        super().__init__(next)
        self._context = context

    def heartbeat(self, *details: Any) -> None:
        self._context.heartbeat_details = details
        super().heartbeat(*details)
