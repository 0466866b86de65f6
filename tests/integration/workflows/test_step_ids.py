"""Step ids in a workflow that uses the explicit API, with no `open_run`."""

from datetime import timedelta
from uuid import uuid4

from temporalio import activity, workflow
from temporalio.worker import Worker

from stepwire_temporal import step_id_for


@activity.defn
async def own_step_id() -> str:
    return step_id_for("run")


@workflow.defn(sandboxed=False)
class Repeating:
    @workflow.run
    async def run(self) -> list[str]:
        options = {"activity_id": "answer", "start_to_close_timeout": timedelta(seconds=30)}
        return [await workflow.execute_activity(own_step_id, **options) for _ in range(3)]


async def test_an_activity_id_that_is_used_again_is_not_taken_for_a_retry(start_stack):
    stack = await start_stack("tests.apps.own:app", workers=0, gateways=0)
    temporal, queue = await stack.temporal_client(), stack.task_queue

    async with Worker(temporal, task_queue=queue, workflows=[Repeating], activities=[own_step_id]):
        ids = await temporal.execute_workflow(Repeating.run, id=str(uuid4()), task_queue=queue)

    assert ids == ["run-answer", "run-answer~2", "run-answer~3"]
