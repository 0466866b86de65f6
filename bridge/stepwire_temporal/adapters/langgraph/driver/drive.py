"""One attempt at running a graph until it finishes or is interrupted."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.constants import START
from langgraph.errors import GraphDrained
from langgraph.runtime import RunControl
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, StateSnapshot

from stepwire import InvalidInput
from stepwire_temporal.adapters.langgraph.driver.answers import Answers, is_task_record
from stepwire_temporal.adapters.langgraph.driver.calls import CallEnds, CallStarts, HeldCall
from stepwire_temporal.adapters.langgraph.driver.display import Display, Token, TokenListener
from stepwire_temporal.adapters.langgraph.driver.errors import ErrorFilter, failure_of
from stepwire_temporal.adapters.langgraph.driver.internals import (
    NO_TASK,
    has_error_handler,
    node_of,
    place_of,
)
from stepwire_temporal.adapters.langgraph.driver.memory import (
    ThreadMemory,
    is_memory,
    refuse_writes,
)
from stepwire_temporal.adapters.langgraph.driver.messages import MESSAGES
from stepwire_temporal.adapters.langgraph.driver.ordering import ToolOrder
from stepwire_temporal.adapters.langgraph.driver.protocol import (
    CallEnd,
    Changes,
    Custom,
    End,
    Event,
    Handled,
    Interrupt,
    Request,
    Save,
    State,
    Steered,
    Steers,
    plain,
)
from stepwire_temporal.adapters.langgraph.driver.saver import RecordSaver, Writes
from stepwire_temporal.adapters.langgraph.driver.steering import Graph, may_steer, takes_steers


@dataclass
class Put:
    """A task's writes or, with no task, a checkpoint."""

    changes: Changes
    is_root: bool
    writes: Writes
    step: str
    """The id of the checkpoint that the task, or the checkpoint's own tasks, began from."""
    task: str | None = None
    node: str = ""
    is_input: bool = False
    checkpoint: RunnableConfig | None = None
    stored: Future[None] = field(default_factory=Future)


class ReportingSaver(RecordSaver):
    """The saver that a running graph uses, which reports each put.

    Its async methods wait until that is stored. The others may not: they can hold up the loop.
    """

    def __init__(
        self,
        records: Mapping[str, str],
        answers: Answers,
        errors: ErrorFilter,
        report: Callable[[Put], None],
    ) -> None:
        super().__init__(records)
        self._answers = answers
        self._errors = errors
        self._report = report
        self._lock = threading.Lock()

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        with self._lock:
            saved = super().get_tuple(config)
        if place := place_of(config["configurable"].get("checkpoint_ns", "")):
            self._answers.open_subgraph(*place, has_checkpoint=saved is not None)
        if saved is None or not (writes := saved.pending_writes):
            return saved
        stored = {task: value for task, channel, value in writes if channel == RESUME}
        asked = {task for task, channel, _ in writes if channel == INTERRUPT}
        answers = [
            (task, RESUME, self._answers.for_task(task, stored.get(task, []))) for task in asked
        ]
        others = [write for write in writes if write[1] != RESUME or write[0] not in asked]
        return saved._replace(pending_writes=others + answers)

    def put(self, *arguments: Any, **named: Any) -> RunnableConfig:
        return self._put(*arguments, **named)[0]

    async def aput(self, *arguments: Any, **named: Any) -> RunnableConfig:
        config, put = self._put(*arguments, **named)
        await asyncio.wrap_future(put.stored)
        return config

    def put_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str = ""
    ) -> None:
        channels = {channel for channel, _ in writes}
        # To a retry, a task that raised must look like one whose worker died.
        if ERROR in channels and not has_error_handler(channels):
            return
        asked = dict(writes).get(INTERRUPT, ())
        writes = [
            (channel, self._errors.for_storage(value) if channel == ERROR else value)
            for channel, value in writes
        ]
        is_root = not config["configurable"].get("checkpoint_ns")
        node = node_of(task_path)
        with self._lock:
            super().put_writes(config, writes, task_id, task_path)
            self._answers.note_asked(task_id, asked)
            changes = self.changes() | self._answers.changes(is_step_over=False)
            self._report(Put(changes, is_root, writes, _step(config), task_id, node, node == START))

    def update(self, checkpoint: RunnableConfig, writes: Writes) -> Changes:
        """Add writes that the graph applies when it resumes from a checkpoint. Nobody is told."""
        with self._lock:
            super().put_writes(checkpoint, writes, NO_TASK)
            return self.changes()

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> tuple[RunnableConfig, Put]:
        with self._lock:
            saved = super().put(config, checkpoint, metadata, new_versions)
            place = saved["configurable"]
            self.forget_before(place["thread_id"], place["checkpoint_ns"], checkpoint["id"])
            values = list(checkpoint["channel_values"].items())
            is_input = metadata.get("source") == "input"
            is_root = not place["checkpoint_ns"]
            changes = self.changes() | self._answers.changes(is_step_over=is_root)
            if is_root:
                self._errors.forget()
            put = Put(changes, is_root, values, _step(config), is_input=is_input, checkpoint=saved)
            self._report(put)
        return saved, put


