"""A user's own workflow, whose every move a test chooses. The moves are its second argument."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta

import httpx  # noqa: F401  (a one-file app imports such libraries beside its workflow)
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from stepwire import Invocation, Outcome
from stepwire_temporal import App, open_run, open_step

with workflow.unsafe.imports_passed_through():
    from tests.apps.journal import Journal


@dataclass
class Move:
    """One activity that writes `text`, or with no text, something that the workflow does."""

    text: str = ""
    do: str = ""
    gate: str = ""
    fail_inside: int = 0
    fail_after: int = 0
    local: bool = False
    attempts: int = 3
    timeout: float = 60
    survive: bool = False
    activity_id: str | None = None
    twice: bool = False
    chunks: list[dict] = field(default_factory=list)


@activity.defn
async def write(move: Move) -> Outcome:
    journal, attempt = Journal(), activity.info().attempt

    async def source():
        journal.record("wrote", text=move.text, attempt=attempt)
        yield move.text if attempt > move.fail_inside else f"failed {attempt}. "
        for chunk in move.chunks:
            yield chunk
        if attempt <= move.fail_inside:
            raise RuntimeError("The source broke.")

    async with open_step() as step:
        outcome = await step.pipe(source())
        if move.gate:
            await journal.pass_through(move.gate)  # deaf to the abort signal
            await step.send("Late. ")
    if move.twice:
        async with open_step() as step:
            await step.send("Again. ")
    if attempt <= move.fail_after:
        raise RuntimeError("The activity broke after its step.")
    return outcome


@activity.defn
async def side_effect() -> None:
    Journal().record("side effect")


@workflow.defn
class Scripted:
    @workflow.run
    async def run(self, invocation: Invocation, moves: list[Move]) -> list[str]:
        outcomes = []
        async with open_run(invocation) as run:
            for index, move in enumerate(moves):
                if move.do == "continue as new":
                    workflow.continue_as_new(args=[invocation, moves[index + 1 :]])
                elif move.do == "fail once" and workflow.info().attempt == 1:
                    raise ApplicationError("The first try failed.")
                elif move.do == "fail":
                    raise ApplicationError("No good.")
                elif move.do == "crash":
                    raise KeyError("a bug")
                elif move.do == "sleep":
                    await asyncio.sleep(3600)
                elif move.do == "wait for a signal":
                    await _signal_whatever_else_comes()
                elif move.do == "suspend":
                    run.suspend()
                elif move.do == "side effect":
                    await _have_side_effect()
                elif move.do == "report":
                    approved = [call.name for call in run.approved_calls]
                    outcomes.append(await _write(Move(f"{run.resumed} {approved}")))
                elif move.do == "report retry":
                    outcomes.append(await _write(Move(f"After {run.retries}.")))
                elif not move.do:
                    text = move.text.format(attempt=workflow.info().attempt)
                    outcomes.append(await _write(replace(move, text=text)))
        if any(move.do == "work below the block" for move in moves):
            await _have_side_effect()
        return outcomes


async def _signal_whatever_else_comes() -> None:
    signalled = asyncio.Event()
    workflow.set_signal_handler("go on", signalled.set)
    while not signalled.is_set():
        with suppress(asyncio.CancelledError):
            await signalled.wait()


async def _have_side_effect() -> None:
    await workflow.execute_activity(side_effect, start_to_close_timeout=timedelta(minutes=1))


async def _write(move: Move) -> str:
    options = {
        "activity_id": move.activity_id,
        "start_to_close_timeout": timedelta(seconds=move.timeout),
        "retry_policy": RetryPolicy(timedelta(milliseconds=50), maximum_attempts=move.attempts),
    }
    try:
        if move.local:
            options["local_retry_threshold"] = timedelta(milliseconds=1)
            return (await workflow.execute_local_activity(write, move, **options)).kind
        return (await workflow.execute_activity(write, move, **options)).kind
    except ActivityError:
        if not move.survive:
            raise
        return "failed"


app = App(workflow=Scripted, activities=[write, side_effect])
