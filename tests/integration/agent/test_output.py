"""Typed output, and what a tool adds to a reply: sources and data parts."""

import json
from dataclasses import replace
from datetime import timedelta
from typing import Literal

import pytest
from pydantic import BaseModel
from temporalio.common import RetryPolicy

from stepwire import Caller
from stepwire.errors import ConfigurationError
from stepwire_temporal import Agent, Sessions, ToolContext, subagent, tool
from stepwire_temporal.testing.model import ToolCall
from tests.e2e.client_js import driver
from tests.support import eventually, states, texts


class Ticket(BaseModel):
    title: str
    priority: Literal["low", "high"]
    tags: list[str] = []


TICKET = {"title": "Broken", "priority": "high", "tags": []}
searches = []


@tool(retry=RetryPolicy(initial_interval=timedelta(milliseconds=1)))
def search(query: str, context: ToolContext) -> str:
    """Search the help pages."""
    searches.append(query)
    attempt = searches.count(query)
    context.source(url="https://example.com/help", title="Help")
    context.source(url="https://example.com/help")
    context.source(title=f"{query} {attempt}")
    context.data("status", "looking", id=query)
    context.data("status", {"attempt": attempt}, id=query)
    context.data("typing", True, transient=True)
    if query == "flaky" and attempt == 1:
        raise ConnectionError
    return "Found."


agent = Agent("openai/scripted", tools=[search], output=Ticket, output_retries=2)
triage = subagent(
    Agent("openai/scripted", output=list[int]), name="triage", description="Sorts tickets."
)
optional = Agent("openai/scripted", tools=[triage], output=Ticket | None)


def answer(**changes):
    return ToolCall("final_answer", {"title": "Broken", "priority": "high"} | changes)


async def ask(client, text):
    return await client.wait(await client.send(text))


MODELS = {"chat": "openai/any", "responses": "openai/responses/any", "anthropic": "anthropic/any"}


@pytest.mark.extended_except("chat")
@pytest.mark.parametrize("api", MODELS)
async def test_a_wrong_or_missing_output_is_asked_for_again_within_a_limit(start_stack, api):
    stack = await start_stack(replace(agent, model=MODELS[api]))
    stack.model.strict = True
    client = await stack.client()
    wrong = stack.model.on("Wrong", answer(priority="BOGUS"), "It is urgent.", answer())
    never = stack.model.on("Never", *[answer(priority="BOGUS")] * 4)
    as_text = stack.model.on("Text", '{"title": 1}', f"```json\n{json.dumps(TICKET)}\n```")

    run = await ask(client, "Wrong")
    assert (run.status, run.output, len(wrong.requests)) == ("complete", TICKET, 3)
    assert (wrong.requests[0].format, stack.model.refusals) == (api, [])
    assert "priority: Input should be 'low' or 'high'" in wrong.requests[1].tool_results[0]
    assert "calling final_answer" in wrong.requests[2].prompt

    run = await ask(client, "Never")
    assert (run.status, run.output, len(never.requests)) == ("error", None, 3)
    assert "no valid output in 3 tries" in run.error

    assert (await ask(client, "Text")).output == TICKET
    assert "priority: Field required" in as_text.requests[1].prompt


@pytest.mark.extended
@pytest.mark.stack(agent)
async def test_every_reader_gets_the_output_that_followed_the_tools_results(stack):
    large = TICKET | {"title": "x" * 70_000}
    early = [ToolCall("search", {"query": "first"}), answer(title="A guess")]
    stack.model.on("Both", early, answer(tags='["a"]'))
    stack.model.on("Large", answer(**large))
    client = await stack.client()

    assert (await ask(client, "Both")).output == TICKET | {"tags": ["a"]}
    assert states(client) == ["output-available", "output-error", "output-available"]
    assert await client.load((await ask(client, "Large")).output) == large

    async with Sessions(agent) as sessions:
        run = await sessions.wait(client.name, client.runs[1].id)
        assert await sessions.load(client.name, run.output) == large

    async with driver.Node() as node:
        ours = driver.Client(node, client.name)
        await ours.connect({"gateway": stack.gateway.url, "session": client.name})
        try:
            runs = (await ours.rests("complete", "complete"))["runs"]
            assert runs[0]["output"] == client.runs[0].output
            assert await ours.load(runs[1]["output"]) == large
        finally:
            await ours.close()


@pytest.mark.extended
async def test_an_optional_output_and_a_sub_agents(start_stack):
    saved = {}
    stack = await start_stack(
        replace(optional, on_end=lambda run: saved.update({run.run_id: run.output}))
    )
    stack.model.on("Hello", "Which order?")
    script = stack.model.on("Sort", ToolCall("triage", {"task": "Rank them"}), answer())
    stack.model.on("Rank them", ToolCall("final_answer", {"value": [2, 1]}))
    client = await stack.client()

    run = await ask(client, "Hello")
    assert (run.status, run.output, texts(client)[-1]) == ("complete", None, "Which order?")
    assert (await ask(client, "Sort")).output == TICKET
    assert script.requests[1].tool_results == ["[2,1]"]
    await eventually(lambda: len(saved) == 2)
    assert [saved[run.id] for run in client.runs] == [None, Ticket(**TICKET)]


@pytest.mark.stack(agent)
async def test_a_retry_replaces_a_tools_sources_and_data(stack):
    flaky, again = (ToolCall("search", {"query": query}) for query in ("flaky", "again"))
    script = stack.model.on("Cite", flaky, again, answer())
    client = await stack.client()

    run = await ask(client, "Cite")

    parts = run.messages[0]["parts"]
    sources = [(part["type"], part["title"]) for part in parts if "sourceId" in part]
    assert sources == [
        ("source-url", "Help"),
        ("source-document", "flaky 2"),
        ("source-document", "again 1"),
    ]
    data = [part["data"] for part in parts if part["type"].startswith("data-")]
    assert data == [{"attempt": 2}, {"attempt": 1}, TICKET]
    assert "example.com" not in json.dumps(script.requests[-1].body)
    await stack.assert_agreement(client)


@pytest.mark.parametrize("output", [Caller.__init__, "Ticket", {"type": "object"}, ToolContext])
def test_an_output_that_is_no_json_type_is_refused(output):
    with pytest.raises(ConfigurationError, match="output must be a type"):
        Agent("openai/scripted", output=output)
