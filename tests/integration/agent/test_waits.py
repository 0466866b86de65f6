"""The edges of calls that wait, of listed tools and of adapters. The rest is in conformance/."""

import pickle
from dataclasses import replace

import pytest

from stepwire import ConfigurationError, Refused
from stepwire.fold.parts import NOT_RUN
from stepwire_temporal import Agent, Model, ToolPolicy, WaitFor, adapter_app, subagent, tool
from stepwire_temporal.testing.model import ToolCall
from tests.conformance.agents import example, tool_timeouts
from tests.integration.agent import waiting_apps
from tests.support import assert_all_agree, calls, states, texts

APPS = waiting_apps.__name__

pytestmark = pytest.mark.stack(in_process=True)


async def ask(stack, *moves):
    script = stack.model.on("Go", list(moves), "Done.")
    client = await stack.client()
    return client, await client.wait(await client.send("Go")), script


def call_id(client):
    return calls(client)[0]["toolCallId"]


@pytest.mark.stack(f"{APPS}:plain")
async def test_an_answer_may_be_none_or_large(stack):
    for answer in (None, "x" * 100_000):
        client, run, _ = await ask(stack, ToolCall("choose"))

        await client.wait(await client.answer(call_id(client), answer))

        assert run.status == "complete"
        assert await client.load(calls(client)[0]["output"]) == {"chosen": answer}


@pytest.mark.extended
@pytest.mark.stack(f"{APPS}:plain")
async def test_the_stock_client_can_answer_a_call_that_waits(stack, stock):
    client, run, script = await ask(stack, ToolCall("choose"))
    other = await stock(stack, client.name)
    await other.wait(run.id, "suspended")

    await other.answer(call_id(client), "red")

    assert (await script.wait_for_request(2)).tool_results == ['{"chosen":"red"}']
    await stack.assert_agreement(client)


@pytest.mark.extended
@pytest.mark.stack(f"{APPS}:brief")
async def test_a_wait_outlasts_continue_as_new(stack, stock):
    client, run, script = await ask(stack, ToolCall("choose"))
    assert (run.status, len(script.requests)) == ("suspended", 1)

    await client.wait(await client.answer(call_id(client), "red"))

    assert script.requests[1].tool_results == ['{"chosen":"red"}']
    await assert_all_agree(stack, client, await stock(stack, client.name))


@pytest.mark.stack(f"{APPS}:plain")
async def test_an_answer_is_no_result_if_the_call_never_runs_again(stack, stock):
    client, run, _ = await ask(stack, ToolCall("choose"), ToolCall("choose"))
    await client.answer(call_id(client), "red")

    await client.wait(await client.send("Never mind"))

    assert (run.status, states(client)) == ("cancelled", ["output-error"] * 2)
    assert "red" not in [message.get("content") for message in stack.model.requests[-1].messages]
    await assert_all_agree(stack, client, await stock(stack, client.name))


@pytest.mark.stack(f"{APPS}:plain")
async def test_a_call_that_only_waited_is_not_said_to_have_run(stack):
    client, _, _ = await ask(stack, ToolCall("wire"), ToolCall("choose"))

    await client.wait(await client.send("Never mind"))

    assert [call["errorText"] for call in calls(client)] == [NOT_RUN, NOT_RUN]


def test_a_browser_tool_takes_no_approval():
    with pytest.raises(ConfigurationError, match="cannot take an approval"):
        ToolPolicy(approval=True, browser=True)


@pytest.mark.stack(f"{APPS}:plain")
async def test_a_call_that_asked_for_approval_is_attempted_once_after_it(stack, journal):
    client, _, script = await ask(stack, ToolCall("wire"))

    await client.wait(await client.approve(call_id(client)))

    assert len(journal.entries("wire")) == 1
    assert "ConnectionError" in script.requests[1].tool_results[0]


@pytest.mark.extended
@pytest.mark.stack(f"{APPS}:plain")
async def test_a_call_can_wait_many_times(stack, stock):
    client, run, script = await ask(stack, ToolCall("book"))

    await client.wait(await client.approve(call_id(client)))
    assert (states(client), calls(client)[0]["question"]) == (["input-available"], {"ask": "day"})
    await client.wait(await client.answer(call_id(client), "Monday"))
    assert calls(client)[0]["question"] == {"ask": "hour"}
    other = await stock(stack, client.name)
    await other.wait(run.id, "suspended")
    await other.answer(call_id(client), 9)
    await client.until(lambda: states(client) == ["approval-requested"])
    await client.wait(await client.approve(call_id(client)))

    assert run.status == "complete"
    assert script.requests[1].tool_results == ['["Monday",9,"anonymous",2]']
    await assert_all_agree(stack, client, other)


@pytest.mark.stack(f"{APPS}:plain")
async def test_a_result_that_has_no_json_is_not_a_reason_to_run_again(stack, journal):
    _, _, script = await ask(stack, ToolCall("circle"))

    assert "The tool ran, but" in script.requests[1].tool_results[0]
    assert len(journal.entries("circle")) == 1


