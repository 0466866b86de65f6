"""The graph's side alone, under a host that can die at any save."""

import json
import operator
import subprocess
import sys
import threading
from contextlib import aclosing
from itertools import count
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt

from stepwire_temporal.adapters.langgraph.driver.drive import ReportingSaver, drive
from stepwire_temporal.adapters.langgraph.driver.saver import RecordSaver
from tests.support import DATA

FORMAT_1 = DATA / "formats" / "graph-records-1.json"


class Host:
    """Stores what it is told to, through JSON. Its `dies_at`-th save is its last."""

    def __init__(self, graph, dies_at=None, records=None, **options):
        self.graph, self.dies_at, self.records = graph, dies_at, records or {}
        self.options = options
        self.saves = 0
        self.interrupts = []
        self.shown = []
        self.events = []
        self._invocations = count()

    async def invoke(self, given=None, answer=None):
        end = await self._invoke(given, answer)
        assert end["type"] == "end", end["traceback"]
        self.interrupts = end["interrupts"]
        return end["state"]

    async def fail(self, given=None, answer=None):
        end = await self._invoke(given, answer)
        assert end["type"] == "failure"
        return end

    async def _invoke(self, given, answer):
        reply = answer if callable(answer) else lambda question: answer
        answers = [{"interrupt": each, "value": reply(each["value"])} for each in self.interrupts]
        request = {"thread_id": "t", "caller": None, "config": {}, "context": None}
        request |= {"invocation_id": str(next(self._invocations)), "answers": answers}
        end = await self._attempt(request | {"input": given})
        return end or await self._attempt(request | {"input": None})

    async def _attempt(self, request):
        held = {}
        request = request | {"records": self.records}
        async with aclosing(drive(self.graph, request, **self.options)) as events:
            async for event in events:
                event = json.loads(json.dumps(event, allow_nan=False))
                self.events.append(event)
                if event["type"] in ("handled", "call-start", "call-end"):
                    continue
                if event["type"] == "output":
                    self.shown.append(event["chunk"].get("delta"))
                    continue
                held |= event.get("changes", {})
                if event.get("hold"):
                    continue
                self.records = {key: value for key, value in (self.records | held).items() if value}
                if event["type"] != "save":
                    return event
                self.saves += 1
                if self.saves == self.dies_at:
                    return None
        raise AssertionError("The driver ended with no last event.")


def chain(*nodes, state=MessagesState, **options):
    named = [(f"n{index}", node) for index, node in enumerate(nodes)]
    return StateGraph(state).add_sequence(named).add_edge(START, "n0").compile(**options)


def says(text):
    return lambda state: {"messages": [AIMessage(text)]}


def asks_twice(state):
    return {"messages": [("ai", f"{interrupt('A?')} {interrupt('B?')}")]}


def contents(state):
    return [message["content"] for message in state["values"]["messages"]]


HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def hosts(graph):
    """One that dies at each save in turn, and last one that lives."""
    for dies_at in count(1):
        yield (host := Host(graph, dies_at))
        if host.saves < dies_at:
            assert dies_at > 2
            return


@pytest.mark.parametrize("depth", [0, 2])
async def test_an_answer_is_used_once_wherever_the_crash_falls(depth):
    graph = chain(says("Hi"), asks_twice, says("Bye"))
    for _ in range(depth):
        graph = chain(graph)
    for host in hosts(graph):
        await host.invoke(HELLO)
        await host.invoke(answer="a")
        assert [each["value"] for each in host.interrupts] == ["B?"], host.dies_at
        assert contents(await host.invoke(answer="b")) == ["Hello", "Hi", "a b", "Bye"]
        assert host.shown == ["Hi", "a b", "Bye"]


@pytest.mark.parametrize("where", [{"interrupt_before": ["n2"]}, {"interrupt_after": ["n1"]}])
async def test_a_crash_never_passes_a_breakpoint(where):
    for host in hosts(chain(says("a"), says("b"), says("c"), **where)):
        assert (await host.invoke(HELLO))["next"] == ["n2"]
        assert contents(await host.invoke()) == ["Hello", "a", "b", "c"]


async def test_the_replies_in_an_input_are_not_shown_again():
    host = Host(chain(says("New")))
    await host.invoke({"messages": [("user", "Hello"), ("ai", "Old"), ("user", "Again")]})
    assert host.shown == ["New"]


def extend(old, batches):
    return [*old, *(item for batch in batches for item in batch)]


class Deltas(TypedDict):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]


class Transcribed(TypedDict):
    messages: Annotated[list, TranscriptChannel(list)]


async def test_pruning_keeps_what_a_delta_channel_needs_and_no_more():
    host, sizes = Host(chain(lambda state: {"log": ["reply"]}, state=Deltas), dies_at=8), []
    for turn in range(20):
        state = await host.invoke({"log": [turn]})
        sizes.append(len(host.records))
    assert state["values"]["log"] == [item for turn in range(20) for item in (turn, "reply")]
    assert max(sizes[10:]) <= max(sizes[:10])


async def test_a_transcript_channel_survives_pruning():
    for host in hosts(chain(says("Hi"), state=Transcribed)):
        await host.invoke(HELLO)
        assert contents(await host.invoke(HELLO)) == ["Hello", "Hi"] * 2


async def test_a_subgraph_with_its_own_memory_keeps_it():
    class Memory(MessagesState):
        visits: Annotated[int, operator.add]

    def visit(state):
        return {"visits": 1, "messages": [AIMessage(str(state.get("visits", 0)))]}

    remembering = chain(visit, state=Memory, checkpointer=True)
    host = Host(chain(lambda state: remembering.invoke(state)))
    for _ in range(3):
        await host.invoke(HELLO)
    assert host.shown == ["0", "1", "2"]


