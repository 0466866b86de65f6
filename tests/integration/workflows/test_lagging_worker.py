"""A workflow can continue as new on a worker whose copy of the session is behind."""

from dataclasses import replace

from temporalio.testing import ActivityEnvironment

from stepwire import AgentSession, Invocation
from stepwire.sessions.feeds.runtime import Runtime, ambient_runtime
from stepwire_temporal.runs.lifecycle import open_run_activity
from stepwire_temporal.runs.payloads import OpenRunInput
from tests.support import attempts, publish_only, texts


async def test_it_does_not_seal_a_step_whose_end_it_has_yet_to_hear_of(start_stack, monkeypatch):
    stack = await start_stack("tests.apps.own:app", workers=0, in_process=True)
    client, line = await stack.client(), await stack.proxy(stack.relay)
    invocation = Invocation(client.name, await publish_only(client, "Go"))
    lagging = Runtime(stack.settings.model_copy(update={"relay_url": line.url}))
    ambient_runtime.set(lagging)
    worker = ActivityEnvironment()
    worker.info = replace(worker.info, workflow_id="workflow")

    async with (
        AgentSession(client.name, settings=stack.settings) as session,
        lagging.feed(client.name) as feed,
    ):
        run = session.create_run(invocation, invocation_id="workflow")
        await run.start()
        async with run.create_step("step", rank="1") as step:
            await step.send("Done.")
            await feed.refresh()
            await line.hold(replies_only=True)

        # The worker stays behind until it either asks for news or acts on what it knows.
        steps_thought_open = []

        def releasing(method):
            async def call(*arguments, **options):
                steps_thought_open.append(len(feed.conversation.runs_by_id[run.id].active_attempts))
                await line.release()
                return await method(*arguments, **options)

            return call

        for name in ("refresh", "publish"):
            monkeypatch.setattr(feed, name, releasing(getattr(feed, name)))
        await worker.run(open_run_activity, OpenRunInput(invocation, "2"))
        assert steps_thought_open[0] == 1
        await run.end()
    await lagging.close()

    await stack.assert_agreement(client)
    assert (attempts(client.runs[0]), texts(client)) == ([["complete"]], ["Go", "Done."])
