"""The saver that a running graph uses. It reports each put, and waits until that is stored."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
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

from stepwire_temporal.adapters.langgraph.driver.answers import Answers
from stepwire_temporal.adapters.langgraph.driver.errors import ErrorFilter
from stepwire_temporal.adapters.langgraph.driver.namespaces import place_of
from stepwire_temporal.adapters.langgraph.driver.protocol import Changes
from stepwire_temporal.adapters.langgraph.driver.saver import RecordSaver, Writes

_HANDLED_ERROR = "__error_source_node__"


@dataclass
class Put:
    """A task's writes or, with no task, a checkpoint."""

    changes: Changes
    is_root: bool
    writes: Writes
    task: str | None = None
    node: str = ""
    is_input: bool = False
    stored: Future[None] = field(default_factory=Future)


class ReportingSaver(RecordSaver):
    """Its async methods wait for the host. The others may not: they can be holding up the loop."""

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
        if ERROR in channels and _HANDLED_ERROR not in channels:
            return
        asked = dict(writes).get(INTERRUPT, ())
        writes = [
            (channel, self._errors.for_storage(value) if channel == ERROR else value)
            for channel, value in writes
        ]
        is_root = not config["configurable"].get("checkpoint_ns")
        node = task_path.partition("pull, ")[2]
        with self._lock:
            super().put_writes(config, writes, task_id, task_path)
            self._answers.note_asked(task_id, asked)
            changes = self.changes() | self._answers.changes(is_step_over=False)
            self._report(Put(changes, is_root, writes, task_id, node, node == START))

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
            put = Put(changes, is_root, values, is_input=is_input)
            self._report(put)
        return saved, put
