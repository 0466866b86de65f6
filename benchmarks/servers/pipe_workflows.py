"""Workflows that stream with no model: through stepwire, the bare hub and Workflow Streams."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.contrib.workflow_streams import WorkflowStream

from stepwire import Invocation
from stepwire_temporal import open_run

with workflow.unsafe.imports_passed_through():
    from benchmarks.tokens import Script

TASK_QUEUE = "pipe"
TOPIC = "tokens"
_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class Job:
    activity: str
    target: str
    script: Script


@dataclass(frozen=True)
class Turn:
    activity: str
    invocation: Invocation
    script: Script


@workflow.defn
class OneStep:
    @workflow.run
    async def run(self, turn: Turn) -> Any:
        async with open_run(turn.invocation):
            return await workflow.execute_activity(
                turn.activity, turn.script, start_to_close_timeout=_TIMEOUT
            )


@workflow.defn
class OneActivity:
    @workflow.run
    async def run(self, job: Job) -> None:
        await workflow.execute_activity(job.activity, job, start_to_close_timeout=_TIMEOUT)


@workflow.defn
class WithWorkflowStream:
    """It stays open for its subscriber, and is terminated."""

    def __init__(self) -> None:
        self.stream = WorkflowStream()

    @workflow.run
    async def run(self, job: Job) -> None:
        await workflow.execute_activity(job.activity, job, start_to_close_timeout=_TIMEOUT)
        await workflow.wait_condition(lambda: False)
