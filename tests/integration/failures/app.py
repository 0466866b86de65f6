"""An agent and workflows that fail in every way, with private text in each exception."""

import asyncio
from dataclasses import replace
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, CancelledError

from stepwire import Invocation, RunCancelled
from stepwire_temporal import Agent, App, Resource, ToolError, open_run, open_step, subagent, tool

with workflow.unsafe.imports_passed_through():
    from tests.apps.journal import Journal

PRIVATE = "Ann owes 500"
RETRY = RetryPolicy(
    timedelta(milliseconds=10), maximum_attempts=2, non_retryable_error_types=["LookupError"]
)


def raise_error(how: str) -> None:
    cause = OSError(f"{PRIVATE} ({how})")
    match how:
        case "plain":
            raise cause
        case "final type":
            raise LookupError(*cause.args)
        case "group":
            raise ExceptionGroup("tasks", [cause])
        case "tool error":
            raise ToolError("The bank declined.") from cause
        case "application error":
            raise ApplicationError("Try later.", {"code": 7}, type="Busy") from cause
        case "run cancelled":
            raise RunCancelled("Another run was stopped.") from cause
        case "typed as cancelled":
            raise ApplicationError("It was stopped.", type="RunCancelled") from cause
        case "temporal cancelled":
            raise CancelledError(*cause.args)


@tool
def fail(how: str) -> None:
    """Fail."""
    Journal().record(how)
    raise_error(how)


bench = Resource("bench", acquire=lambda lease: raise_error("plain"), release=lambda *_: None)


@tool(resources=[bench], at_most_once=True)
def measure() -> None:
    """Use the bench."""


def check_car(car: str) -> str:
    if car == "unknown":
        raise OSError(f"{PRIVATE} (validator)")
    return car


@tool
def model(car: Annotated[str, AfterValidator(check_car)]) -> str:
    """Name the car's model."""
    return "T"


helper = Agent(model="openai/scripted", retry=RETRY)
agent = replace(
    helper,
    tools=[fail, measure, model, subagent(helper, name="helper", description="Helps.")],
    tool_retry=RETRY,
    max_steps=2,
)


@activity.defn
async def work(how: str) -> None:
    Journal().record(how)
    raise_error(how)


@activity.defn
async def in_step(how: str) -> None:
    async with open_step():
        raise_error(how)


async def execute(function, how: str) -> None:
    timeout = timedelta(seconds=30)
    await workflow.execute_activity(
        function, how, start_to_close_timeout=timeout, retry_policy=RetryPolicy(maximum_attempts=1)
    )


@workflow.defn
class Errand:
    """Knows nothing of stepwire."""

    @workflow.run
    async def run(self, how: str) -> None:
        await execute(work, how)


@workflow.defn
class Failing:
    @workflow.run
    async def run(self, invocation: Invocation, where: str, how: str) -> None:
        timeout = timedelta(seconds=30)
        if where == "before the run":
            await execute(work, how)
        async with open_run(invocation):
            match where:
                case "step":
                    await execute(in_step, how)
                case "local activity":
                    await workflow.execute_local_activity(
                        work, how, start_to_close_timeout=timeout, retry_policy=RETRY
                    )
                case "child":
                    await workflow.execute_child_workflow(Errand.run, how)
                case "workflow":
                    raise_error(how)
                case "signal":
                    await asyncio.sleep(3600)
                case _:
                    await workflow.execute_activity(
                        work,
                        how,
                        task_queue=where,
                        start_to_close_timeout=timeout,
                        retry_policy=RETRY,
                    )

    @workflow.signal
    def poke(self, how: str) -> None:
        raise_error(how)


app = App(workflow=Failing, workflows=[Errand], activities=[work, in_step])