@pytest.mark.stack(f"{APPS}:listing")
async def test_a_listed_tool_keeps_its_policy_after_an_approval(stack, journal):
    client, run, _ = await ask(stack, ToolCall("transfer"))
    assert (states(client), len(journal.entries("listed"))) == (["approval-requested"], 1)

    await client.wait(await client.approve(call_id(client)))

    assert len(journal.entries("transfer")) == 1
    assert await tool_timeouts(stack, run.invocation_id) == [77]


@pytest.mark.stack(f"{APPS}:listing")
async def test_an_approved_tool_that_is_no_longer_listed_does_not_run(stack, journal):
    client, _, script = await ask(stack, ToolCall("transfer"))
    journal.open("withdrawn")

    await client.wait(await client.approve(call_id(client)))

    assert journal.entries("transfer") == []
    assert "no tool 'transfer' any more" in script.requests[1].tool_results[0]


@pytest.mark.stack(f"{APPS}:listing")
@pytest.mark.parametrize(
    ("fault", "problem"), [("clash", "are called 'choose'"), ("background", "Agent's own list")]
)
async def test_a_list_that_cannot_work_ends_the_run_and_logs_why(
    stack, journal, caplog, fault, problem
):
    journal.open(fault)

    _, run, _ = await ask(stack, ToolCall("lookup", {"key": "a"}))

    assert run.status == "error"
    assert "ConfigurationError" in run.error
    assert problem in caplog.text


@pytest.mark.stack(f"{APPS}:adapted")
async def test_the_loop_enforces_an_adapters_policies_and_calls_its_model_again(stack, journal):
    client, run, _ = await ask(stack, "unused")
    assert (run.status, states(client)) == ("suspended", ["approval-requested", "input-available"])
    assert journal.entries("call_tool") == []

    await client.answer("locate", "Oslo")
    await client.wait(await client.approve("transfer"))

    assert [(e["name"], e["approved"]) for e in journal.entries("call_tool")] == [
        ("transfer", True)
    ]
    assert [call["output"] for call in calls(client)] == ["moved", "Oslo"]
    assert (run.status, texts(client)[-1]) == ("complete", "Done.")


@pytest.mark.extended
async def test_the_manuals_tool_waits_only_above_its_limit(start_stack, tmp_path):
    app = "from stepwire_temporal import Agent\nagent = Agent('openai/scripted', tools=[pay])"
    (tmp_path / "paying.py").write_text(example("approvals.md", "def pay") + app)
    stack = await start_stack(f"{tmp_path / 'paying.py'}:agent", in_process=True)

    client, _, script = await ask(stack, *(ToolCall("pay", {"amount": n}) for n in (500, 5)))
    assert states(client) == ["approval-requested", "output-available"]
    await client.wait(await client.approve(call_id(client)))

    assert script.requests[1].tool_results == [f"Paid {n} to the usual account." for n in (500, 5)]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: adapter_app(waiting_apps.Scripted), "takes an instance"),
        (lambda: adapter_app(waiting_apps.plain), "subclass of AgentAdapter"),
        (lambda: adapter_app(waiting_apps.Scripted(), max_steps=0), "adapter_app: max_steps must"),
        (lambda: WaitFor("user"), "one of 'approval', 'client'"),
        (lambda: Agent(Model), "model must be an instance"),
        (lambda: Agent("m", tools=[waiting_apps.Listed]), "is not a tool"),
        (lambda: Agent("m", tools=[waiting_apps.plain]), "is not a tool"),
        (lambda: subagent(waiting_apps.plain, name="two words", description=""), "ASCII letters"),
    ],
)
def test_a_bad_definition_names_its_fault(make, problem):
    with pytest.raises(ConfigurationError, match=problem):
        make()


@pytest.mark.extended
async def test_steer_and_stop_go_by_what_the_app_declares(start_stack):
    stack = await start_stack(replace(waiting_apps.adapted, controls=False), in_process=True)
    client, run, _ = await ask(stack, "unused")

    with pytest.raises(Refused, match="Only the run of an Agent"):
        await client.stop("Enough.")

    assert run.status == "suspended"


def shout(text: str) -> str:
    return text.upper()


def test_an_agent_can_be_pickled_with_tools_of_every_kind():
    tools = [waiting_apps.choose, tool(shout, name="loud", approval=True), waiting_apps.helper]
    agent = Agent("openai/scripted", tools=[*tools, waiting_apps.Listed()], max_steps=3)

    copy = pickle.loads(pickle.dumps(agent))

    decorated, wrapped, child, _ = copy.tools
    assert (copy.max_steps, decorated, child.name) == (3, waiting_apps.choose, "helper")
    assert (wrapped.name, wrapped.policy, wrapped("a")) == ("loud", tools[1].policy, "A")
    assert copy.to_app().identity.name == agent.to_app().identity.name
