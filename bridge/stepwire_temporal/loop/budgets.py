"""Budgets that a sub-agent shares with all its descendants.

Each of them keeps what it has spent in a ledger record of the sub-agent's session, so that those
who work in parallel count each other's model calls.
"""

from collections.abc import Sequence
from itertools import chain

from stepwire.sessions.agent.run import AgentRun
from stepwire_temporal.loop.payloads import SharedBudget
from stepwire_temporal.runs.usage import tokens_used

SPENDING_RECORD = "child.spending"


async def claim_step(run: AgentRun, budgets: Sequence[SharedBudget], steps: int) -> str | None:
    """Ask to make the run's model call number `steps`. Returns which part has run out, if any."""
    await record_spending(run, budgets, steps)  # first, or two could each take the last step
    for budget in budgets:
        records = await run.feed.ledger.records.in_session(budget.session, SPENDING_RECORD)
        claimed, used = (sum(each.value[part] for each in records) for part in ("steps", "tokens"))
        lacks_steps = budget.steps is not None and claimed > budget.steps
        if lacks_steps or (budget.tokens is not None and used >= budget.tokens):
            await record_spending(run, budgets, steps - 1)
            return "steps" if lacks_steps else "tokens"
    return None


async def record_spending(run: AgentRun, budgets: Sequence[SharedBudget], steps: int) -> None:
    """Safe to repeat: it stores totals."""
    for budget in budgets:
        tokens = tokens_used(chain.from_iterable(run.record.steps.values()))
        spending = {"steps": steps, "tokens": tokens}
        await run.feed.ledger.records.put(budget.session, SPENDING_RECORD, run.id, spending)
