"""A run knows who asked for it, and its hooks are called however it ends."""

import asyncio
import threading
from dataclasses import replace
from datetime import timedelta

import pytest
from temporalio.common import RetryPolicy
from temporalio.worker import Worker

from stepwire import Caller, ConfigurationError, Refused
from stepwire.wire.events import UserPart
from stepwire.wire.values import File
from stepwire_temporal import Agent, App, Resident, Sessions, ToolContext, subagent, tool
from stepwire_temporal.app import as_app
from stepwire_temporal.runs.apps import find_workflow
from stepwire_temporal.runs.recovery import recover_run
from stepwire_temporal.testing import in_process
from stepwire_temporal.testing.model import Gate, Hang, HttpError, ToolCall, Usage
from tests.apps import hooks as own
from tests.apps.hooks import Recorder, authorize
from tests.support import calls, eventually, publish_only, texts

MODEL = "openai/scripted"
ANN = {"x-user": "ann", "x-tenant": "tenant-of-ann"}
BO = {"x-user": "bo", "x-tenant": "tenant-of-bo", "x-roles": "manager"}
TWICE = RetryPolicy(initial_interval=timedelta(milliseconds=10), maximum_attempts=2)


def prompted(stack):
    return str([request.body for request in stack.model.requests])


async def ask(client, text, **options):
    return await client.wait(await client.send(text, **options))


async def all_histories(stack, run_ids):
    temporal, stored = await stack.temporal_client(), b""
    for run_id in run_ids:
        for workflow_id in (run_id, f"{run_id}-hooks"):
            if await find_workflow(temporal, workflow_id):
                history = await temporal.get_workflow_handle(workflow_id).fetch_history()
                stored += b"".join(event.SerializeToString() for event in history.events)
    return stored


async def test_each_queued_run_has_its_own_callers_model_key_and_tools(start_stack):
    @tool
    def close_account() -> str:
        """Close it."""

    async def options(run):
        return {"api_key": f"key-{run.claims['tenant']}"}

    agent = Agent(
        model=lambda run: f"openai/for-{run.caller}",
        instructions=lambda run: f"Page {run.metadata.get('page')}",
        tools=lambda run: [close_account] if "manager" in run.roles else [],
        model_options=options,
        on_end=lambda run: None,
    )
    stack = await start_stack(agent, authorize=authorize)
    first = stack.model.on("First", ["One", gate := Gate()])
    second = stack.model.on("Second", HttpError(401, "Wrong key: key-tenant-of-bo"))
    ann = await stack.client(headers=ANN)
    bo = await stack.client(ann.name, headers=BO)

    run_ids = [await ann.send("First", metadata={"page": "/orders"})]
    await gate.reached()
    run_ids.append(await bo.send("Second"))
    gate.open()
    failed = await bo.wait(run_ids[1])

    (for_ann,), (for_bo,) = first.requests, second.requests
    assert (for_ann.body["model"], for_bo.body["model"]) == ("for-ann", "for-bo")
    assert for_ann.headers["authorization"] == "Bearer key-tenant-of-ann"
    assert "Page /orders" in str(for_ann.body) and "Page None" in str(for_bo.body)
    assert "close_account" in str(for_bo.body) and "close_account" not in str(for_ann.body)
    assert bo.messages[0]["metadata"] == {"page": "/orders"}
    assert failed.status == "error"
    assert "tenant-of" not in f"{await ann.export()} {stack.logs()}"
    assert b"tenant-of" not in await all_histories(stack, run_ids)


@pytest.mark.parametrize("claims", [{}, {"tenant": "other"}], ids=["no claims", "other claims"])
async def test_only_its_sender_gives_a_message_a_run(start_stack, claims):
    stack = await start_stack(Agent(MODEL), authorize=authorize, workers=0)
    ann, bo = await stack.client(headers=ANN), Caller("bo", claims=claims)
    event_id = await publish_only(ann, "From Ann")
    app = replace(as_app(stack.app), task_queue=stack.task_queue)
    temporal = await stack.temporal_client()

    async with Sessions(app, temporal=temporal, settings=stack.settings) as sessions:
        with pytest.raises(Refused, match="Only the sender"):
            await sessions.invoke(ann.name, bo, event_id)
        async with sessions.open(ann.name, bo) as session:
            await session.cancel()  # a run that was opened only to end would have no claims either
        assert not sessions.backend.watcher.awaits_run(ann.name, event_id)


