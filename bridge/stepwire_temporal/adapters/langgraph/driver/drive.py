"""One attempt at running a graph until it rests."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, StateSnapshot

from stepwire.errors import InvalidInput
from stepwire_temporal.adapters.langgraph.driver.answers import Answers, is_task_record
from stepwire_temporal.adapters.langgraph.driver.display import (
    MESSAGES,
    Display,
    Token,
    TokenListener,
)
from stepwire_temporal.adapters.langgraph.driver.errors import ErrorFilter, failure_of
from stepwire_temporal.adapters.langgraph.driver.memory import (
    ThreadMemory,
    is_memory,
    refuse_writes,
)
from stepwire_temporal.adapters.langgraph.driver.ordering import ToolOrder
from stepwire_temporal.adapters.langgraph.driver.plain import plain
from stepwire_temporal.adapters.langgraph.driver.protocol import (
    Custom,
    End,
    Event,
    Handled,
    Interrupt,
    Request,
    Save,
    State,
)
from stepwire_temporal.adapters.langgraph.driver.reporting import Put, ReportingSaver
from stepwire_temporal.adapters.langgraph.driver.saver import Writes

Graph = Pregel[Any, Any, Any, Any]
_Item = Token | Put | Custom | Handled

_SECONDS_TO_UNWIND = 0.2


async def drive(
    graph: Graph, request: Request, *, store_lasts: bool = True
) -> AsyncGenerator[Event, None]:
    """Run `graph` on its thread's records. Closing the generator stops it.

    Unless the graph has a store that lasts, what it stores is kept in those records too.
    """
    has_store = store_lasts and graph.store is not None
    memory = None if has_store else ThreadMemory(graph.store or InMemoryStore())
    if memory and graph.store:
        memory.keep_direct_writes()
    if not store_lasts:
        for name, subgraph in graph.get_subgraphs(recurse=True):
            if (store := getattr(subgraph, "store", None)) and store is not graph.store:
                refuse_writes(store, name)
    attempt = _Attempt(graph, request, memory)
    try:
        await attempt.start()
        while (item := await attempt.queue.get()) is not None:
            for event in await attempt.events_for(item):
                yield event
            if isinstance(item, Put):
                attempt.release(item)
        yield await attempt.end()
    except Exception as error:
        yield failure_of(error, request["input"])
    finally:
        await attempt.stop()


class _Attempt:
    """Tokens and saves share one queue, so that a task's output always precedes its save."""

    def __init__(self, graph: Graph, request: Request, memory: ThreadMemory | None) -> None:
        self.queue: asyncio.Queue[_Item | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._request = request
        self._memory = memory
        records = request["records"]
        saved = {
            key: records[key] for key in records if not (is_memory(key) or is_task_record(key))
        }
        self._answers = Answers(records, request["invocation_id"])
        self._order = ToolOrder(self._answers)
        self._errors = ErrorFilter(self._enqueue)
        self._saver = ReportingSaver(saved, self._answers, self._errors, self._enqueue)
        self._graph = graph.copy({"checkpointer": self._saver, "store": memory or graph.store})
        self._thread: RunnableConfig = {"configurable": {"thread_id": request["thread_id"]}}
        self._listener = TokenListener(self._enqueue)
        self._display = Display(MESSAGES in graph.channels)
        self._has_breakpoints = any(
            getattr(each, "interrupt_before_nodes", ())
            or getattr(each, "interrupt_after_nodes", ())
            for each in (graph, *dict(graph.get_subgraphs(recurse=True)).values())
        )
        self._unreleased: dict[int, Put] = {}
        self._running: asyncio.Task[None] | None = None

    async def start(self) -> None:
        if self._request["records"]:
            await self._recall()
        self._running = asyncio.create_task(self._run(self._input()))

    async def events_for(self, item: _Item) -> list[Event]:
        if isinstance(item, Token):
            return [self._display.token(item)]
        if not isinstance(item, Put):
            return [item]
        changes = item.changes | (self._memory.changes() if self._memory else {})
        save = Save(type="save", changes=changes, task=item.task, state=None, hold=False)
        if item.task and not item.is_input:
            node = self._listener.labels.get(item.task, item.node or "task")
            return [*self._display.finish(item.task, node, item.writes), save]
        self._know(item.writes)
        # Resuming passes a breakpoint, so one that is reached is stored only with the `End`.
        save["hold"] = item.is_input or self._has_breakpoints
        if item.is_root and not item.is_input:
            snapshot = await self._graph.aget_state(self._thread)
            save["state"] = _state(self._graph, snapshot)
        return [save]

    def release(self, put: Put) -> None:
        self._unreleased.pop(id(put), None)
        if not put.stored.done():
            put.stored.set_result(None)

    async def end(self) -> End:
        if self._running:
            await self._running
        snapshot = await self._graph.aget_state(self._thread)
        interrupts = {}
        for raised in snapshot.interrupts:
            fingerprint = self._saver.fingerprint(raised.id)
            interrupt = Interrupt(id=raised.id, value=plain(raised.value), fingerprint=fingerprint)
            if raised.response_schema is not None:
                interrupt["response_schema"] = plain(raised.response_schema)
            interrupts[raised.id] = interrupt
        state = _state(self._graph, snapshot)
        return End(type="end", state=state, interrupts=list(interrupts.values()))

    async def stop(self) -> None:
        self._listener.stopped = True
        self._order.close()
        if self._running:
            self._running.cancel()
            self._running.add_done_callback(lambda task: task.cancelled() or task.exception())
            for put in list(self._unreleased.values()):
                self.release(put)
            await asyncio.wait([self._running], timeout=_SECONDS_TO_UNWIND)

    def _enqueue(self, item: _Item | None) -> None:
        if isinstance(item, Put):
            self._unreleased[id(item)] = item
            if self._listener.stopped:
                self.release(item)
        with suppress(RuntimeError):  # a node's thread may outlive the loop
            self._loop.call_soon_threadsafe(self.queue.put_nowait, item)

    async def _recall(self) -> None:
        """What is saved has been shown."""
        if self._memory:
            await self._memory.recall(self._request["records"])
        snapshot = await self._graph.aget_state(self._thread)
        if isinstance(snapshot.values, dict):
            self._know(list(snapshot.values.items()))
        for saved in self._saver.list(self._thread):
            if saved.config["configurable"]["checkpoint_ns"]:
                self._know(list(saved.checkpoint["channel_values"].items()))
            self._know([write[1:] for write in saved.pending_writes or ()])

    def _know(self, writes: Writes) -> None:
        for channel, value in writes:
            if channel == MESSAGES:
                self._display.know(value)

    def _input(self) -> Any:
        given = self._request["input"]
        if given is None:
            # An answer that is given twice would also answer the node's next question.
            unused = {
                answer["interrupt"]["id"]: answer["value"]
                for answer in self._answers.take(self._request["answers"])
                if answer["interrupt"]["fingerprint"]
                == self._saver.fingerprint(answer["interrupt"]["id"])
            }
            return Command(resume=unused) if unused else None
        channels = self._graph.channels
        is_only_messages = isinstance(given, dict) and given.keys() == {MESSAGES}
        if is_only_messages and MESSAGES not in channels and hasattr(self._graph, "builder"):
            raise InvalidInput(
                f"This graph's state has no {MESSAGES!r} key, so it cannot take a chat message. "
                "Give it its input through the thread routes."
            )
        return given

    async def _run(self, given: Any) -> None:
        try:
            await self._stream(given)
            while (tasks := self._answers.prepare_rerun()) is not None:
                for task in tasks:
                    self._saver.forget_subgraphs(self._request["thread_id"], task)
                await self._stream(None)
        finally:
            self._enqueue(None)

    async def _stream(self, given: Any) -> None:
        request, asked = self._request, self._request["config"]
        identity = {"thread_id": request["thread_id"], "langgraph_auth_user_id": request["caller"]}
        config: RunnableConfig = {
            "configurable": asked.get("configurable", {}) | identity,
            "metadata": {"run_id": request["invocation_id"]},
            "callbacks": [self._errors, self._listener, *self._order.handlers()],
        }
        if "recursion_limit" in asked:
            config["recursion_limit"] = asked["recursion_limit"]
        # The messages mode is what makes a model stream when its node only invokes it.
        async for *_, mode, data in self._graph.astream(
            given,
            config,
            context=request["context"],
            stream_mode=["messages", "custom"],
            subgraphs=True,
            durability="sync",
        ):
            if mode == "custom":
                self._enqueue(Custom(type="custom", data=plain(data)))


def _state(graph: Graph, snapshot: StateSnapshot) -> State:
    output = graph.output_channels
    keys = () if isinstance(output, str) else graph.stream_channels_list
    return State(
        checkpoint_id=snapshot.config["configurable"].get("checkpoint_id", ""),
        values=plain(snapshot.values),
        next=list(snapshot.next),
        hidden=[key for key in keys if key not in output],
    )
