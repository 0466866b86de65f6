"""A graph's workflow: one activity, which the graph's checkpoints make safe to retry."""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow

from stepwire.sessions.agent.invocation import Invocation
from stepwire_temporal.runs.payloads import ActivityPolicy, Overlap
from stepwire_temporal.runs.workflow import open_run, run_locally, uninterrupted

POLICY = "stepwire.graph.policy"
RUN = "stepwire.graph.run"


@dataclass(frozen=True)
class GraphPolicy:
    """The settings as they were when a workflow began, so that a deploy can change them."""

    activity: ActivityPolicy
    overlap: Overlap
    expiry_seconds: float | None


@workflow.defn(name="stepwire.graph")
class GraphWorkflow:
    """One invocation: from a message, or the answers to interrupts, to the graph's next rest."""

    @workflow.run
    async def run(self, invocation: Invocation) -> None:
        policy = await uninterrupted(run_locally(POLICY, None, GraphPolicy))
        expiry = timedelta(seconds=policy.expiry_seconds) if policy.expiry_seconds else None
        async with open_run(invocation, overlap=policy.overlap, approval_expiry=expiry):
            await workflow.execute_activity(RUN, **policy.activity.options())
