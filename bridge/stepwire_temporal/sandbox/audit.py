"""The record of what a guest was allowed and denied."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from stepwire.errors import StepwireError
from stepwire.redaction import redact
from stepwire.sessions.agent.run import AgentRun
from stepwire_temporal.sandbox.identity import Principal

log = logging.getLogger(__name__)

_LONGEST_ACTION = 160
_DRAIN_SECONDS = 2


@dataclass(frozen=True)
class Decision:
    """With no `denial`, the action was allowed."""

    action: str
    denial: str | None = None

    def __str__(self) -> str:
        return f"denied {self.action}: {self.denial}" if self.denial else f"allowed {self.action}"


Audit = Callable[[Decision], None]


def decide(principal: Principal | None, action: str, denial: str | None) -> Decision:
    """Log a decision. `action` quotes the guest, so it is made short, inert and free of keys."""
    action = re.sub(r"sk-stepwire-\w*", "[placeholder]", action[: 4 * _LONGEST_ACTION])
    action = "".join(filter(str.isprintable, redact(action)))[:_LONGEST_ACTION]
    decision = Decision(action, denial)
    log.log(logging.WARNING if denial else logging.INFO, "%s, for %s", decision, principal)
    return decision


def principal_of(run: AgentRun) -> Principal:
    return Principal(run.session_name, run.invocation_id, run.caller)


@asynccontextmanager
async def timeline(run: AgentRun) -> AsyncIterator[Audit]:
    """A function that records each decision as a note of the run, without waiting for that."""
    waiting: asyncio.Queue[Decision | None] = asyncio.Queue()
    publishing = asyncio.create_task(_publish_all(run, waiting))
    try:
        yield waiting.put_nowait
    finally:
        waiting.put_nowait(None)
        with suppress(TimeoutError):
            await asyncio.wait_for(publishing, _DRAIN_SECONDS)


async def _publish_all(run: AgentRun, waiting: asyncio.Queue[Decision | None]) -> None:
    while True:
        batch = [await waiting.get()]
        while not waiting.empty():
            batch.append(waiting.get_nowait())
        if decisions := [decision for decision in batch if decision]:
            try:
                await run.note(*map(str, decisions), source="sandbox")
            except StepwireError as error:
                for decision in decisions:
                    log.warning("Not in the timeline of %s (%s) %s", run.id, error, decision)
        if None in batch:
            return
