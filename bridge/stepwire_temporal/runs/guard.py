"""A run's guard: the workflow that recovers the run once its own workflow has closed.

Terminate and timeout run no workflow code, but they do send a child its cancel, so a guard is
usually a child. That is three of Temporal Cloud's Actions, which a turn with one model call saves:
it starts none, and if it is terminated or times out, a worker finds that and starts one then.
"""

import asyncio
import logging
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from temporalio import workflow
from temporalio.client import Client, WorkflowExecution
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from stepwire_temporal.runs import payloads
from stepwire_temporal.runs.apps import app_of, memo_for, quoted
from stepwire_temporal.runs.starter import RPC_TIMEOUT
from stepwire_temporal.runs.workflow import run_locally

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 10
_SWEEP_OVERLAP = timedelta(minutes=10)  # Temporal's list lags, and its clock is not ours


@workflow.defn(name=payloads.GUARD_WORKFLOW, sandboxed=False)  # passed through, so it only costs
class RunGuardWorkflow:
    @workflow.run
    async def run(self, guarded: payloads.GuardInput) -> None:
        if workflow.info().parent:
            with suppress(asyncio.CancelledError):
                await workflow.wait_condition(lambda: False)
        while seconds := await run_locally(payloads.RECOVER, guarded, float):
            await workflow.sleep(seconds)


async def sweep_terminated(temporal: Client, task_queue: str) -> None:
    """For as long as a worker runs: give a guard to each run whose workflow was cut short.

    The first look covers all that Temporal remembers, as no worker may have been up until now.
    """
    queue = quoted(task_queue)
    cut_short = f"TaskQueue = {queue} AND ExecutionStatus IN ('Terminated', 'TimedOut')"
    query, guarded, logged = cut_short, set[str](), None
    while True:
        since = (datetime.now(UTC) - _SWEEP_OVERLAP).isoformat(timespec="seconds")
        try:
            listed = set()
            async for closed in temporal.list_workflows(query, rpc_timeout=RPC_TIMEOUT):
                if closed.run_id not in guarded:
                    await _guard(temporal, closed)
                    guarded.add(closed.run_id)
                listed.add(closed.run_id)
            query, guarded, logged = f"{cut_short} AND CloseTime > '{since}'", listed, None
        except Exception as error:
            if str(error) != logged:
                log.warning("Could not look for terminated workflows: %s", error)
            logged = str(error)
        await asyncio.sleep(_SWEEP_SECONDS)


async def _guard(temporal: Client, closed: WorkflowExecution) -> None:
    try:
        session_name = await closed.memo_value(payloads.SESSION_MEMO, "")
    except Exception as error:  # as with a key that is gone, which must not hold up the others
        log.warning("Could not read the memo of workflow %s: %s", closed.id, error)
        return
    if session_name:
        ref = payloads.RunRef(session_name, closed.id, closed.id)
        with suppress(WorkflowAlreadyStartedError):  # by the run itself, or by another worker
            await temporal.start_workflow(
                RunGuardWorkflow.run,
                payloads.GuardInput(ref, closed.workflow_type),
                id=payloads.guard_workflow_id(closed.id, closed.run_id),
                task_queue=closed.task_queue,
                memo=memo_for(await app_of(closed)),
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                rpc_timeout=RPC_TIMEOUT,
            )
