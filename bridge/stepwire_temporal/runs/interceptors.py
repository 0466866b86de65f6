"""Carries the open run from a workflow to its activities."""

from collections.abc import Callable
from typing import Any

from temporalio import worker, workflow

from stepwire.sessions.feeds.pool import FeedPool, ambient_pool
from stepwire_temporal.runs.context import HEADER, ActivityContext, Origin, activity_context
from stepwire_temporal.runs.contracts import RUN_ACTIVITIES
from stepwire_temporal.runs.scope import PLUGIN_MARK, current_generation, current_run

_Start = worker.StartActivityInput | worker.StartLocalActivityInput


class RunInterceptor(worker.Interceptor):
    def __init__(self, get_pool: Callable[[], FeedPool | None]) -> None:
        self._get_pool = get_pool

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _ActivityInbound(next, self._get_pool())

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        input.unsafe_extern_functions[PLUGIN_MARK] = lambda: None
        return _WorkflowInbound


class _WorkflowInbound(worker.WorkflowInboundInterceptor):
    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        super().init(_WorkflowOutbound(outbound))


class _WorkflowOutbound(worker.WorkflowOutboundInterceptor):
    _local_count = 0

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        return self._start(input, self.next.start_activity)

    def start_local_activity(
        self, input: worker.StartLocalActivityInput
    ) -> workflow.ActivityHandle[Any]:
        return self._start(input, self.next.start_local_activity)

    def _start(
        self, input: _Start, start: Callable[[Any], workflow.ActivityHandle[Any]]
    ) -> workflow.ActivityHandle[Any]:
        if input.activity in RUN_ACTIVITIES:
            return start(input)
        run, slot = current_run(), ""
        # Replay checks activity ids, so only those inside a run are ours to choose.
        if run:
            next_id = run._admit_activity()
            input.activity_id = input.activity_id or next_id
            slot = run._slot_for(input.activity_id)
        elif isinstance(input, worker.StartLocalActivityInput) and not input.activity_id:
            self._local_count += 1
            slot = f"local{self._local_count}"
        origin = Origin(run._ref if run else None, current_generation(), slot)
        if origin != Origin():
            input.headers = {**input.headers, HEADER: origin.to_payload()}
        handle = start(input)
        if run and input.activity_id:
            run._seal_on_failure(handle, input.activity, slot or input.activity_id)
        return handle


class _ActivityInbound(worker.ActivityInboundInterceptor):
    def __init__(self, next: worker.ActivityInboundInterceptor, pool: FeedPool | None) -> None:
        super().__init__(next)
        self._pool = pool
        self._context = ActivityContext()

    def init(self, outbound: worker.ActivityOutboundInterceptor) -> None:
        super().init(_ActivityOutbound(outbound, self._context))

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        self._context.origin = Origin.from_payload(input.headers.get(HEADER))
        activity_context.set(self._context)
        if input.executor is None:  # a thread's own event loop cannot use this one's connection
            ambient_pool.set(self._pool)
        return await super().execute_activity(input)


class _ActivityOutbound(worker.ActivityOutboundInterceptor):
    def __init__(self, next: worker.ActivityOutboundInterceptor, context: ActivityContext) -> None:
        super().__init__(next)
        self._context = context

    def heartbeat(self, *details: Any) -> None:
        self._context.heartbeat_details = details
        super().heartbeat(*details)
