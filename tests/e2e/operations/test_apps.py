"""Two apps on one task queue: the second is refused, and neither does the other's work."""

import asyncio
from datetime import timedelta

import httpx
import pytest
from temporalio import activity, workflow
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client, ScheduleSpec
from temporalio.worker import Worker

from stepwire import ConfigurationError, Invocation, Refused, StepwireError
from stepwire_temporal import App, Gateway, Resident, StepwirePlugin, open_run, open_step
from stepwire_temporal.runs.apps import APP_KEY, app_of

with workflow.unsafe.imports_passed_through():
    from stepwire_temporal.testing.model import ToolCall
    from tests.support import calls, eventually, publish_only, texts

pytestmark = pytest.mark.processes  # each has an app.py of its own

SOURCE = '''
from stepwire_temporal import Agent, Resource, subagent, tool

desk = Resource("desk", acquire=lambda lease: "", release=lambda lease, handle: None)

@tool(resources=[desk])
def whose() -> str:
    """Tell whose data this is."""
    return "{owner}"

@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "{owner}"

@tool(task_queue="{owner_queue}")
def routed() -> str:
    """Tell whose data this is, from another queue."""
    return "{owner}"

helper = subagent(Agent("openai/scripted", tools=[whose]), name="helper", description="Helps.")
agent = Agent("openai/scripted", tools=[whose, pay, routed, helper])
'''


PAYROLL = '''
from stepwire_temporal import Agent, tool

@tool
def salary() -> str:
    """Tell a salary."""
    return "payroll"

agent = Agent("openai/scripted", tools=[salary])
'''


@pytest.fixture
def app_in(tmp_path):
    def write(folder, owner=None):
        (file := tmp_path / folder / "app.py").parent.mkdir(parents=True)
        file.write_text(SOURCE.format(owner=owner or folder, owner_queue=tmp_path.name))
        return f"{file}:agent"

    return write


async def asked(stack, tool="whose", **options):
    """A client that has asked for a call of `tool`."""
    stack.model.on(tool, lambda request: "Done." if request.tool_results else ToolCall(tool, {}))
    client = await stack.client(**options)
    await client.send(tool)
    return client


async def output(client):
    await client.until(lambda: client.runs and client.runs[-1].end)
    return calls(client)[-1]["output"]


async def forget_pollers(stack):
    """As Temporal does by itself, 5 minutes after a worker has gone."""
    await stack.temporal.restart()


async def test_a_second_app_is_refused_and_the_next_release_is_not(start_stack, app_in):
    stack = await start_stack(app_in("support/releases/1", "first release"))
    stack.app = app_in("hr")
    for start in (stack.add_worker, stack.add_gateway):
        with pytest.raises(StepwireError) as refusal:
            await start()
        [line] = str(refusal.value).splitlines()
        assert "belongs to the app 'support/app:agent', and this is 'hr/app:agent'" in line
        assert "task_queue= or --task-queue" in line

    client = await asked(stack, "pay")
    await client.until(lambda: client.runs and client.runs[0].status == "suspended")
    stack.app = app_in("support/releases/2", "second release")
    await stack.add_worker()
    await stack.worker.stop()
    await client.approve(calls(client)[0]["toolCallId"])

    assert await output(client) == "second release"


@pytest.mark.extended
async def test_a_second_image_with_the_same_path_is_refused(start_stack, image):
    def app_with(source):
        (file := image() / "app.py").write_text(source)
        return f"{file}:agent"

    stack = await start_stack(app_with(SOURCE.format(owner="support", owner_queue="unused")))
    stack.app = app_with(PAYROLL)
    for start in (stack.add_worker, stack.add_gateway):
        with pytest.raises(StepwireError, match=r"also called 'app:agent'.* name= and task_queue="):
            await start()

    next_release = SOURCE.replace("routed, helper]", "helper], instructions='Be kind.'")
    stack.app = app_with(next_release.format(owner="next release", owner_queue="unused"))
    await stack.add_worker()
    await stack.worker.stop()
    assert await output(await asked(stack)) == "next release"