async def test_a_sync_subgraphs_reply_shows_though_its_checkpoint_overtakes_it(monkeypatch):
    put, put_writes, overtaken = ReportingSaver.put, ReportingSaver.put_writes, threading.Event()

    def put_first(self, config, checkpoint, *rest):
        saved = put(self, config, checkpoint, *rest)
        if len(checkpoint["channel_values"].get("messages", ())) == 2:
            overtaken.set()
        return saved

    def put_writes_last(self, config, writes, task_id, task_path=""):
        if task_path.endswith("n0"):
            assert overtaken.wait(30)
        put_writes(self, config, writes, task_id, task_path)

    monkeypatch.setattr(ReportingSaver, "put", put_first)
    monkeypatch.setattr(ReportingSaver, "put_writes", put_writes_last)
    inner = chain(says("Hi"))
    host = Host(chain(lambda state: inner.invoke(state)))

    assert contents(await host.invoke(HELLO)) == ["Hello", "Hi"]
    assert host.shown == ["Hi"]


async def test_a_functional_graph_does_not_repeat_a_saved_task():
    ran = []

    @task
    async def double(number):
        ran.append(number)
        return number * 2

    @entrypoint()
    async def flow(number):
        return await double(number) + interrupt("And?")

    for host in hosts(flow):
        ran.clear()
        await host.invoke(20)
        assert (await host.invoke(answer=2))["values"] == 42
        assert ran == [20]


async def test_records_of_format_1_still_resume():
    stored = json.loads(FORMAT_1.read_text())
    host = Host(chain(chain(says("Hi"), asks_twice)), records=stored["records"])
    host.interrupts = stored["interrupts"]
    assert contents(await host.invoke(answer="b")) == ["Hello", "Hi", "a b"]


def rewrites_the_first(state):
    first = state["messages"][0]
    return {"messages": [first.model_copy(update={"content": f"{first.text}!"}), AIMessage("Hi")]}


class Both(Deltas, Transcribed):
    pass


def with_both_channels():
    return chain(rewrites_the_first, lambda state: {"log": ["reply"]}, state=Both)


async def test_transcripts_and_deltas_of_format_1_open_whole_and_are_pruned():
    old = json.loads(FORMAT_1.with_name("graph-channels-1.json").read_text())
    host, fresh = Host(with_both_channels(), records=old), Host(with_both_channels())
    for _ in range(2):
        await fresh.invoke(HELLO)

    for _ in range(6):
        state = await host.invoke(HELLO)
        await fresh.invoke(HELLO)

    assert contents(state) == ["Hello!!!!!!!!", "Hi", *["Hello", "Hi"] * 7]
    assert state["values"]["log"] == ["reply"] * 8
    assert len(host.records) == len(fresh.records)


async def test_the_saver_conforms_when_it_is_rebuilt_from_its_records_for_each_read():
    class Rebuilt(RecordSaver):
        def __init__(self):
            super().__init__({})
            self.records = {}

        def _again(self):
            self.records = {k: v for k, v in (self.records | self.changes()).items() if v}
            return RecordSaver(self.records)

        async def aget_tuple(self, config):
            return self._again().get_tuple(config)

        async def alist(self, config, **options):
            for saved in self._again().list(config, **options):
                yield saved

    @checkpointer_test(name="records")
    async def saver():
        yield Rebuilt()

    report = await validate(saver)
    assert report.passed_all_base(), report.to_dict()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("stepwire_temporal.adapters.langgraph.driver.drive", ["temporalio", "sqlalchemy", "ably"]),
        ("stepwire_temporal.adapters.langgraph.app, stepwire_temporal.gateway.app", ["langgraph"]),
    ],
)
def test_each_side_does_without_the_others_libraries(module, unwanted):
    script = f"import sys; sys.modules.update(dict.fromkeys({unwanted})); import {module}"
    subprocess.run([sys.executable, "-c", script], check=True)


def remembers(state, *, store):
    said = state["messages"][-1].content
    known = sorted(item.key for item in store.search(("notes",)))
    store.put(("notes",), said, {"said": said})
    store.delete(("notes",), "Hello" if said == "Forget" else "nothing")
    return {"messages": [AIMessage(",".join(note for note in known if note != said) or "-")]}


async def test_a_graph_with_no_store_has_one_for_its_thread_wherever_the_crash_falls():
    for host in hosts(chain(remembers)):
        for said in ("Hello", "Forget", "Now?"):
            state = await host.invoke({"messages": [{"role": "user", "content": said}]})
        assert contents(state)[1::2] == ["-", "Hello", "Forget"], host.dies_at


async def test_a_graph_keeps_a_store_of_its_own():
    graph = chain(remembers, store=InMemoryStore())
    await Host(graph).invoke(HELLO)

    other_thread = await Host(graph).invoke({"messages": [{"role": "user", "content": "Now?"}]})

    assert contents(other_thread) == ["Now?", "Hello"]


async def test_a_value_that_a_threads_store_would_change_is_refused():
    graph = chain(lambda state, *, store: store.put(("notes",), "key", {"image": b"\xff"}))
    assert "cannot keep a bytes" in (await Host(graph).fail(HELLO))["shown"]


async def test_a_guest_refuses_a_write_to_a_subgraphs_own_store():
    own = InMemoryStore()
    inner = chain(lambda state: own.put(("notes",), "key", {}), store=own)
    failure = await Host(chain(inner), store_lasts=False).fail(HELLO)
    assert "subgraph 'n0' would be lost" in failure["shown"]


async def test_a_store_of_format_1_still_opens():
    host = Host(chain(remembers), records=json.loads(FORMAT_1.read_text())["store"])
    assert "Hello" in contents(await host.invoke({"messages": [("user", "Again")]}))[-1]
