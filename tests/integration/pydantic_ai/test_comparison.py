"""The same conversations through pydantic-ai alone and through stepwire."""

import pytest
from pydantic_ai import NativeOutput
from pydantic_ai.capabilities import ProcessHistory

from stepwire_temporal.testing.model import Reasoning, ToolCall, Usage
from tests.frameworks import FAILED, MORTAL, Answer, Deny, Turn, call, compare
from tests.integration.pydantic_ai import shop
from tests.integration.pydantic_ai.shop import SECRET, Ticket, alone, make_agent, served


def answer(title):
    return call("final_result", title=title)


def last_turns(messages):
    starts = [i for i, each in enumerate(messages) if each.parts[-1].part_kind == "user-prompt"]
    return messages[starts[-2:][0] :]


TEA, JAM = call("add", item="tea"), call("add", item="jam")
LOST = call("find", order=0)

CONVERSATIONS = {
    "tools and dependencies": (
        {},
        [
            Turn("Buy", [["One moment.", TEA, JAM], [call("charge", amount=2)] * 2, "Done."]),
            Turn("Find it", [[call("find", order=1), call("remind")], "Here."]),
            Turn("In French", [call("translate", text="tea"), "thé", "Thé."]),
        ],
    ),
    "waits": (
        {},
        [
            Turn("Refund", [[TEA, call("refund", order=1)], JAM, "Refunded."]),
            Turn("Again", [call("refund", order=2), "Sorry."], {"refund": Deny("Too late.")}),
            Turn("Pay", [[call("pay", amount=5), call("pay", amount=500)], call("close"), "Bye."]),
            Turn(
                "Sign",
                [[call("sign"), call("locate")], "Signed."],
                {"sign": Answer("Ann"), "locate": Answer({"city": "Oslo"})},
            ),
        ],
    ),
    "retries": (
        {},
        [
            Turn("Odd", [[call("nothing"), ToolCall("add", "{oops"), LOST], "Card 4111 is odd."]),
            Turn("Talk", ["A rude word.", "A kind word."]),
            Turn("Look", [LOST, LOST, LOST]),
        ],
    ),
    "a limit on requests": ({}, [Turn("Loop", [TEA] * 5)]),
    "a limit on tool calls": ({}, [Turn("Loop", [[TEA] * 2, [JAM] * 5])]),
    "an exception in a tool": ({}, [Turn("Check", [[call("verify"), TEA]])]),
    "an exception in a validator": ({}, [Turn("Tell", [TEA, "A leak."])]),
    "typed output": (
        {"output_type": Ticket, "retries": 2},
        [
            Turn("File it", ["In words.", answer("rude"), answer("Leak")]),
            Turn("Both", [[TEA, answer("Tea")]]),
            Turn("Too soon", [[LOST, answer("Lost")], answer("Found")]),
            Turn("Never", [call("final_result")] * 3),
        ],
    ),
    "an early end": (
        {"output_type": Ticket, "end_strategy": "early"},
        [
            Turn("Both", [[TEA, answer("Tea")]]),
            Turn("Wrong", [[JAM, call("final_result")], answer("Jam")]),
        ],
    ),
    "a history processor": (
        {"capabilities": [ProcessHistory(last_turns)]},
        [Turn("One", [TEA, "1."]), Turn("Two", ["2."]), Turn("Three", [JAM, "3."])],
    ),
    "the Responses API": (
        {"model": "openai:gpt-6-luna", "output_type": NativeOutput(Ticket)},
        [
            Turn("Buy", [[Reasoning("Hm.", signature="s1"), TEA, Usage(9, 3)], '{"title": "A"}']),
            Turn("More", ['{"title": "rude"}', '{"title": "B"}']),
        ],
    ),
    "Anthropic": (
        {"model": "anthropic:claude-sonnet-5-5"},
        [Turn("Buy", [[Reasoning("Hm.", signature="s1"), TEA], "Done."]), Turn("And?", ["No."])],
    ),
}
FAILING = ("retries", "a limit", "an exception", "typed output")


@pytest.mark.extended_except("tools and dependencies")
@pytest.mark.parametrize("name", CONVERSATIONS)
async def test_requests_executions_and_outputs_are_the_same(start_stack, journal, name):
    options, turns = CONVERSATIONS[name]
    agent = make_agent(**options)

    trace, client = await compare(await start_stack(served(agent)), journal, alone(agent), turns)

    assert trace.executions
    assert trace.outputs.count(FAILED) == name.startswith(FAILING)
    assert SECRET not in str([client.messages, [run.error for run in client.runs]])


@pytest.mark.extended
@pytest.mark.processes
@pytest.mark.timeout(600)  # a worker starts for each step
async def test_they_are_the_same_with_the_worker_killed_after_each_step(start_stack, journal):
    turns = [
        Turn("Buy tea, and refund", [[TEA, call("refund", order=1)], "A rude word.", "Done."]),
        Turn("File it", [LOST, [LOST, call("sign")], [JAM, answer("Jam")]], {"sign": Answer("A")}),
    ]
    spec = "tests.integration.pydantic_ai.shop:app"
    stack = await start_stack(spec, env={MORTAL: "1"}, local_patches=True)

    trace, client = await compare(stack, journal, alone(shop.agent), turns)

    assert trace.outputs == ["Done.", {"title": "Jam", "urgency": 1}]
    steps = {key: tries[0].start.label for run in client.runs for key, tries in run.steps.items()}
    died = {entry["step"] for entry in journal.entries("died")}
    assert len(steps) >= 14
    # A tool that raises has no result in the log until its workflow has heard of that.
    assert [label for key, label in steps.items() if key not in died] == ["find", "find"]
    await stack.assert_agreement(client)
