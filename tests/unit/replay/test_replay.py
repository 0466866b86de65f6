"""Today's workflows replay recorded histories, so a deploy does not strand runs in flight.

If this fails, guard the change with `workflow.patched`. `make histories` records anew.
"""

from temporalio.worker import Replayer

from stepwire_temporal import Agent, StepwirePlugin
from stepwire_temporal.adapters.langgraph.workflow import GraphWorkflow
from stepwire_temporal.app import as_app, workflow_name
from stepwire_temporal.runs.guard import RunGuardWorkflow
from tests.unit.replay.histories import DIRECTORY, load

APP = as_app(Agent("openai/scripted"))
WORKFLOWS = [APP.workflow, *APP.workflows, GraphWorkflow]
PATHS = sorted(DIRECTORY.glob("*/*.json"))


async def failures(histories):
    replayer = Replayer(workflows=WORKFLOWS, plugins=[StepwirePlugin()])

    async def each():
        for history in histories:
            yield history

    async with replayer.workflow_replay_iterator(each()) as results:
        return [result.replay_failure async for result in results]


async def test_every_recorded_history_replays():
    outcomes = zip(PATHS, await failures(map(load, PATHS)), strict=True)

    assert {str(path.relative_to(DIRECTORY)): error for path, error in outcomes if error} == {}


def test_every_workflow_type_has_a_history():
    starts = [load(path).events[0].workflow_execution_started_event_attributes for path in PATHS]

    assert {start.workflow_type.name for start in starts} == {
        workflow_name(workflow) for workflow in [*WORKFLOWS, RunGuardWorkflow]
    }


async def test_a_history_that_other_code_made_does_not_replay():
    history = load(DIRECTORY / "plain" / "agent-1.json")
    for event in history.events:
        if event.HasField("activity_task_scheduled_event_attributes"):
            event.activity_task_scheduled_event_attributes.activity_type.name = "another"

    (error,) = await failures([history])

    assert "Nondeterminism" in str(error)
