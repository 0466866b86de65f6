"""A graph's tasks as steps of the run. This is the one place where an activity has several."""

import logging
from contextlib import suppress
from itertools import count
from typing import Any, cast

from stepwire.errors import InvalidInput, Refused
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.agent.step import Step
from stepwire.wire.chunks import Chunk
from stepwire.wire.events import StepEnd, StepReason

log = logging.getLogger(__name__)


class TaskSteps:
    """`main` is the activity's own step, which every retry takes over before it does anything."""

    def __init__(self, run: AgentRun, main: Step, rank: str) -> None:
        self._run = run
        self._main = main
        self._ranks = (f"{rank}.{number:06d}" for number in count())
        self._open: dict[str, Step] = {}

    def step_id(self, task: str) -> str:
        return f"{self._run.invocation_id}-{task}"

    async def tidy(self, saved_step: str | None) -> None:
        """Withdraw what earlier attempts showed and did not save."""
        run = self._run
        for step_id, (*_, attempt) in list(run.record.steps.items()):
            start = attempt.start
            is_ours = step_id.startswith(self.step_id("")) and step_id != self._main.id
            if not is_ours or attempt.status == "complete":
                continue
            if step_id != saved_step:
                # It stays open for the task's next try.
                task = step_id.removeprefix(self.step_id(""))
                await self.show(task, start.label or "", None)
            elif attempt.status == "active":
                end = run.event(StepEnd, step_id=step_id, start_serial=start.serial)
                await run.feed.publish(end)

    async def show(self, task: str, node: str, chunk: dict[str, Any] | None) -> None:
        """Publish a task's chunk or, with None, start its step again."""
        if chunk is None or task not in self._open:
            await self._start(task, node)
        if chunk is not None:
            self._open[task].write(cast(Chunk, chunk))

    def flash(self, data: Any) -> None:
        """Pass a custom event to live viewers."""
        try:
            self._main.write({"type": "data-custom", "data": data, "transient": True})
        except InvalidInput as error:
            log.warning("A graph's custom event was dropped: %s", error)

    async def flush(self, task: str) -> None:
        """Wait until all that a task has shown is stored."""
        if step := self._open.get(task):
            await step.pipe(())

    async def finish(self, task: str) -> None:
        if step := self._open.pop(task, None):
            await step.end()

    async def close(self, reason: StepReason | None, spare: str | None = None) -> None:
        """End the steps that are still open. That of `spare` is left to the retry."""
        for task in list(self._open):
            step = self._open.pop(task)
            if step.id == spare:
                step.abort_signal.abort("failed")
            with suppress(Refused):
                await step.end(reason)

    async def _start(self, task: str, node: str) -> None:
        if earlier := self._open.pop(task, None):
            earlier.abort_signal.abort("superseded")
            await earlier.end("failed")
        self._check()
        step = self._run.create_step(self.step_id(task), rank=next(self._ranks), label=node)
        await step.start()
        self._open[task] = step
        self._check()  # a takeover that came first in the log has been seen by now

    def _check(self) -> None:
        if self._main.abort_signal.aborted:
            self._run.check()
            raise Refused("A later attempt has taken over this step.")
