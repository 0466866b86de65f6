"""Holds what the driver knows of LangGraph's internals to the installed LangGraph.

Each test reads a real graph's run, and checks it against what LangGraph says through public names.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import ERROR
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import Command, Send

from stepwire_temporal.adapters.langgraph.driver import internals
from stepwire_temporal.adapters.langgraph.driver.saver import RecordSaver

THREAD = {"configurable": {"thread_id": "t"}}
HELLO = {"messages": ["Hello"]}


class Spy(InMemorySaver):
    def __init__(self):
        super().__init__()
        self.tasks = []
        self.namespaces = []

    def get_tuple(self, config):
        self.namespaces.append(config["configurable"].get("checkpoint_ns", ""))
        return super().get_tuple(config)

    def put_writes(self, config, writes, task_id, task_path=""):
        self.tasks.append((task_path, {channel for channel, _ in writes}))
        super().put_writes(config, writes, task_id, task_path)


def one_node(name, node, saver=None, state=MessagesState, **options):
    return StateGraph(state).add_node(name, node, **options).add_edge(START, name).compile(saver)


def test_a_namespace_names_the_tasks_around_a_run_and_each_subgraphs_position():
    ids, heard = [], []

    class Listener(BaseCallbackHandler):
        def on_chain_start(self, *_, **details):
            if details["name"] == "inner":
                heard.append(internals.tasks_in(details))

    def inner(state):
        ids.append(get_runtime().execution_info.task_id)

    def outer(state):
        ids.append(get_runtime().execution_info.task_id)
        for _ in range(2):
            one_node("inner", inner).invoke(state)

    one_node("outer", outer, saver := Spy()).invoke(HELLO, THREAD | {"callbacks": [Listener()]})

    assert heard == [[("outer", ids[0]), ("inner", each)] for each in ids[1:]]
    assert [*map(internals.place_of, saver.namespaces)] == [None, (ids[0], "0"), (ids[0], "1")]


def test_a_task_path_names_its_node_unless_it_was_sent():
    graph = StateGraph(MessagesState).add_node("first", lambda _: {}).add_node("sent", lambda _: {})
    graph.add_edge(START, "first").add_conditional_edges("first", lambda s: Send("sent", s))

    graph.compile(saver := Spy()).invoke(HELLO, THREAD, durability="sync")

    # A sync graph saves from several threads, in any order.
    assert sorted(internals.node_of(path) for path, _ in saver.tasks) == ["", START, "first"]


@pytest.mark.parametrize("handler", [None, lambda state: {}])
def test_a_failed_tasks_writes_tell_whether_it_has_a_handler(handler):
    graph = one_node("fails", lambda state: 1 / 0, saver := Spy(), error_handler=handler)

    with suppress(ZeroDivisionError):
        graph.invoke(HELLO, THREAD)

    (channels,) = [channels for _, channels in saver.tasks if ERROR in channels]
    assert internals.has_error_handler(channels) == bool(handler)


def test_a_transcript_is_stored_as_entries_and_read_back():
    class Chat(TypedDict):
        messages: Annotated[list, TranscriptChannel]

    def chat(saver):
        return one_node("quiet", lambda state: {}, saver, Chat)

    saver = RecordSaver({})
    for text in ("One", "Two"):
        chat(saver).invoke({"messages": [HumanMessage(text, id=text)]}, THREAD)
    records = {key: record for key, record in saver.changes().items() if record}

    assert sum(record.startswith('[["transcript_entries"') for record in records.values()) == 2
    messages = chat(RecordSaver(records)).get_state(THREAD).values["messages"]
    assert [message.content for message in messages] == ["One", "Two"]


def test_an_update_is_written_by_no_task_and_a_namespace_names_its_subgraphs():
    class Tasks(Spy):
        def put_writes(self, config, writes, task_id, task_path=""):
            writers.append(task_id)
            super().put_writes(config, writes, task_id, task_path)

    writers = []
    inner = one_node("middle", one_node("inner", lambda state: {}))
    graph = one_node("outer", inner, saver := Tasks())
    graph.invoke(HELLO, THREAD)
    _, outer, middle = saver.namespaces
    writers.clear()
    graph.invoke(Command(update=HELLO), THREAD)

    assert internals.levels_of(middle) == [("outer", outer), ("middle", middle)]
    assert writers == [internals.NO_TASK]


def test_no_other_module_knows_them():
    private = re.compile(r"\b(langgraph|langchain_core|types)[\w.]*\._|\"__\w+__\" in|pull, ")
    here = Path(internals.__file__)
    modules = here.parents[1].rglob("*.py")
    assert [path for path in modules if private.search(path.read_text())] == [here]
