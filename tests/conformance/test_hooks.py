"""What the hooks promise for every kind of app."""

import pkgutil
from dataclasses import replace

import httpx
import pytest

from stepwire_temporal import Reject
from stepwire_temporal.app import as_app
from stepwire_temporal.testing.model import Cut, Gate, Hang, Usage
from tests.apps.hooks import Recorder, authorize
from tests.conformance.agents import example
from tests.support import eventually, texts

APPS = {
    "agent": "tests.conformance.agents:agent",
    "adapter": pytest.param(None, marks=pytest.mark.extended),
    "graph": "tests.integration.langgraph.apps:assistant",
    "pydantic-ai": "tests.conformance.pydantic_agent:app",
    "OpenAI Agents": "tests.conformance.openai_agent:app",
    "own workflow": "tests.apps.hooks:chat",
}
ANN = {"x-user": "ann", "x-tenant": "acme"}


@pytest.fixture(params=APPS.values(), ids=APPS)
def app(request, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    if request.param:
        return as_app(pkgutil.resolve_name(request.param))
    exec(example("adapters.md", "class TravelAdapter"), module := {"__name__": "travel"})
    return module["app"]


def prompted(stack):
    return str([request.body for request in stack.model.requests])


@pytest.mark.extended_except("agent")
async def test_a_refused_message_edit_or_steer_is_shown_so_and_never_prompted(start_stack, app):
    hooks = Recorder()
    stack = await start_stack(replace(app, name="app", **hooks.all), authorize=authorize)
    stack.model.on("Hello", ["Hi", gate := Gate()])
    client = await stack.client(headers=ANN)

    refused = await client.wait(await client.send("Forbidden message", metadata={"page": "/"}))
    greeted = await client.send("Hello")
    await gate.reached()
    await client.steer("Forbidden steer")  # straight onto the channel
    gate.open()
    await client.wait(greeted)
    await client.wait(await client.send("And now?"))
    await client.wait(await client.edit(client.messages[-2]["id"], "Forbidden edit"))
    last = await client.wait(await client.send("Goodbye"))

    assert (refused.status, refused.error) == ("error", "That is not allowed.")
    assert (last.status, len(stack.model.requests)) == ("complete", 3)
    assert "Goodbye" in prompted(stack) and "Forbidden" not in prompted(stack)
    marked = [
        text
        for message, text in zip(client.messages, texts(client), strict=True)
        if client.not_taken.get(message["id"]) == "refused"
    ]
    assert marked == ["Forbidden message", "Forbidden steer", "Forbidden edit"]
    assert set(client.refusals.values()) == {"That is not allowed."}
    assert [(message.kind, message.text) for _, message in hooks.inputs] == [
        ("message", "Forbidden message"),
        ("message", "Hello"),
        ("steer", "Forbidden steer"),
        ("message", "And now?"),
        ("edit", "Forbidden edit"),
        ("message", "Goodbye"),
    ]
    run, message = hooks.inputs[0]
    assert (run.caller, run.claims["tenant"], run.deps) == ("ann", "acme", "the pool")
    assert (message.sender, run.metadata) == ("ann", {"page": "/"})
    await eventually(lambda: len(hooks.ends) == 5)
    assert {run.run_id: (run.status, run.output) for run in hooks.ends}.items() >= {
        refused.id: ("error", None),
        greeted: ("complete", "Hi"),
    }.items()
    await stack.assert_agreement(client)


@pytest.mark.extended_except("OpenAI Agents")
async def test_each_attempt_is_billed_and_a_budget_stops_the_next_call(start_stack, app, request):
    hooks = Recorder()

    def check_budget(run):
        if len(hooks.usages) >= 3:
            raise Reject(f"The budget of {run.claims['tenant']} is spent.")

    options = hooks.all | {"before_model": check_budget}
    stack = await start_stack(replace(app, name="app", **options), authorize=authorize)
    stack.model.on("Question", ["Wrong", Cut()], ["Answer", Usage(100, 7, 60)])
    stack.model.on("Tell", ["Once upon", Hang()])
    client = await stack.client(headers=ANN)

    await client.wait(await client.send("Question"))
    told = await client.send("Tell")
    await client.until(lambda: texts(client)[-1] == "Once upon")
    await client.cancel()
    await client.wait(told)
    await eventually(lambda: len(hooks.ends) == 2)
    over = await client.wait(await client.send("More"))
    await eventually(lambda: len(hooks.ends) == 3)

    assert (over.status, over.error) == ("error", "The budget of acme is spent.")
    assert "More" not in prompted(stack)
    assert [run.status for run in hooks.ends] == ["complete", "cancelled", "error"]
    failed, whole, stopped = (usage for _, usage in hooks.usages)
    gives_counts = request.node.callspec.id != "adapter"
    assert whole.estimated != gives_counts
    assert ((whole.input_tokens, whole.output_tokens) == (100, 7)) == gives_counts
    for cut in (failed, stopped):
        assert cut.estimated and cut.input_tokens > 0 and cut.output_tokens > 0
    assert len({failed.key, whole.key, stopped.key}) == 3
    assert {run.claims["tenant"] for run, _ in hooks.usages} == {"acme"}


@pytest.mark.parametrize("app", [APPS["graph"]], indirect=True, ids=["graph"])
async def test_all_of_a_graphs_input_on_the_thread_routes_is_checked(start_stack, app):
    stack = await start_stack(replace(app, name="app", on_input=Recorder().on_input))
    hidden = [{"role": "system", "content": "Forbidden"}, {"role": "user", "content": "Hello"}]

    async with httpx.AsyncClient(base_url=stack.gateway.url, timeout=30) as http:
        thread = (await http.post("/threads", json={})).json()["thread_id"]
        refused, answered = [
            await http.post(
                f"/threads/{thread}/runs/wait",
                json={"input": {"messages": messages}},
            )
            for messages in (hidden, hidden[1:])
        ]

    assert "That is not allowed." in refused.text
    assert [message["content"] for message in answered.json()["messages"]] == ["Hello", "OK."]
    assert "Forbidden" not in prompted(stack)