def _step(config: RunnableConfig) -> str:
    return config["configurable"].get("checkpoint_id") or ""


_Item = Token | Put | HeldCall | CallEnd | Custom | Handled

_SECONDS_TO_UNWIND = 0.2


async def drive(
    graph: Graph, request: Request, *, store_lasts: bool = True
) -> AsyncGenerator[Event, Steers]:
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
    run = _GraphRun(graph, request, memory)
    try:
        await run.start()
        while (item := await run.queue.get()) is not None:
            for event in await run.events_for(item):
                steers = yield event
                if steers and isinstance(item, Put) and (steered := await run.steer(item, steers)):
                    yield steered
            if isinstance(item, Put):
                run.release(item)
            elif isinstance(item, HeldCall):
                item.released.set()
        yield await run.end()
    except Exception as error:
        yield failure_of(error, request["input"])
    finally:
        await run.stop()


class _GraphRun:
    """A running graph. Tokens and saves share a queue, so a task's output precedes its save."""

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
        self._calls = CallStarts(
            self._listener, self._enqueue, holds=request.get("holds_calls", False)
        )
        self._control = RunControl()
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
            await self._restore()
        self._running = asyncio.create_task(self._run(self._input()))

    async def events_for(self, item: _Item) -> list[Event]:
        if isinstance(item, Token):
            return [*self._display.token(item)]
        if isinstance(item, HeldCall):
            return [item.start]
        if not isinstance(item, Put):
            return [item]
        changes = item.changes | (self._memory.changes() if self._memory else {})
        save = Save(type="save", changes=changes, task=item.task, state=None, hold=False)
        if item.task and not item.is_input:
            node = self._listener.labels.get(item.task, item.node or "task")
            inputs = self._listener.tool_inputs.pop(item.task, [])
            return [*self._display.finish(item.task, node, item.writes, inputs, item.step), save]
        self._mark_shown(item.writes, item.step)
        # Resuming passes a breakpoint, so one that is reached is stored only with the `End`.
        save["hold"] = item.is_input or self._has_breakpoints
        if item.is_root and not item.is_input:
            snapshot = await self._graph.aget_state(self._thread)
            save["state"] = _state(self._graph, snapshot)
        return [save]

    async def steer(self, put: Put, messages: list[dict[str, Any]]) -> Steered | None:
        """Add messages to a checkpoint that the graph waits on, if it is a place for them.

        The graph then pauses ahead of its next super-step, and reads them as it resumes.
        """
        if put.checkpoint is None or put.is_input or self._control.drain_requested:
            return None
        place = put.checkpoint["configurable"]
        if not await may_steer(self._graph, place["thread_id"], place["checkpoint_ns"]):
            return None
        self._control.request_drain("steer")
        changes = self._saver.update(put.checkpoint, [(MESSAGES, messages)])
        return Steered(type="steered", changes=changes)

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
        return End(
            type="end",
            state=state,
            interrupts=list(interrupts.values()),
            takes_steers=takes_steers(self._graph),
        )

    async def stop(self) -> None:
        self._listener.stopped = True
        self._calls.release_all()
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

    async def _restore(self) -> None:
        """Restore the store, and note that the saved messages have been shown."""
        if self._memory:
            await self._memory.restore(self._request["records"])
        snapshot = await self._graph.aget_state(self._thread)
        if isinstance(snapshot.values, dict):
            self._mark_shown(list(snapshot.values.items()))
        for saved in self._saver.list(self._thread):
            if saved.config["configurable"]["checkpoint_ns"]:
                self._mark_shown(list(saved.checkpoint["channel_values"].items()))
            self._mark_shown([write[1:] for write in saved.pending_writes or ()])

    def _mark_shown(self, writes: Writes, step: str | None = None) -> None:
        for channel, value in writes:
            if channel == MESSAGES:
                self._display.mark_shown(value, step)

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
        while True:
            try:
                return await self._stream_until_steered(given)
            except GraphDrained:
                if self._control.drain_reason != "steer":  # a node has asked for it
                    raise
                given, self._control = None, RunControl()

    async def _stream_until_steered(self, given: Any) -> None:
        request, asked = self._request, self._request["config"]
        identity: dict[str, Any] = {
            "thread_id": request["thread_id"],
            "langgraph_auth_user_id": request["caller"],
        }
        run = request.get("run")
        identity["stepwire_run"] = SimpleNamespace(**run) if isinstance(run, dict) else run
        calls = [self._calls, CallEnds(self._enqueue)]
        config: RunnableConfig = {
            "configurable": asked.get("configurable", {}) | identity,
            "metadata": {"run_id": request["invocation_id"]},
            "callbacks": [self._errors, self._listener, *calls, *self._order.handlers()],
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
            control=self._control,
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
