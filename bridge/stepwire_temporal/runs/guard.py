"""Terminate and timeout run no workflow code, so a small child workflow outlives each parent."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from stepwire_temporal.runs.payloads import RECOVER, GuardInput


@workflow.defn(name="stepwire.guard", sandboxed=False)  # passed through, so a sandbox only costs
class RunGuardWorkflow:
    """A child of each run's workflow, which recovers the run once that workflow has closed.

    Terminate and timeout run no workflow code, but they do send a child its cancel.
    """

    @workflow.run
    async def run(self, guarded: GuardInput) -> None:
        with suppress(asyncio.CancelledError):
            await workflow.wait_condition(lambda: False)
        while seconds_to_expiry := await workflow.execute_local_activity(
            RECOVER,
            guarded,
            start_to_close_timeout=timedelta(minutes=2),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=5)),
        ):
            await workflow.sleep(seconds_to_expiry)
