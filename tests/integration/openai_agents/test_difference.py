"""The same conversations through the SDK alone and through stepwire give the same trace."""

from functools import partial

import pytest
from agents import RunHooks, ToolExecutionConfig
from agents.run import ModelInputData

from stepwire_temporal.testing.model import Reasoning, ToolCall, Usage
from tests.frameworks import FAILED, MORTAL, Deny, Turn, call, compare, ran
from tests.integration.openai_agents.app import alone, make_app
from tests.integration.openai_agents.desk import discreet, run_config
from tests.support import calls

TEA, OSLO = call("add", item="tea"), call("weather", city="Oslo")
IN_CRM = ToolCall("find", {"name": "Bo"}, fields={"namespace": "crm"})
KEEP_IT = {"close_account": Deny("Keep it.")}

# Each has its turns and their outputs.
CONVERSATIONS = {
    "tools, their failures and guardrails, and the context": (
        [
            Turn(
                "Shop",
                [
                    [Reasoning("Both.", signature="sealed"), "On it.", TEA, OSLO, Usage(10, 5)],
                    [call("weather", city="Atlantis"), ToolCall("add", "{oops"), call("chart")],
                    "It is in the cart.",
                ],
            ),
            Turn(
                "Buy",
                [
                    [call("check_out"), call("account", user="admin"), call("account", user="bo")],
                    "Bought.",
                ],
            ),
        ],
        ["It is in the cart.", "Bought."],
    ),
    "approvals": (
        [
            Turn(
                "Refund",
                [
                    [call("refund", amount=5), call("refund", amount=500), call("close_account")],
                    "2",
                ],
                KEEP_IT,
            )
        ],
        ["2"],
    ),
    "approvals inside an agent that is a tool": (
        [
            Turn(
                "Ask billing",
                [
                    call("ask_billing", input="Pay out"),
                    [call("refund", amount=5), Usage(7, 1)],
                    [call("refund", amount=500), call("close_account")],
                    call("refund", amount=200),
                    "Paid.",
                    "It is paid.",
                ],
                KEEP_IT,
            )
        ],
        ["It is paid."],
    ),
    "approvals two agents down, in a tool that needs one too": (
        [
            Turn(
                "Ask the office",
                [
                    call("ask_office", input="Settle"),
                    call("ask_billing", input="Pay out"),
                    call("refund", amount=500),
                    *("Paid.", "Settled.", "It is settled."),
                ],
            )
        ],
        ["It is settled."],
    ),
    "a timeout and a namespace": (
        [Turn("Find", [[call("dawdle"), IN_CRM], "In Oslo."])],
        ["In Oslo."],
    ),
    "a handoff that a tool beside it disables": (
        [Turn("Pay", [TEA, [call("check_out"), call("pay")], "Billing here."])],
        ["Billing here."],
    ),
    "handoffs": (
        [
            Turn(
                "Bill",
                [[call("transfer_to_billing", topic="fees"), TEA, call("sum_up")], "Billing here."],
            ),
            Turn("Back", [call("transfer_to_desk"), TEA, call("start_afresh"), OSLO, "Afresh."]),
        ],
        ["Billing here.", "Afresh."],
    ),
    "a filter of the run's own items": (
        [Turn("Skip", [["First.", TEA], call("skip_ahead"), "Done."])],
        ["Done."],
    ),
    "a filter that reads the context, and then another": (
        [
            Turn("Hello", ["Hello."]),
            Turn(
                "Brief",
                [
                    *(TEA, call("brief"), call("refund", amount=5)),
                    *(call("transfer_to_desk"), call("skip_ahead"), OSLO, "Done."),
                ],
            ),
        ],
        ["Hello.", "Done."],
    ),
    "a nested history": ([Turn("Nest", [TEA, ["So.", call("sum_up")], OSLO, "Done."])], ["Done."]),
    "typed output": (
        [
            Turn("Type", [call("transfer_to_typist"), '{"city": "Oslo", "degrees": 3}']),
            Turn("Again", ['{"city": "Oslo"}']),
        ],
        [{"city": "Oslo", "degrees": 3}, FAILED],
    ),
    "a tool's result as the output": (
        [
            Turn("Tomorrow", [call("transfer_to_forecaster"), call("forecast", city="Oslo")]),
            Turn("And there?", [call("forecast", city="Roswell")]),
        ],
        [{"city": "Oslo", "degrees": 21}, FAILED],
    ),
    "a forced tool, and a function of its result": (
        [
            Turn(
                "Say",
                [
                    call("transfer_to_speaker"),
                    call("forecast", city="Nowhere"),
                    call("forecast", city="Oslo"),
                ],
            )
        ],
        ["21 in Oslo"],
    ),
    "chat completions": (
        [Turn("Old", [call("transfer_to_legacy"), ["Wait.", OSLO, OSLO], "Clear."])],
        ["Clear."],
    ),
    "a tool that ends the run": ([Turn("Audit", [call("audit")])], [FAILED]),
    "an unknown tool": ([Turn("Fly", [call("fly")])], [FAILED]),
}