@pytest.mark.extended
async def test_children_and_a_resumed_run_work_for_the_original_caller(start_stack):
    hooks, seen = Recorder(), []

    def note(context):
        seen.append((context.caller, context.claims["tenant"], context.metadata, context.deps))
        return "Done"

    @tool(approval=True)
    def refund(amount: int, context: ToolContext) -> str:
        """Refund."""
        return note(context)

    @tool(background=True)
    def audit(context: ToolContext) -> str:
        """Audit."""
        return note(context)

    helper = Agent(MODEL, instructions=note)
    tools = [refund, audit, subagent(helper, name="helper", description="Helps.")]
    stack = await start_stack(Agent(MODEL, tools=tools, **hooks.all), authorize=authorize)
    delegations = [ToolCall("helper", {"task": "Forbidden to users"}), ToolCall("audit", {})]
    stack.model.on("Refund", ToolCall("refund", {"amount": 500}), delegations, "Waiting.")
    ann = await stack.client(headers=ANN)
    bo = await stack.client(ann.name, headers=BO)

    run_id = await ann.send("Refund", metadata={"page": 1})
    (suspended,) = await eventually(lambda: hooks.suspensions)
    await stack.worker.stop()
    await stack.worker.start()
    await bo.until(lambda: calls(bo))
    await bo.approve(suspended.pending[0]["toolCallId"])
    (ended,) = await eventually(lambda: hooks.ends)

    assert (suspended.status, suspended.pending[0]["input"]) == ("suspended", {"amount": 500})
    assert (ended.run_id, ended.status, ended.caller) == (run_id, "complete", "ann")
    assert seen == [("ann", "tenant-of-ann", {"page": 1}, "the pool")] * 3
    assert hooks.lives == ["opened", "closed", "opened"]
    assert [message.text for _, message in hooks.inputs] == ["Refund"]
    assert len({usage.key for _, usage in hooks.usages}) == len(stack.model.requests)
    assert {run.claims["tenant"] for run, _ in hooks.usages} == {"tenant-of-ann"}
    assert len(hooks.suspensions) == 1


@pytest.mark.extended
async def test_on_end_is_called_for_runs_that_have_no_workflow_to_end_them(start_stack):
    hooks = Recorder()

    @tool(approval=True)
    def refund() -> str:
        """Refund."""

    stack = await start_stack(Agent(MODEL, tools=[refund], **hooks.all), authorize=authorize)
    stack.model.on("Refund", ToolCall("refund", {}))
    working = stack.model.on("Work", ["Half", Hang()])
    temporal = await stack.temporal_client()
    waiter, worker, early, lost = [await stack.client(headers=ANN) for _ in range(4)]

    suspended = await ask(waiter, "Refund")
    terminated = await worker.send("Work")
    await working.wait_for_request(1)
    await temporal.get_workflow_handle(terminated).terminate()
    await worker.wait(terminated)
    await stack.worker.stop()
    await waiter.cancel()
    unseen = await early.send("Forbidden, and stopped before any worker saw it")
    await early.cancel()
    await early.wait(unseen)
    never_begun = await lost.send("Hello")
    await temporal.get_workflow_handle(never_begun).terminate()
    await lost.wait(never_begun)
    await lost.delete()
    await stack.worker.start()
    following = await ask(early, "Hello")

    expected = {
        suspended.id: "cancelled",
        terminated: "error",
        unseen: "cancelled",
        never_begun: "deleted",
        following.id: "complete",
    }
    await eventually(lambda: len({run.run_id for run in hooks.ends}) == len(expected))
    assert {run.run_id: run.status for run in hooks.ends} == expected
    assert {run.claims["tenant"] for run in hooks.ends if run.caller} == {"tenant-of-ann"}
    assert "Forbidden" not in prompted(stack)
    assert list(early.refusals) == [early.messages[0]["id"]]


