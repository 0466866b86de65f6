"""An answer reaches the tool that asked for it, in whatever order a task's tools run."""

import asyncio
import time
from itertools import count
from typing import Annotated, Any

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedStore, ToolNode, ToolRuntime
from langgraph.types import Send, interrupt

from stepwire_temporal.adapters.langgraph.driver import ordering
from stepwire_temporal.adapters.langgraph.driver.answers import is_task_record
from tests.unit.langgraph.test_driver import HELLO, Host, chain, contents, hosts

NAMES = ["Ann", "Bob", "Cy"]
RIGHT = [f"{name}: yes to {name}" for name in NAMES]


class Delays:
    """Each time that a name comes, it is in another place in the race."""

    def __init__(self):
        self.runs = {}

    def of(self, name):
        run = next(self.runs.setdefault(name, count()))
        return 0.015 * ((NAMES.index(name) + run) % len(NAMES))


def asking(name):
    return f"{name}: {interrupt(name)}"


def asking_subgraph(name):
    """Its question comes from its state, so another tool's checkpoint would give another name."""
    graph = chain(lambda state: {"messages": [("ai", asking(state["messages"][0].text))]})
    return graph, {"messages": [name]}


def make_tool(kind, act=asking):
    delays = Delays()

    async def in_a_coroutine(name: str):
        await asyncio.sleep(delays.of(name))
        return act(name)

    def in_a_thread(name: str):
        time.sleep(delays.of(name))
        return act(name)

    async def in_a_subgraph(name: str):
        await asyncio.sleep(delays.of(name))
        graph, given = asking_subgraph(name)
        return (await graph.ainvoke(given))["messages"][-1].text

    def in_a_sync_subgraph(name: str):
        time.sleep(delays.of(name))
        graph, given = asking_subgraph(name)
        return graph.invoke(given)["messages"][-1].text

    async def mixed(name: str):
        return await (in_a_subgraph if name == "Bob" else in_a_coroutine)(name)

    async def after_a_subgraph(name: str):
        await asyncio.sleep(delays.of(name))
        state = await chain(lambda state: {}).ainvoke({"messages": [name]})
        return act(state["messages"][0].text)

    async def in_another_tool(name: str):
        return await make_tool("in_a_coroutine").ainvoke({"name": name})

    return tool("ask", description="Ask.")(locals()[kind])


def calling(*arguments):
    calls = [{"name": "ask", "args": each, "id": f"c{n}"} for n, each in enumerate(arguments)]
    return lambda state: {"messages": [AIMessage("", tool_calls=calls)]}


def with_tools(ask, names=NAMES, *, is_sync=False, **options):
    node = ToolNode([ask], **options)
    run = (lambda state: node.invoke(state)) if is_sync else node
    return chain(calling(*({"name": name} for name in names)), run)


async def answer_all(host, state=None):
    """Returns the tools' results, and the questions."""
    state, questions = state or await host.invoke(HELLO), []
    while host.interrupts:
        [question] = (each["value"] for each in host.interrupts)
        questions.append(question)
        assert len(questions) < 10, questions
        state = await host.invoke(answer=f"yes to {question}")
    assert not any(map(is_task_record, host.records))
    return contents(state)[2:], questions


@pytest.mark.parametrize(
    ("kind", "is_sync"),
    [
        ("in_a_coroutine", False),
        ("in_a_thread", False),
        ("in_a_thread", True),
        ("in_a_subgraph", False),
        ("in_a_sync_subgraph", True),
        ("mixed", False),
        ("after_a_subgraph", False),
        ("in_another_tool", False),
    ],
)
async def test_each_tool_gets_its_own_answer_and_asks_once(kind, is_sync):
    results, questions = await answer_all(Host(with_tools(make_tool(kind), is_sync=is_sync)))
    assert (results, sorted(questions)) == (RIGHT, NAMES)


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["in_a_coroutine", "in_a_subgraph"])
async def test_in_a_subgraph_wherever_the_crash_falls(kind):
    for host in hosts(chain(with_tools(make_tool(kind), NAMES[:2]))):
        results, questions = await answer_all(host)
        assert (results, sorted(questions)) == (RIGHT[:2], NAMES[:2]), host.dies_at


@pytest.mark.parametrize("is_sync", [False, True])
async def test_tools_that_ask_twice(is_sync):
    ask = make_tool("in_a_thread", lambda name: f"{asking(name)}, {interrupt(name.upper())}")
    results, questions = await answer_all(Host(with_tools(ask, is_sync=is_sync)))
    assert results == [f"{name}: yes to {name}, yes to {name.upper()}" for name in NAMES]
    assert len(questions) == 6