class Watch(RunHooks):
    async def on_llm_start(self, context, agent, instructions, items):
        ran("run.on_llm_start", agent=agent.name, items=len(items))

    async def on_tool_end(self, context, agent, tool, result):
        ran("run.on_tool_end", name=tool.name, result=str(result))

    async def on_handoff(self, context, from_agent, to_agent):
        ran("run.on_handoff", source=from_agent.name, target=to_agent.name)

    async def on_agent_end(self, context, agent, output):
        ran("run.on_agent_end", agent=agent.name, requests=context.usage.requests)


async def explain(error):
    ran("explain", kind=error.kind, name=error.tool_name)
    return f"{error.tool_name}: {error.kind}"


def sign(data):
    ran("sign", has_hooks=bool(data.agent.hooks))
    return ModelInputData(data.model_data.input, f"{data.model_data.instructions} Be kind.")


OPTIONS = {
    "max_turns": 4,
    "hooks": Watch(),
    "error_handlers": {"max_turns": lambda data: "I give up."},
    "run_config": run_config(
        tool_execution=ToolExecutionConfig(max_function_tool_concurrency=1),
        tool_error_formatter=explain,
        tool_not_found_behavior="return_error_to_model",
        call_model_input_filter=sign,
        run_handoff_input_guardrails=True,
        output_guardrails=[discreet],
    ),
}
WITH_OPTIONS = {
    "calls in turn, of which one disables the next": (
        [
            Turn("Count", [[call("count"), call("count"), TEA], [call("check_out")] * 2, "Two."]),
            Turn("Bill", [call("transfer_to_billing", topic="fees"), "Billing here."]),
        ],
        ["Two.", "Billing here."],
    ),
    "guardrails after a handoff": (
        [
            Turn("Bill", [call("transfer_to_billing", topic="fees"), "Billing here."]),
            Turn("Back", [call("transfer_to_desk"), OSLO, "Clear."]),
            Turn("Bill", [call("transfer_to_billing", topic="fees"), "Billing here."]),
            Turn("My homework", [call("transfer_to_desk")]),
        ],
        ["Billing here.", "Clear.", "Billing here.", FAILED],
    ),
    "formatted errors": (
        [
            Turn("Fly", [call("fly"), [call("fly"), call("weather", city="Atlantis")], "No."]),
            Turn("Close", [call("close_account"), OSLO, "Kept."], {"close_account": Deny("")}),
            Turn(
                "Through billing",
                [call("ask_billing", input="Close"), call("close_account"), "No.", "Kept."],
                {"close_account": Deny("")},
            ),
        ],
        ["No.", "Kept.", "Kept."],
    ),
    "a limit of turns, across an approval": (
        [
            Turn("Again", [OSLO, call("refund", amount=500), OSLO, OSLO]),
            Turn("Well?", ["Sorry."]),
        ],
        ["I give up.", "Sorry."],
    ),
}


@pytest.mark.extended_except("the runner's options")
@pytest.mark.parametrize(
    ("options", "conversations"),
    [({}, CONVERSATIONS), (OPTIONS, WITH_OPTIONS)],
    ids=["defaults", "the runner's options"],
)
async def test_conversations(start_stack, journal, subtests, options, conversations):
    stack = await start_stack(make_app(**options), env=journal.env)
    journal.open("guardrail")
    for name, (turns, outputs) in conversations.items():
        with subtests.test(name):
            trace, client = await compare(stack, journal, partial(alone, **options), turns)
            assert trace.outputs == outputs
            assert "password" not in str([client.messages, [run.error for run in client.runs]])


@pytest.mark.extended
@pytest.mark.processes
async def test_with_the_worker_killed_after_each_step(start_stack, journal):
    spec = "tests.integration.openai_agents.app:app"
    stack = await start_stack(spec, env=journal.env | {MORTAL: "1"}, local_patches=True)
    first = [TEA, call("ask_billing", input="Pay"), call("transfer_to_billing", topic="fees")]
    turns = [Turn("All of it", [first, call("refund", amount=500), "Paid.", "Billing here."])]

    trace, client = await compare(stack, journal, alone, turns)

    assert trace.outputs == ["Billing here."]
    assert {each["state"] for each in calls(client)} == {"output-available"}
    await journal.wait_for("died", 10)
    assert len(client.runs[0].steps) == 10
