"""What `open_run` and `open_step` do for you, spelled out with the explicit API.

It needs no model: it shouts your message back.

    stepwire dev examples/explicit_api.py:app
"""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy

from stepwire import AgentSession, Invocation
from stepwire_temporal import App, step_id_for


@dataclass
class RunIds:
    session_name: str
    run_id: str
    invocation_id: str


@activity.defn
async def start_run(invocation: Invocation) -> RunIds:
    async with AgentSession(invocation.session_name) as session:
        run = session.create_run(invocation, invocation_id=activity.info().workflow_id)
        await run.start()
        return RunIds(session.name, run.id, run.invocation_id)


@activity.defn
async def shout(ids: RunIds) -> None:
    async with AgentSession(ids.session_name) as session:
        run = session.adopt_run(ids.run_id, ids.invocation_id)
        await run.load()
        # Every attempt at this activity has the same step id, so a retry replaces its text.
        async with run.create_step(step_id_for(ids.invocation_id)) as step:
            words = step.messages[-1]["content"].split()
            await step.pipe(f"{word.upper()}! " for word in words)


@activity.defn
async def end_run(ids: RunIds, error: str | None) -> None:
    async with AgentSession(ids.session_name) as session:
        run = session.adopt_run(ids.run_id, ids.invocation_id)
        await run.load()
        await run.end(error=error)


@workflow.defn
class Shouting:
    @workflow.run
    async def run(self, invocation: Invocation) -> None:
        timeout = timedelta(seconds=30)
        ids = await workflow.execute_activity(start_run, invocation, start_to_close_timeout=timeout)
        error: str | None = "The reply failed."
        try:
            await workflow.execute_activity(
                shout,
                ids,
                start_to_close_timeout=timeout,
                retry_policy=RetryPolicy(maximum_attempts=3),
            )
            error = None
        finally:
            await workflow.execute_activity(
                end_run, args=[ids, error], start_to_close_timeout=timeout
            )


app = App(workflow=Shouting, activities=[start_run, shout, end_run])