@pytest.mark.extended
@pytest.mark.parametrize("is_edited", [False, True])
async def test_a_suspended_run_carries_on_after_its_file_is_renamed(
    start_stack, app_in, tmp_path, is_edited
):
    stack = await start_stack(app_in("shop"), **({"temporal": None} if is_edited else {}))
    client = await asked(stack, "pay")
    await client.until(lambda: client.runs and client.runs[0].status == "suspended")
    await asyncio.gather(stack.worker.stop(), stack.gateway.stop())

    file = (tmp_path / "shop/app.py").rename(tmp_path / "shop/main.py")
    if is_edited:
        file.write_text(file.read_text().replace("Pay.", "Pay up."))
        await forget_pollers(stack)
    stack.app = f"{file}:agent"
    _, gateway = await asyncio.gather(stack.add_worker(), stack.add_gateway())
    client = await stack.client(client.name, gateway=gateway)
    await client.approve(calls(client)[0]["toolCallId"])

    assert await output(client) == "shop"
    stack.model.on("Thanks", "Welcome.")
    assert (await client.wait(await client.send("Thanks"))).status == "complete"


@pytest.mark.extended
async def test_a_gateway_with_a_name_of_its_own_marks_work_with_its_workers(start_stack, tmp_path):
    """Or their next release, which is no copy of it any more, would leave that work."""
    (folder := tmp_path / "shop").mkdir()
    for file in ("worker.py", "web.py"):
        (folder / file).write_text(PAYROLL)
    stack = await start_stack(f"{folder}/worker.py:agent", gateways=0)
    stack.app = f"{folder}/web.py:agent"
    gateway = await stack.add_gateway()

    client = await asked(stack, "salary", gateway=gateway)

    assert await output(client) == "payroll"
    workflow = (await stack.temporal_client()).get_workflow_handle(client.runs[0].id)
    assert (await app_of(await workflow.describe())).name == "shop/worker:agent"