async def test_what_is_injected_into_a_tool_does_not_make_it_another_call():
    @tool
    def ask(name: str, runtime: ToolRuntime, store: Annotated[Any, InjectedStore]):
        """Ask."""
        return asking(name)

    results, questions = await answer_all(Host(with_tools(ask)))
    assert (results, sorted(questions)) == (RIGHT, NAMES)


async def test_a_question_that_overtakes_an_earlier_one_keeps_its_answer():
    ann_asked, bob_asked = asyncio.Event(), asyncio.Event()

    async def overtake(request, execute):
        is_bob = request.tool_call["args"]["name"] == "Bob"
        if is_bob:
            await ann_asked.wait()
            await asyncio.sleep(0.05)  # so that Ann is ahead when the node runs again, too
        try:
            return await execute(request)
        finally:
            (bob_asked if is_bob else ann_asked).set()
            await bob_asked.wait()

    @tool
    async def ask(name: str):
        """Ask."""
        return asking(name)

    graph = with_tools(ask, NAMES[:2], awrap_tool_call=overtake)
    assert await answer_all(Host(graph)) == (RIGHT[:2], ["Bob", "Ann"])


async def test_equal_calls_are_told_apart_by_their_ids():
    delays = Delays()

    async def start_late(request, execute):
        await asyncio.sleep(delays.of(NAMES[int(request.tool_call["id"][1])]))
        return await execute(request)

    @tool
    async def ask(name: str, call_id: Annotated[str, InjectedToolCallId]):
        """Ask."""
        return interrupt(call_id)

    graph = with_tools(ask, ["Ann"] * 3, awrap_tool_call=start_late)
    assert (await answer_all(Host(graph)))[0] == ["yes to c0", "yes to c1", "yes to c2"]


async def test_an_answer_that_its_tool_no_longer_wants_goes_to_no_other():
    paid = {}

    def pay_once(name):
        if name not in paid:
            paid[name] = asking(name)
        return paid[name]

    results, questions = await answer_all(Host(with_tools(make_tool("in_a_coroutine", pay_once))))
    assert (results, sorted(questions)) == (RIGHT, NAMES)


async def test_the_answer_of_a_tool_that_fails_before_it_asks_goes_to_no_other():
    runs = count()

    def flaky(name):
        if name == "Ann" and next(runs) > 0:
            raise OSError
        return asking(name)

    graph = with_tools(make_tool("in_a_coroutine", flaky), handle_tool_errors="failed")
    assert (await answer_all(Host(graph)))[0] == ["failed", *RIGHT[1:]]


async def test_a_node_that_calls_its_tools_in_turn_is_not_held_up(monkeypatch):
    monkeypatch.setattr(ordering, "MAX_IDLE_SECONDS", 600)
    ask, runs = make_tool("in_a_thread"), count()
    note = tool("note", description="Note.")(lambda run: "noted")

    def node(state):
        note.invoke({"run": next(runs)})
        return {"messages": [("ai", ask.invoke({"name": name})) for name in NAMES]}

    assert await answer_all(Host(chain(calling(), node))) == (RIGHT, NAMES)


async def test_a_call_with_other_arguments_is_asked_about_again(monkeypatch):
    monkeypatch.setattr(ordering, "MAX_IDLE_SECONDS", 0.05)
    ask, names = make_tool("in_a_thread"), iter(["Ann"])

    def node(state):
        return {"messages": [("ai", ask.invoke({"name": next(names, "Bob")}))]}

    assert await answer_all(Host(chain(calling(), node))) == ([RIGHT[1]], ["Ann", "Bob"])


@pytest.mark.parametrize("kind", ["in_a_coroutine", "in_a_thread", "in_a_subgraph"])
@pytest.mark.parametrize("names", [NAMES[:1], NAMES])
async def test_a_thread_of_format_1_does_not_say_who_asked(kind, names):
    host = Host(with_tools(make_tool(kind), names))
    state = await host.invoke(HELLO)
    host.records = {key: value for key, value in host.records.items() if not is_task_record(key)}

    results, questions = await answer_all(host, state)

    assert results == RIGHT[: len(names)]
    assert len(names) > 1 or questions == ["Ann"]


async def test_parallel_tasks_of_format_1_each_get_their_answer():
    graph = StateGraph(MessagesState).add_node("plan", calling(*({"name": n} for n in NAMES)))
    graph.add_node("tools", ToolNode([make_tool("in_a_thread")])).add_edge(START, "plan")
    graph.add_conditional_edges(
        "plan", lambda state: [Send("tools", [call]) for call in state["messages"][-1].tool_calls]
    )
    host = Host(graph.compile())
    await host.invoke(HELLO)
    host.records = {key: value for key, value in host.records.items() if not is_task_record(key)}

    state = await host.invoke(answer=lambda question: f"yes to {question}")

    assert contents(state)[2:] == RIGHT
