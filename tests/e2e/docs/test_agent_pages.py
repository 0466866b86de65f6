"""The examples of the pages on agents, users and frameworks run."""

import asyncio
import importlib
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from stepwire_temporal import AgentAdapter, adapter_app
from stepwire_temporal.testing.model import ToolCall, Usage
from tests.e2e.docs.examples import names_of
from tests.e2e.docs.test_docs import python_examples
from tests.support import calls, eventually, texts


@pytest.fixture
def api_key(monkeypatch):
    """For the frameworks that make their client when an agent is defined."""
    monkeypatch.setenv("OPENAI_API_KEY", "unused")


async def ask(client, text):
    return await client.wait(await client.send(text))


@pytest.mark.parametrize("page", ["README.md", "docs/agents.md"])
async def test_the_agent(start_stack, save, page):
    stack = await start_stack(f"{save(page)}:agent", in_process=True)
    script = stack.model.on("Weather?", ToolCall("weather", {"city": "Oslo"}), "Clear.")
    client = await stack.client()

    await ask(client, "Weather?")

    assert texts(client) == ["Weather?", "Clear."]
    assert "clear in Oslo" in script.requests[1].tool_results[0]


@pytest.mark.extended
async def test_typed_output_of_any_size(start_stack):
    page = names_of("docs/agents.md")
    stack = await start_stack(page.triage)
    client = await stack.client()

    for complaint, title in [("Late", "A late parcel"), ("Later", "Very " * 10_000)]:
        ticket = page.Ticket(title=title, priority="low")
        stack.model.on(complaint, ToolCall("final_answer", ticket.model_dump()))
        assert await page.file_ticket(client, complaint) == ticket


class Database:
    """What the page on users leaves to the reader's own code."""

    def __init__(self):
        self.usage, self.replies = {}, {}

    async def orders(self, customer):
        return [f"{customer}-1"]

    async def api_key(self, tenant):
        return f"key-of-{tenant}"

    async def save_usage(self, tenant, key, tokens):
        self.usage[key] = tokens

    async def tokens_used(self, tenant):
        return sum(self.usage.values())

    async def save_reply(self, run_id, text):
        self.replies[run_id] = text


@pytest.mark.extended
async def test_users_and_hooks(start_stack, monkeypatch):
    async def find_user(token):
        ann = SimpleNamespace(id="ann", name="Ann", tenant="acme", roles=["customer"])
        return {"Bearer ann": ann}.get(token)

    database, headers = Database(), {"authorization": "Bearer ann"}
    shop = SimpleNamespace(find_user=find_user, connect=lambda: nullcontext(database))
    monkeypatch.setitem(sys.modules, "shop", shop)
    page = names_of("docs/users.md")
    stack = await start_stack(page.agent)
    script = stack.model.on("Orders?", ToolCall("list_orders", {}), ["One.", Usage(1_000_000, 1)])
    client = await stack.client("acme:ann:1", headers=headers)

    answered = await ask(client, "Orders?")
    refused, over = await ask(client, "My password is x"), await ask(client, "More")

    assert await page.authorize(SimpleNamespace(headers=headers), "acme:bo:1") is None
    assert "You help Ann." in str(script.requests[0].body)
    assert script.requests[0].headers["authorization"] == "Bearer key-of-acme"
    assert "ann-1" in script.requests[1].tool_results[0]
    assert refused.error == "Please do not send passwords."
    assert over.error == "This month's budget is spent."
    assert await eventually(lambda: database.replies) == {answered.id: "One."}

    told = asyncio.Queue()
    pending = [{"type": "tool-refund", "input": {"amount": 5}}]
    await page.notify(
        SimpleNamespace(caller="ann", pending=pending, deps=SimpleNamespace(notify=told.put))
    )
    assert told.get_nowait() == "ann waits for tool-refund: {'amount': 5}"


@pytest.mark.extended
async def test_pydantic_ai(start_stack, api_key):
    stack = await start_stack(names_of("docs/pydantic-ai.md").app)
    tea, jam = (ToolCall("add_to_cart", {"item": item}) for item in ("tea", "jam"))
    moves = [tea, jam, ToolCall("refund", {"order": "7"})]
    stack.model.on("Shop", *([move, Usage(10, 1)] for move in moves))
    client = await stack.client()

    run = await ask(client, "Shop")

    _, cart, refund = calls(client)
    assert cart["output"] == ["tea", "jam"]
    assert (run.status, refund["approval"]["approver"]) == ("suspended", "manager")


@pytest.mark.extended
async def test_a_wait_in_the_openai_agents_sdk(start_stack):
    stack = await start_stack(names_of("docs/openai-agents.md").travel)
    stack.model.on("Fly", ToolCall("book", {"city": "Oslo"}), ToolCall("refund", {"order": "7"}))
    client = await stack.client()

    await ask(client, "Fly")
    await client.wait(await client.answer(calls(client)[0]["toolCallId"], "2A"))

    booking, refund = calls(client)
    assert (booking["output"], refund["approval"]["approver"]) == ("Seat 2A to Oslo", "manager")


@pytest.mark.extended
async def test_langgraph(start_stack, api_key):
    page = names_of("docs/langgraph.md")
    stack = await start_stack(page.app)
    script = stack.model.on("Refund", ToolCall("refund", {"order": "7"}), "Done.")
    client = await stack.client()

    run = await ask(client, "Refund")
    await page.say_yes(client)
    await client.until(lambda: run.end)

    assert (run.status, script.requests[1].tool_results) == ("complete", ["Refunded 7."])


@pytest.mark.extended
async def test_a_frameworks_own_messages(start_stack):
    page, prompts = names_of("docs/adapters.md"), []

    class Framework(AgentAdapter):
        async def call_model(self, run, step, final_request):
            await page.call_framework(run, step, self)

        async def call_tool(self, run, step, call):
            raise NotImplementedError

        def convert(self, messages):
            return {"text": messages[0]["content"]}

        async def reply(self, past):
            prompts.append(past)
            return {"text": "Hello.", "signature": "abc"}

    client = await (await start_stack(adapter_app(Framework(), name="framework"))).client()

    for text in ("Hi", "Again"):
        await ask(client, text)

    assert texts(client) == ["Hi", "Hello.", "Again", "Hello."]
    assert prompts[1] == [{"text": "Hi"}, {"text": "Hello.", "signature": "abc"}, {"text": "Again"}]


@pytest.mark.extended
async def test_a_worker_of_ones_own(start_stack, tmp_path, monkeypatch):
    (tmp_path / "own_worker.py").write_text("\n".join(python_examples("docs/workflows.md")))
    monkeypatch.syspath_prepend(tmp_path)
    page = importlib.import_module("own_worker")
    stack = await start_stack(page.app, workers=0)
    worker = asyncio.create_task(page.run_worker(stack.temporal.address, stack.task_queue))
    try:
        client = await stack.client()
        await ask(client, "Hi")
    finally:
        worker.cancel()
        await asyncio.wait([worker])

    assert texts(client) == ["Hi", "You said: Hi "]
