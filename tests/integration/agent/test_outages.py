"""A turn waits out an outage and falls back on other models, while a fault still fails fast."""

from datetime import timedelta
from itertools import pairwise

import pytest
from temporalio.common import RetryPolicy

from stepwire_temporal import Agent, AgentAdapter, ModelError, adapter_app
from stepwire_temporal.cli.display import blocks_of
from stepwire_temporal.loop import retries
from stepwire_temporal.testing.model import Cut, Gate, Hang, HttpError, Text, ToolCall, Usage
from tests.apps.agents import lookup
from tests.support import assert_all_agree, attempts, eventually, history_events, texts

MODELS = ["anthropic/scripted", "openai/scripted"]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """The default policy, with waits that start at 10 ms."""
    policy = RetryPolicy(timedelta(milliseconds=10), maximum_attempts=20)
    monkeypatch.setattr("stepwire_temporal.loop.activities.DEFAULT_RETRY", policy)
    monkeypatch.setattr(retries, "DEFAULT_RETRY", policy)


async def ask(client, text):
    return await client.wait(await client.send(text))


async def test_an_outage_is_outlasted_shown_and_can_be_stopped(start_stack):
    stack = await start_stack(Agent("openai/scripted"))
    busy = stack.model.on("Busy", *[HttpError(503)] * 3, ["Half", Cut()], HttpError(503), "Back.")
    limited = stack.model.on("Limited", HttpError(429, "org-7", headers={"Retry-After": "200"}))
    stack.model.on("Tomorrow", HttpError(429, headers={"Retry-After": "86400"}))
    client = await stack.client()

    run = await ask(client, "Busy")
    assert (run.status, run.outage, len(busy.requests)) == ("complete", None, 6)
    assert texts(client) == ["Busy", "Back."]

    run_id = await client.send("Limited")
    outage = await eventually(lambda: client.runs[-1].outage)
    (attempt,) = next(iter(client.runs[-1].steps.values()))
    assert outage.reason == "The model provider's rate limit was reached (HTTP 429)"
    assert outage.retry_at == attempt.ended_at + 200_000
    assert outage.reason in blocks_of(client.runs[-1])[-1].text
    await client.cancel()
    run = await client.wait(run_id)
    assert (run.status, run.outage, len(limited.requests)) == ("cancelled", None, 1)
    await history_events(stack, run_id)

    run = await ask(client, "Tomorrow")
    assert (run.status, attempts(run)[0].count("superseded")) == ("error", 1)  # and its seal
    assert "(HTTP 429). It asks for a wait of 1,440 minutes." in run.error
    await stack.assert_agreement(client)


class Failing(AgentAdapter):
    """Raises the errors that the test gives it, and then answers."""

    def __init__(self):
        self.errors = []

    async def call_model(self, run, step, final_request):
        if self.errors:
            raise self.errors.pop(0)
        await step.pipe("Fine.")

    async def call_tool(self, run, step, call):
        raise NotImplementedError


@pytest.mark.extended
async def test_any_adapter_waits_for_an_outage_but_not_for_a_fault(start_stack, monkeypatch):
    adapter = Failing()
    client = await (await start_stack(adapter_app(adapter))).client()

    async def outcome(errors):
        adapter.errors = [*errors]
        run = await ask(client, "Hi")
        return run.status, len(errors) - len(adapter.errors)

    def outages(count):
        return [ModelError("Overloaded", outage=True) for _ in range(count)]

    bugs = [KeyError("bug") for _ in range(5)]
    assert await outcome([*bugs[:2], *outages(3)]) == ("complete", 5)
    assert await outcome([*outages(2), *bugs]) == ("error", 5)
    assert await outcome([ModelError("No credit", retryable=False), *bugs]) == ("error", 1)
    monkeypatch.setattr(retries, "_OUTAGE_SECONDS", 0.01)
    assert await outcome(outages(5)) == ("error", 2)
    assert client.runs[-1].error.startswith("Overloaded. Reference:")


@pytest.mark.extended
async def test_attempts_that_time_out_are_few(start_stack):
    stack = await start_stack(Agent("openai/scripted", timeout=timedelta(seconds=0.3)))
    script = stack.model.on("Hi", Hang())

    run = await ask(await stack.client(), "Hi")

    assert run.status == "error"
    assert "timed out" in run.error
    assert len(script.requests) <= 3


async def test_the_next_model_takes_over_in_mid_reply(start_stack, stock):
    once = RetryPolicy(maximum_attempts=1)
    stack = await start_stack(Agent(MODELS, tools=[lookup], retry=once))
    gate = Gate()
    doomed = ["Doomed", gate, HttpError(529)]
    script = stack.model.on("Hi", doomed, [ToolCall("lookup", {"key": "k"}), Usage(9, 2)], "Found.")
    client = await stack.client()
    watcher = await stock(stack, client.name)

    run_id = await client.send("Hi")
    await watcher.until(lambda: texts(watcher) == ["Hi", "Doomed"])
    gate.open()
    run = await client.wait(run_id)

    assert texts(client) == ["Hi", "Found."]
    assert attempts(run) == [["superseded", "complete"], ["complete"], ["complete"]]
    assert [attempt.end.model for attempt in next(iter(run.steps.values()))] == MODELS
    assert [request.format for request in script.requests] == ["anthropic", "chat", "chat"]
    await ask(client, "Again")
    assert stack.model.requests[-1].format == "anthropic"
    await assert_all_agree(stack, client, watcher)


@pytest.mark.extended
async def test_silence_and_an_outage_of_every_model(start_stack):
    stack = await start_stack(Agent(MODELS, silence_timeout=timedelta(seconds=1)))
    silent = stack.model.on("Silent", ["Hm", Hang()], Text("Slow but never silent.", pace=0.3))
    limit = HttpError(429, headers={"Retry-After": "0.5"})
    down = stack.model.on("Down", limit, HttpError(401), "Back.")
    client = await stack.client()

    await ask(client, "Silent")
    await ask(client, "Down")

    assert texts(client) == ["Silent", "Slow but never silent.", "Down", "Back."]
    await silent.requests[0].wait_for_disconnect()
    assert [request.format for request in down.requests] == ["anthropic", "chat", "anthropic"]
    *_, (failed, retry) = pairwise(down.requests)
    assert retry.received_at - failed.received_at >= 0.5
