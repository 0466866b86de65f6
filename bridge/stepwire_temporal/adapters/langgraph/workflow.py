"""A graph's workflow and its one activity, which the graph's checkpoints make safe to retry."""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow

from stepwire import Invocation
from stepwire_temporal import ActivityPolicy, Overlap, current_run, open_run, uninterrupted
from stepwire_temporal.adapters.langgraph.attempt import Attempt
from stepwire_temporal.adapters.langgraph.driver.protocol import Driver
from stepwire_temporal.adapters.langgraph.store import NAMESPACE, Checkpoints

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
    """One invocation: from a message, or the answers to interrupts, until the graph stops."""

    @workflow.run
    async def run(self, invocation: Invocation) -> None:
        reading = workflow.start_local_activity(
            POLICY, None, result_type=GraphPolicy, start_to_close_timeout=timedelta(minutes=2)
        )
        policy: GraphPolicy = await uninterrupted(reading)
        expiry = timedelta(seconds=policy.expiry_seconds) if policy.expiry_seconds else None
        async with open_run(invocation, overlap=policy.overlap, approval_expiry=expiry):
            await workflow.execute_activity(RUN, **policy.activity.options())


@dataclass(frozen=True)
class GraphActivities:
    """The activities of one graph, which `driver` runs in this process or in a guest."""

    driver: Driver
    settings: GraphPolicy
    keep_history: bool
    is_guest: bool

    @activity.defn(name=POLICY)
    async def policy(self, _: None) -> GraphPolicy:
        return self.settings

    @activity.defn(name=RUN)
    async def run(self) -> None:
        async with current_run() as run, run.step(label="graph") as step:
            if not step.finished:
                checkpoints = Checkpoints(await run.state(NAMESPACE), self.keep_history)
                await Attempt(run, step, checkpoints).drive(self.driver, self.is_guest)