async def test_of_two_apps_that_start_together_one_runs(start_stack, app_in):
    stack = await start_stack(app_in("support"), workers=0, gateways=0)
    apps = [App(workflow=Chat, name=name, task_queue=stack.task_queue) for name in "abc"]
    workers = [await app.worker(await stack.temporal_client()) for app in apps]
    running = [asyncio.create_task(worker.run()) for worker in workers]

    await eventually(lambda: sum(task.done() for task in running) == 2)

    await eventually(lambda: sum(worker.is_running for worker in workers) == 1)
    await asyncio.gather(*(worker.shutdown() for worker in workers))
    outcomes = await asyncio.gather(*running, return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == ["NoneType", *["QueueTaken"] * 2]


@pytest.mark.extended
async def test_a_gateway_whose_queue_another_app_took_says_so(start_stack, app_in):
    stack = await start_stack(app_in("hr"), workers=0)
    stack.app = app_in("support")
    await stack.add_worker()
    client = await stack.client()
    body = {"sessionName": client.name, "inputEventId": await publish_only(client, "Hi")}

    async with httpx.AsyncClient(base_url=stack.gateway.url) as http:
        assert (await http.post("/api/chat", json=body)).status_code == 503
        assert (await http.get("/readyz")).status_code == 503
    assert "belongs to the app 'support/app:agent'" in stack.gateway.log
    assert not stack.model.requests


@pytest.mark.extended
async def test_work_waits_for_its_own_app_while_another_has_the_queue(start_stack, app_in):
    """Also what `stepwire dev` meets when it is started again with another app."""
    support, hr = app_in("support"), app_in("hr")
    stack = await start_stack(support, temporal=None)
    paying = await asked(stack, "pay")
    await paying.until(lambda: paying.runs and paying.runs[0].status == "suspended")
    await stack.worker.stop()
    waiting, told = await asked(stack), await stack.client()
    resident = Resident(
        told.name,
        merge=timedelta(0),
        temporal=await stack.temporal_client(),
        settings=stack.settings,
        task_queue=stack.task_queue,
    )
    await resident.notify("whose")

    await stack.gateway.stop()
    await forget_pollers(stack)
    stack.app = hr
    other_worker, other_gateway = await asyncio.gather(stack.add_worker(), stack.add_gateway())
    paying = await stack.client(paying.name, gateway=other_gateway)
    with pytest.raises(StepwireError):
        await paying.approve(calls(paying)[0]["toolCallId"])
    assert "belongs to the app 'support/app:agent'" in other_gateway.log
    assert await output(await asked(stack, gateway=other_gateway)) == "hr"
    with pytest.raises(Refused, match="belongs to the app 'support/app:agent'"):
        await resident.notify("More news")
    temporal = await stack.temporal_client()
    await asyncio.wait_for(handed_back(temporal, f"resident-{told.name}"), 30)
    assert "set name='support/app:agent'" in other_worker.log

    await asyncio.gather(other_worker.stop(), other_gateway.stop())
    await forget_pollers(stack)
    stack.app = support
    _, gateway = await asyncio.gather(stack.add_worker(), stack.add_gateway())
    assert [await output(each) for each in (waiting, told)] == ["support"] * 2
    paying = await stack.client(paying.name, gateway=gateway)
    stack.model.on("Hello?", "Yes.")
    await paying.wait(await paying.send("Hello?"))
    assert calls(paying)[0]["output"] == "support"


async def handed_back(temporal, workflow_id):
    async for event in temporal.get_workflow_handle(workflow_id).fetch_history_events(
        wait_new_event=True
    ):
        if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED:
            return


@pytest.mark.extended
async def test_a_routed_tool_is_not_run_by_another_apps_worker(start_stack, app_in, tmp_path):
    stack = await start_stack(app_in("support"))
    stack.app = app_in("hr")
    other = await stack.add_worker(f"--task-queue={tmp_path.name}")

    client = await asked(stack, "routed")

    await eventually(lambda: "work of the app 'support/app:agent'" in other.log)
    await client.cancel()
    await client.until(lambda: client.runs[0].end)
    assert "output" not in calls(client)[0]


@pytest.mark.extended
async def test_every_workflow_of_an_app_has_its_name(start_stack, app_in):
    stack = await start_stack(app_in("support"))
    stack.model.on("Delegate", ToolCall("helper", {"task": "whose"}), "Done.")
    stack.model.on("whose", ToolCall("whose", {}), "Done.")
    client, temporal = await stack.client(), await stack.temporal_client()
    resident = Resident(
        client.name,
        merge=timedelta(0),
        temporal=temporal,
        settings=stack.settings,
        task_queue=stack.task_queue,
    )
    schedule = await resident.schedule(client.name, ScheduleSpec(), "Delegate")
    await schedule.trigger()
    await output(client)
    await schedule.delete()

    names = {}
    async with asyncio.timeout(30):
        while len(names) < 6:  # the list lags behind
            async for each in temporal.list_workflows(f"TaskQueue = '{stack.task_queue}'"):
                names.setdefault(each.workflow_type, set()).add(await each.memo_value(APP_KEY, ""))
    kinds = ("agent", "guard", "keeper", "tether", "resident", "resident.alarm")
    assert names == {f"stepwire.{kind}": {"support/app:agent"} for kind in kinds}


@activity.defn
async def greet() -> None:
    async with open_step() as step:
        await step.pipe(["Hello."])


@workflow.defn(sandboxed=False)
class Chat:
    @workflow.run
    async def run(self, invocation: Invocation) -> None:
        async with open_run(invocation):
            if workflow.info().continued_run_id is None:
                workflow.continue_as_new(invocation)
            await workflow.execute_activity(greet, start_to_close_timeout=timedelta(seconds=30))


@workflow.defn(sandboxed=False)
class OtherChat:
    @workflow.run
    async def run(self, invocation: Invocation) -> None: ...


@workflow.defn(sandboxed=False)
class SendMail:
    @workflow.run
    async def run(self, address: str) -> None: ...


@pytest.mark.extended
@pytest.mark.parametrize("name", [None, "support"])
async def test_the_plugin_in_a_worker_of_ones_own(start_stack, name):
    stack = await start_stack("tests.apps.own:app", workers=0)
    client, queue = await stack.client(), f"{stack.task_queue}-own"

    async def own_worker(workflow_class, name):
        plugin = StepwirePlugin(name=name, settings=stack.settings)
        temporal = await Client.connect(stack.temporal.address, plugins=[plugin])
        workflows = [SendMail, workflow_class]
        return Worker(temporal, task_queue=queue, workflows=workflows, activities=[greet])

    app, temporal = App(workflow=Chat, name=name, task_queue=queue), await stack.temporal_client()
    gateway = Gateway(app, allow_anonymous=True, temporal=temporal, settings=stack.settings)
    body = {"sessionName": client.name, "inputEventId": await publish_only(client, "Hi")}
    async with await own_worker(Chat, name):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway)) as http:
            started = (await http.post("http://gateway/api/chat", json=body)).json()
        await client.wait(started["runId"])
        with pytest.raises(ConfigurationError, match=r"belongs to the app .* this is .*OtherChat"):
            async with await own_worker(OtherChat, None):
                await asyncio.Event().wait()
    await gateway.aclose()

    assert texts(client) == ["Hi", "Hello."]
    continued = await temporal.get_workflow_handle(started["invocationId"]).describe()
    assert (await app_of(continued)).name.endswith(name or "/test_apps:Chat")
