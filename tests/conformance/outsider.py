"""Workflows as an outsider writes them, on public names alone."""

from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy

from stepwire import Invocation, Outcome, ToolCall
from stepwire_temporal import App, current_run, open_run

QUICK = {
    "start_to_close_timeout": timedelta(minutes=1),
    "retry_policy": RetryPolicy(initial_interval=timedelta(milliseconds=20), maximum_attempts=2),
}

script = {}
"""What a test has the activities do: `bodies`, to run in turn, and `tool`, for any call."""


@activity.defn
async def count_bodies() -> int:
    return len(script["bodies"])


@activity.defn
async def run_body(index: int) -> Outcome | None:
    result = await script["bodies"][index]()
    script["results"].append(result)
    return result if isinstance(result, Outcome) else None


@activity.defn
async def run_tool(call: ToolCall) -> None:
    await script["tool"](call)


@workflow.defn
class Bodies:
    @workflow.run
    async def run(self, invocation: Invocation) -> None:
        async with open_run(invocation) as run:
            for index in range(await workflow.execute_activity(count_bodies, **QUICK)):
                outcome = await workflow.execute_activity(run_body, index, **QUICK)
                for call in outcome.calls if outcome else ():
                    await run.execute_tool(run_tool, call, **QUICK)


@activity.defn
async def reply() -> None:
    from openai import AsyncOpenAI

    async def words(messages):
        async with AsyncOpenAI(max_retries=0) as client:
            create = client.chat.completions.create
            async with await create(model="scripted", messages=messages, stream=True) as stream:
                async for chunk in stream:
                    yield (chunk.choices and chunk.choices[0].delta.content) or ""

    async with current_run() as run, run.step() as main:
        if not main.finished:
            step = await run.start_step("model")
            await step.pipe(words(await step.load_messages()))


@workflow.defn
class Chat:
    @workflow.run
    async def run(self, invocation: Invocation) -> None:
        async with open_run(invocation):
            await workflow.execute_activity(reply, heartbeat_timeout=timedelta(seconds=3), **QUICK)


scripted = App(workflow=Bodies, activities=[count_bodies, run_body, run_tool])
chat = App(workflow=Chat, activities=[reply])
