"""The plugin on a client and worker that the application builds itself."""

from datetime import timedelta
from uuid import uuid4

import pytest
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker

from stepwire import ConfigurationError, Invocation, Settings
from stepwire_temporal import StepwirePlugin, open_run, open_step
from stepwire_temporal.runs.payloads import OPEN

with workflow.unsafe.imports_passed_through():
    from tests.support import publish_only, texts

pytestmark = pytest.mark.stack("tests.apps.own:app", workers=0)


@activity.defn
async def greet() -> None:
    async with open_step() as step:
        await step.pipe(["Hello, ", "world."])


@workflow.defn(sandboxed=False)
class Greeting:
    @workflow.run
    async def run(self, invocation: Invocation, with_run: bool) -> None:
        timeout = timedelta(seconds=30)
        if not with_run:
            await workflow.execute_activity(greet, start_to_close_timeout=timeout)
        async with open_run(invocation):
            await workflow.execute_activity(greet, start_to_close_timeout=timeout)


class LoseFirstOpening(Interceptor):
    """The open activity does its work, and then its result is lost."""

    attempts = 0

    def intercept_activity(self, next):
        owner = self

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                result = await super().execute_activity(input)
                if activity.info().activity_type == OPEN:
                    owner.attempts += 1
                    if owner.attempts == 1:
                        raise RuntimeError("Lost on the way.")
                return result

        return Inbound(next)


async def run_greeting(stack, client, *, with_run=True, interceptors=(), **client_options):
    plugin = StepwirePlugin(settings=stack.settings)
    temporal = await Client.connect(stack.temporal.address, plugins=[plugin], **client_options)
    invocation = Invocation(client.name, await publish_only(client, "Hi"))
    parts = {"workflows": [Greeting], "activities": [greet], "interceptors": interceptors}
    async with Worker(temporal, task_queue=stack.task_queue, **parts):
        await temporal.execute_workflow(
            Greeting.run, args=[invocation, with_run], id=str(uuid4()), task_queue=stack.task_queue
        )


async def test_a_retried_open_activity_leaves_one_run(stack, stock):
    client = await stack.client()
    watcher = await stock(stack, client.name)
    interceptor = LoseFirstOpening()

    await run_greeting(stack, client, interceptors=[interceptor])

    await stack.assert_agreement(client)
    assert interceptor.attempts == 2
    assert [len(run.openings) for run in client.runs] == [1]
    await watcher.wait(client.runs[0].id, "complete")
    assert len(watcher.runs) == 1
    assert texts(client) == texts(watcher) == ["Hi", "Hello, world."]


async def test_the_users_own_payload_converter_is_kept(stack):
    client = await stack.client()

    await run_greeting(stack, client, data_converter=pydantic_data_converter)

    await stack.assert_agreement(client)
    assert texts(client) == ["Hi", "Hello, world."]


async def test_open_step_outside_a_run_names_the_mistake(stack, caplog):
    with pytest.raises(WorkflowFailureError):
        await run_greeting(stack, await stack.client(), with_run=False)

    assert "started inside open_run" in caplog.text


async def test_a_worker_with_no_channel_does_not_start(stack):
    plugin = StepwirePlugin(settings=Settings(relay_url=None, key=None, ably_api_key=None))
    temporal = await Client.connect(stack.temporal.address, plugins=[plugin])

    with pytest.raises(ConfigurationError, match="No channel is set"):
        await Worker(temporal, task_queue=stack.task_queue, activities=[greet]).run()


async def test_a_worker_without_the_plugin_names_the_mistake(stack):
    temporal = await Client.connect(stack.temporal.address)
    options = {"workflows": [Greeting], "workflow_failure_exception_types": [ConfigurationError]}

    async with Worker(temporal, task_queue=stack.task_queue, **options):
        with pytest.raises(WorkflowFailureError) as failure:
            await temporal.execute_workflow(
                Greeting.run,
                args=[Invocation("session", "event"), True],
                id=str(uuid4()),
                task_queue=stack.task_queue,
            )

    assert "client has StepwirePlugin" in failure.value.cause.message