@pytest.mark.extended
async def test_hooks_that_fail_lose_nothing_and_leave_no_conversation_stuck(start_stack):
    hooks, failures, threads = Recorder(), [], set()

    def failing_once(name):
        def hook(*arguments):
            threads.add(threading.current_thread())
            if name not in failures:
                failures.append(name)
                raise OSError("the moderator's password")
            hooks.all[name](*arguments)

        return hook

    options = hooks.all | {name: failing_once(name) for name in ("on_usage", "on_end")}
    stack = await start_stack(Agent(MODEL, retry=TWICE, **options), authorize=authorize)
    stack.model.on("Hello", ["Hi", Usage(10, 2)])
    client = await stack.client(headers=ANN)

    poisoned, following = await ask(client, "Poison"), await ask(client, "Hello")
    await eventually(lambda: len(hooks.ends) == 2)

    assert (poisoned.status, following.status) == ("error", "complete")
    assert "Poison" not in prompted(stack) and len(stack.model.requests) == 1
    assert client.not_taken == {client.messages[0]["id"]: "refused"}
    assert [(usage.input_tokens, usage.estimated) for _, usage in hooks.usages] == [(10, False)]
    assert threading.current_thread() not in threads
    assert "password" not in str(await client.export())
    assert b"password" not in await all_histories(stack, [poisoned.id, following.id])


async def test_a_steer_is_unread_until_all_of_it_has_passed(start_stack):
    hooks = Recorder()

    async def steer(run, message_id, text):
        part = {"type": "text", "text": text}
        ids = {"event_id": message_id, "message_id": message_id, "ui_id": message_id}
        await client._feed.publish(UserPart(**ids, part=part, run_id=run.run_id))

    async def before_model(run):
        if not stack.model.requests:  # the step has begun, and has yet to read its prompt
            await steer(run, "late", "Forbidden, and just ahead of the prompt")

    async def on_input(run, message):
        if message.id == "late":
            await steer(run, "fine", "Be brief")
        elif message.text == "Again":
            await steer(hooks.inputs[0][0], "growing", "Harmless")
        elif message.text == "Harmless":  # a part can join a message that is being checked
            await steer(run, "growing", "Forbidden")
        await hooks.on_input(run, message)

    stack = await start_stack(Agent(MODEL, on_input=on_input, before_model=before_model))
    brief = stack.model.on("Be brief", "Yes")
    client = await stack.client()
    await ask(client, "Hello")
    await ask(client, "Again")

    assert "Forbidden" not in prompted(stack) and "Harmless" not in prompted(stack)
    assert len(brief.requests) == 1
    assert list(client.refusals) == ["late", "growing"]


@pytest.mark.extended
async def test_text_in_a_file_or_behind_a_stop_is_checked_too(start_stack):
    hooks, checking = Recorder(), asyncio.Event()

    async def on_input(run, message):
        if not checking.is_set():
            checking.set()
            await asyncio.Event().wait()
        await hooks.on_input(run, message)

    stack = await start_stack(Agent(MODEL, on_input=on_input))
    client = await stack.client()
    await client.send("Forbidden, and stopped while it is checked")
    await checking.wait()

    stopped = await client.stop("Sum up")
    attached = await ask(client, [await client.upload(b"Forbidden", "text/plain", "a.txt")])
    later = {"type": "file", "mediaType": "text/plain", "url": File(b"Later", "text/plain").url}
    missing = await ask(client, [later])
    image = {"type": "file", "mediaType": "image/png", "url": "https://shop.example/a.png"}
    named = await ask(client, [image | {"filename": "Forbidden.png"}])

    assert stopped.error == attached.error == named.error == "That is not allowed."
    assert "never uploaded" in missing.error
    assert stack.model.requests == []


@pytest.mark.extended
async def test_a_refused_message_interrupts_no_run_and_closes_no_request(start_stack):
    hooks, checking = Recorder(), Gate()

    @tool(approval=True)
    def refund() -> str:
        """Refund."""
        return "Refunded"

    async def on_input(run, message):
        if "slowly" in message.text:
            await checking.hold()
        await hooks.on_input(run, message)

    options = hooks.all | {"on_input": on_input}
    agent = Agent(MODEL, tools=[refund], overlap="interrupt", **options)
    stack = await start_stack(agent)
    stack.model.on("Refund", ["Looking", working := Gate(), ToolCall("refund", {})], "Done.")
    stack.model.on("Again", ToolCall("refund", {}))
    client, temporal = await stack.client(), await stack.temporal_client()

    run_id = await client.send("Refund")
    await working.reached()
    refused = [await ask(client, "Forbidden")]
    working.open()
    run = await client.wait(run_id)
    assert run.status == "suspended"

    slow = await client.send("Forbidden, and checked slowly")
    await checking.reached()
    # A gateway does this whenever a session has been quiet for a while.
    await recover_run(temporal, client._feed, run_id, as_app(agent).starter(temporal))
    checking.open()
    refused.append(await client.wait(slow))
    await client.approve(calls(client)[0]["toolCallId"])
    await client.until(lambda: run.end)

    assert (run.status, calls(client)[0]["output"]) == ("complete", "Refunded")
    assert [each.error for each in refused] == ["That is not allowed."] * 2
    assert "Forbidden" not in prompted(stack)

    closed = await ask(client, "Again")
    assert ((await ask(client, "Hello")).status, closed.status) == ("complete", "cancelled")
    await eventually(lambda: len({each.run_id for each in hooks.ends}) == 5)


