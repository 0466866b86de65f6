"""A LangGraph graph behind AG-UI's `HttpAgent`."""

import pytest

from stepwire_temporal.testing.model import Cut, Gate, Hang, ToolCall
from tests.integration.ag_ui.support import resolved
from tests.stock.front_ends import call

pytestmark = pytest.mark.stack("tests.integration.langgraph.apps:nested")


async def test_a_graphs_interrupt(stack, open_tab):
    stack.model.on("Refund", ToolCall("refund", {"order": "a"}), "Done.")
    tab = await open_tab()

    (interrupt,) = (await tab.finish("send", "Refund"))["outcome"]["interrupts"]
    await tab.finish("run", {"resume": [resolved(interrupt, "yes")]})

    assert interrupt["metadata"] == {"value": {"refund": "a"}}
    refunded = call("refund", {"order": "a"}, "refunded")
    assert tab.transcript == [{"user": "Refund"}, refunded, {"reply": "Done."}]


@pytest.mark.extended
async def test_two_interrupts_at_once_and_one_after_another(open_tab, journal):
    tab = await open_tab()
    both = (await tab.finish("send", "together"))["outcome"]["interrupts"]
    await tab.finish("run", {"resume": [resolved(each, each["message"][0]) for each in both]})
    assert sorted(tab.transcript[-1]["reply"].split(". ")) == ["", "A? A", "B? B"]

    journal.open("named")
    (name,) = (await tab.finish("send", "questions"))["outcome"]["interrupts"]
    await tab.finish("run", {"resume": [resolved(name, "Ann")]})
    (age,) = tab.state["interrupts"]
    await tab.finish("run", {"resume": [resolved(name, "Ann"), resolved(age, 30)]})

    assert (tab.transcript[-1], tab.errors) == ({"reply": "Ann is 30."}, [])


@pytest.mark.extended
async def test_a_failed_attempt_goes_while_a_parallel_node_streams(stack, open_tab):
    stack.model.on("left", ["Lost", cut := Gate(), Cut()], ["Left", rest := Gate(), "."])
    stack.model.on("right", ["Right", rest, "."], ["Right", rest, "."])
    stack.model.on("join", "Joined.")
    tab = await open_tab()

    def replies():
        return sorted(m.get("content", "") for m in tab.state["messages"][1:] if "content" in m)

    await tab.call("send", "parallel")
    await tab.until(lambda: replies() == ["Lost", "Right"])
    cut.open()
    await tab.until(lambda: "Left" in replies())
    assert "Lost" not in replies()
    rest.open()

    await tab.settled()
    assert (replies(), tab.errors) == (["Joined.", "Left.", "Right."], [])


async def test_a_reload_and_a_stop(stack, open_tab):
    script = stack.model.on("Story", ["Once", Hang()])
    first = await open_tab()
    await first.call("send", "Story")
    await first.shows({"user": "Story"}, {"reply": "Once"})
    tab = await open_tab(first.session, stock=False)
    await tab.shows({"user": "Story"}, {"reply": "Once"})

    last = await tab.finish("stop")

    await script.requests[0].wait_for_disconnect()
    assert (last["outcome"], tab.transcript[-1]) == ({"type": "cancelled"}, {"reply": "Once"})