@pytest.mark.extended
async def test_findings_and_a_residents_news_are_billed_to_their_caller(start_stack):
    hooks = Recorder()
    stack = await start_stack(Agent(MODEL, **hooks.all))
    stack.model.on("Disk full", ["Looking", Hang()])
    client = await stack.client()
    caller = Caller("pager", claims={"tenant": "acme"})

    options = {"merge": timedelta(0), "task_queue": stack.task_queue}
    await Resident(client.name, caller=caller, **options).notify("Disk full")
    await client.until(lambda: texts(client) == ["Disk full", "Looking"])
    run = await client.stop("Enough")
    (ended,) = await eventually(lambda: hooks.ends)

    assert len({usage.key for _, usage in hooks.usages}) == len(stack.model.requests) == 2
    assert {(run.caller, run.claims["tenant"]) for run, _ in hooks.usages} == {("pager", "acme")}
    assert ended.output == run.findings


@pytest.mark.extended
async def test_a_new_hook_bills_summaries_and_leaves_what_was_read(start_stack):
    hooks, plain = Recorder(), Agent(MODEL, name="app", prompt_tokens=2000)
    stack = await start_stack(plain)
    client = await stack.client()
    await ask(client, "Forbidden since. " + "word " * 700)
    await stack.worker.stop()
    app = replace(as_app(replace(plain, **hooks.all)), task_queue=stack.task_queue)

    async with in_process.worker(app):
        runs = [await ask(client, "More " + "word " * 700) for _ in range(2)]
        await eventually(lambda: len(hooks.ends) == 2)

    assert "compaction" in [tries[0].start.label for run in runs for tries in run.steps.values()]
    assert len({usage.key for _, usage in hooks.usages}) == len(stack.model.requests) - 1
    assert (len(hooks.inputs), client.refusals) == (2, {})


async def test_an_app_with_no_hooks_starts_no_workflow_for_them(start_stack):
    stack = await start_stack(Agent(MODEL))

    run = await ask(await stack.client(), "Hello")

    assert await find_workflow(await stack.temporal_client(), f"{run.id}-hooks") is None


@pytest.mark.extended
async def test_a_worker_that_lacks_the_apps_hooks_answers_nothing(start_stack):
    app = replace(own.chat, on_input=Recorder().on_input)
    stack = await start_stack(app, workers=0)
    client, temporal = await stack.client(), await stack.temporal_client()

    async with Worker(
        temporal, task_queue=stack.task_queue, workflows=[own.Chat], activities=[own.reply]
    ):
        run = await ask(client, "Forbidden")

    assert (run.status, stack.model.requests) == ("error", [])
    assert "await app.worker(client)" in str(stack.logs())


@pytest.mark.extended
async def test_an_activity_cannot_go_round_the_hooks_by_the_explicit_api(start_stack):
    app = App(workflow=own.Explicit, activities=[own.start], on_input=Recorder().on_input)
    stack = await start_stack(app)

    run = await ask(await stack.client(), "Forbidden")

    assert run.status == "error"
    assert "Use open_run in the workflow" in str(stack.logs())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Agent(MODEL, on_input=lambda message: None), r"function of \(run, message\)"),
        (lambda: Agent(MODEL, instructions=lambda: ""), r"function of \(run\)"),
        (lambda: App(workflow=own.Chat, on_end="save"), "on_end must be a function"),
        (
            lambda: subagent(Agent(MODEL, on_end=print), name="helper", description="Helps."),
            "cannot have on_end",
        ),
    ],
)
def test_a_hook_that_cannot_work_is_refused_at_start_up(make, reason):
    with pytest.raises(ConfigurationError, match=reason):
        make()


def test_claims_are_json_and_stay_out_of_what_is_shown():
    caller = Caller("ann", claims={"tenant": "acme"})

    assert "acme" not in f"{caller!r} {caller.client_id}"
    with pytest.raises(TypeError, match="must be JSON"):
        Caller("ann", claims={"pool": object()})
