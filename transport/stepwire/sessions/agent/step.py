"""One attempt at one retryable unit of a run, and the signal that tells it to stop."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, Protocol, Self, TypeVar, get_args

from stepwire.errors import InvalidInput, Refused, RunCancelled, StepwireError
from stepwire.failures import publishable
from stepwire.fold.conversation import Update
from stepwire.fold.order import in_order
from stepwire.fold.parts import tool_name
from stepwire.fold.prompt import ChatMessage, chat_messages, prompt_drafts
from stepwire.fold.run import Run
from stepwire.fold.state import RunState, StepState
from stepwire.fold.transcript import Draft
from stepwire.media import Media
from stepwire.sessions.agent.loading import load_prompt
from stepwire.sessions.agent.outbox import Outbox
from stepwire.sessions.agent.silence import SilenceLimit
from stepwire.sessions.agent.writer import ChunkWriter
from stepwire.sessions.feeds.saved_feed import SavedFeed, resolve_value
from stepwire.wire.chunks import Chunk
from stepwire.wire.events import AgentEvent, Output, StepEnd, StepReason, StepStart
from stepwire.wire.message import well_formed
from stepwire.wire.usage import Usage, usage_key
from stepwire.wire.values import referenced_id

T = TypeVar("T")
E = TypeVar("E", bound=AgentEvent)

_FAILED_END_SECONDS = 2.0
"""How long an attempt that has failed or was stopped tries to say so."""
_MAX_EXPLANATION_LENGTH = 300
_WITHDRAWN = "Its output was withdrawn."


class AbortSignal:
    """A signal to stop, which fires once. `aborted` may be read from any thread."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._fired = asyncio.Event()
        self._callbacks: list[Callable[[], None]] = []

    @property
    def aborted(self) -> bool:
        """Whether it has fired."""
        return self.reason is not None

    def abort(self, reason: str = "cancelled") -> None:
        if self.reason is None:
            self.reason = reason
            self._fired.set()
            for callback in tuple(self._callbacks):
                callback()

    async def wait(self) -> None:
        """Return once the signal has fired."""
        await self._fired.wait()

    @contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        """Within the block, call `callback` when the signal fires, or at once if it has."""
        self._callbacks.append(callback)
        try:
            if self.aborted:
                callback()
            yield
        finally:
            self._callbacks.remove(callback)

    @asynccontextmanager
    async def interrupting(self, grace: float = 0) -> AsyncIterator[None]:
        """Cancel the block `grace` seconds after the signal fires, and carry on below it."""
        deadline, clock = asyncio.timeout(None), asyncio.get_running_loop().time
        try:
            async with deadline:
                with self.calling(lambda: deadline.reschedule(clock() + grace)):
                    yield
        except TimeoutError:
            if not deadline.expired():
                raise


@dataclass(frozen=True)
class ToolCall:
    """A tool call's id and name. Its arguments stay in the log: see `Step.arguments`."""

    id: str
    name: str


@dataclass(frozen=True)
class Outcome:
    """How a step went. It holds only ids, so an activity can return it.

    Args:
        kind: `complete`: nothing is left to do. `tool_calls`: run `calls`, and call the model
            again. `needs_input`: only a client can move things on. `cancelled`: it was stopped.
        calls: The tool calls to run.
    """

    kind: Literal["complete", "tool_calls", "needs_input", "cancelled"]
    calls: list[ToolCall] = field(default_factory=list)


class WritableRun(Protocol):
    """The part of `AgentRun` that its steps and its close use."""

    feed: SavedFeed
    abort_signal: AbortSignal

    @property
    def record(self) -> Run: ...
    @property
    def open_state(self) -> RunState | None: ...
    @property
    def cancelled(self) -> bool: ...
    @property
    def reply_key(self) -> str: ...
    def may_read(self, draft: Draft) -> bool: ...
    def check(self) -> None: ...
    def event(self, event_type: type[E], **fields: Any) -> E: ...


class Step:
    """One attempt at a step. As a context manager, it starts and ends itself."""

    def __init__(self, run: WritableRun, start: StepStart) -> None:
        self.id = start.step_id
        """The step's id, which all its attempts share."""
        self.abort_signal = AbortSignal()
        """Fires when the run is stopped or closed, or a later attempt takes the step over."""
        self.finished = False
        """Whether an earlier attempt completed this step. If so, this one publishes nothing."""
        self._run = run
        self._silence = SilenceLimit()
        self._earlier_usages: list[Usage] = []
        self._prepare(start)

    def _prepare(self, start: StepStart) -> None:
        self._start = start
        self._failure: dict[str, Any] = {}
        """What its end says, if that is a failure."""
        self._phase: Literal["new", "open", "ended"] = "new"
        self._watching = ExitStack()
        self._outbox = Outbox(self._run.feed, on_failure=lambda: self.abort_signal.abort("failed"))
        self._writer = ChunkWriter(self._outbox, self._address)
        self._steers: list[str] | None = None

    async def start(self) -> None:
        """Begin, in place of any earlier attempt. Raises `RunCancelled` after a Stop."""
        self._expect("new", "start")
        self._run.check()
        if not self._is_complete():
            try:
                (self._start.serial,) = await self._run.feed.publish(self._start)
            except Refused:
                self._run.check()
                if not self._is_complete():
                    raise
        self.finished, self._phase = not self._start.serial, "open"
        self._watching.enter_context(self._run.feed.listening(self._watch))
        self._watching.enter_context(self._run.abort_signal.calling(self._watch))
        self._watch()
        if self.abort_signal.aborted:
            await self.end()
            self._raise_unless_cancelled()
            raise RunCancelled("The run was stopped.")

    async def restart(self, reason: str = _WITHDRAWN) -> None:
        """End this attempt as failed, and go on as a new one, which supersedes its output."""
        await self._replace_attempt(reason, seal=False)

    async def withdraw(self, reason: str = _WITHDRAWN) -> None:
        """Ahead of raising an error: take this attempt's output back. Viewers see no new one."""
        await self._replace_attempt(reason, seal=True)

    async def _replace_attempt(self, reason: str, *, seal: bool) -> None:
        self._expect("open", "restart")
        self.explain_failure(reason)
        await self.end("failed")
        self._earlier_usages = self.usages
        rank = self._start.rank and f"{self._start.rank}+"  # still below the next retry's
        self._prepare(replace(self._start, serial="", rank=rank, seal=seal))
        await self.start()

    def limit_silence(self, seconds: float, error: Callable[[], Exception]) -> None:
        """Make `pipe` close a source that gives nothing for this long, and raise `error()`."""
        self._silence = SilenceLimit(seconds, error)

    def explain_failure(self, reason: str) -> None:
        """If this attempt ends as failed, tell viewers why."""
        self._failure["error_message"] = well_formed(publishable(reason))[:_MAX_EXPLANATION_LENGTH]

    def announce_shutdown(self) -> None:
        """If this attempt ends as failed, say that its worker was shut down, which is no fault."""
        self.explain_failure("Its worker was shut down.")
        self._failure["shutdown"] = True

    def announce_retry(self, reason: str, after: timedelta) -> None:
        """If this attempt ends as failed, tell viewers why, and when the next one is due."""
        self._failure |= {"retry_reason": reason, "retry_after": after // timedelta(milliseconds=1)}

    @property
    def messages(self) -> list[ChatMessage]:
        """The prompt, as chat-completion messages. Reading it takes in any pending steers."""
        return in_order(chat_messages(self.prompt_drafts()))

    async def load_messages(
        self, request: str | None = None, *, media: Media | None = None
    ) -> list[ChatMessage]:
        """`messages`, with attachments and large results in full rather than as previews.

        Viewers are told of any file that is left out.

        Args:
            request: A last user's message, which is in this prompt alone.
            media: The files that the model takes.
        """
        messages, notices = await load_prompt(self._run.feed, self.prompt_drafts(), media)
        for notice in notices:
            self.write(notice)
        return in_order([*messages, {"role": "user", "content": request}])

    def take_steers(self, ids: Collection[str]) -> None:
        """For a prompt that was built some other way: have the output answer these steers."""
        transcript = self._run.record.transcript
        keys = [key for key in transcript.pending_steers if transcript.drafts[key].id in ids]
        self._steers = keys or self._steers

    def arguments(self, call_id: str) -> Any:
        """The input of one of the run's tool calls, as the agent published it."""
        if referenced_id(value := self._input_of(call_id)):
            raise InvalidInput(f"The input of {call_id!r} is large: await load_arguments instead.")
        return value

    async def load_arguments(self, call_id: str) -> Any:
        """`arguments`, for an input of any size."""
        return await resolve_value(self._run.feed, self._input_of(call_id))

    async def pipe(self, source: AsyncIterable[Chunk | str] | Iterable[Chunk | str]) -> Outcome:
        """Publish text deltas or UI chunks as they come. An abort closes `source` at once."""
        self._expect("open", "pipe to")
        if isinstance(source, dict) or not isinstance(source, AsyncIterable | Iterable):
            raise InvalidInput(f"pipe takes a stream or a list, not a {type(source).__name__}.")
        if not isinstance(source, AsyncIterable | Collection):
            source = _Threaded(source)
        try:
            if not (self.finished or self.abort_signal.aborted):
                async with self.abort_signal.interrupting():
                    await self._consume(source)
        finally:
            if close := getattr(source, "aclose", None):
                await close()
        self._writer.settle("cancelled" if self.abort_signal.aborted else "complete")
        await self._flush()
        return self.outcome

    def write(self, chunk: Chunk | str) -> None:
        """Queue one chunk, without waiting for it to be stored."""
        self._expect("open", "write to")
        if not self.finished and self.abort_signal.reason in (None, "cancelled"):
            self._writer.write(chunk)

    async def send(self, chunk: Chunk | str) -> None:
        """Publish one chunk, or add to the step's text, and wait until it is stored."""
        self.write(chunk)
        await self._flush()

    @property
    def outcome(self) -> Outcome:
        """What the step has come to, by what the log holds."""
        state = self._run.open_state
        if state is None or self.abort_signal.aborted:
            return Outcome("cancelled")
        record = self._run.record
        end = record.steps[self.id][-1].end
        approvals = (end.approvals or {}) if end else self._writer.approvals
        due, waits, has_errors = [], False, False
        for call_id, call in state.calls.items():
            if call.made_by == self.id:
                part = record.transcript.calls[call_id].part
                if call.result_by == self.id:
                    has_errors |= part["state"] == "output-error"
                elif call.browser or call_id in approvals:
                    waits = True
                else:
                    due.append(ToolCall(call_id, tool_name(part)))
        # A call that was wrong from the start is not run, but the model has to read why.
        # One that ran out of tokens would only do so again.
        finish_reason = end.finish_reason if end else self._writer.finish_reason
        if due or (has_errors and not waits and finish_reason != "length"):
            return Outcome("tool_calls", due)
        return Outcome("needs_input" if waits else "complete")

    @property
    def usage(self) -> dict[str, int]:
        """The tokens that the step used, such as `inputTokens`, once it has ended."""
        attempts = self._run.record.steps.get(self.id)
        return (attempts[-1].end.usage if attempts and attempts[-1].end else None) or {}

    def add_usage(self, usage: Usage) -> None:
        """Count one model call towards this attempt, even if the attempt has been aborted.

        An adapter's reply with no counts gets an estimate. So if it called no model, pass
        `Usage("", cost=0)`.
        """
        self._writer.add_usage(usage.counts, usage.model)

    @property
    def usages(self) -> list[Usage]:
        """What each model call of this attempt has used so far, also before a `restart`."""
        return self._earlier_usages + [
            replace(usage, key=usage_key(self._run.feed.name, self._start.serial, index))
            for index, usage in enumerate(self._writer.usages)
        ]

    @property
    def opening(self) -> StepStart:
        """The event that starts this attempt. It has no serial until it is in the log."""
        return self._start

    @property
    def has_ended(self) -> bool:
        return self._phase == "ended"

    async def end(self, reason: StepReason | None = None) -> None:
        """End the attempt: by default as complete, or as cancelled after an abort."""
        if reason not in (None, *get_args(StepReason)):
            raise InvalidInput(f"A step ends as one of {get_args(StepReason)}, not {reason!r}.")
        if self._phase != "open":
            return
        try:
            if self.finished:
                return
            if reason in (None, "complete") and not self.abort_signal.aborted:
                await self._publish_end("complete")
                return
            if self.abort_signal.reason in (None, "cancelled"):
                # Only a courtesy: the retry, or the run's end, closes the attempt anyway.
                with suppress(StepwireError, TimeoutError):
                    async with asyncio.timeout(_FAILED_END_SECONDS):
                        await self._publish_end(reason or "cancelled")
            if reason in (None, "complete"):
                self._raise_unless_cancelled()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Stop writing, and leave the step as it is for a later attempt to replace or finish."""
        self._phase = "ended"
        self._watching.close()
        self._outbox.discard()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        stopped = self.abort_signal.reason == "cancelled"
        await self.end(None if error is None else "cancelled" if stopped else "failed")

    def prompt_drafts(self) -> list[Draft]:
        """What `messages` is made from."""
        self._expect("open", "read the prompt of")
        record = self._run.record
        transcript, may_read = record.transcript, self._run.may_read
        steers = [key for key in transcript.pending_steers if may_read(transcript.drafts[key])]
        self._steers = steers or self._steers
        return [*filter(may_read, prompt_drafts(self._run.feed.conversation.tree, record))]

    def _input_of(self, call_id: str) -> Any:
        if (slot := self._run.record.transcript.calls.get(call_id)) is None:
            raise InvalidInput(f"The run has no tool call {call_id!r}.")
        return slot.part.get("input", {})

    async def _consume(self, source: AsyncIterable[Chunk | str] | Iterable[Chunk | str]) -> None:
        if isinstance(source, AsyncIterable):
            async with self._silence.watching() as heard:
                async for chunk in source:
                    self.write(chunk)
                    if self._outbox.full:
                        await self._flush()
                    heard()
        else:
            for chunk in [source] if isinstance(source, str) else source:
                self.write(chunk)

    async def _publish_end(self, reason: StepReason) -> None:
        self._writer.settle("complete" if reason == "complete" else "cancelled")
        end = self._run.event(
            StepEnd,
            step_id=self.id,
            start_serial=self._start.serial,
            reason=reason,
            finish_reason=self._writer.finish_reason,
            usage=self._writer.usage or None,
            model=(self._writer.usages[-1].model or None) if self._writer.usages else None,
            approvals=(self._writer.approvals or None) if reason == "complete" else None,
            approvers=self._writer.approvers or None,
            **(self._failure if reason == "failed" else {}),
        )
        sent = self._outbox.publish(end)  # in one batch with a tool's result
        await self._flush()
        attempt = self._run.record.steps[self.id][-1]
        if not (attempt.end and attempt.end.serial == sent.serial):
            self.abort_signal.abort("superseded")
            self._raise_unless_cancelled()

    async def _flush(self) -> None:
        try:
            await self._outbox.flush()
        except Refused:
            await self._run.feed.refresh()
        self._raise_unless_cancelled()

    def _raise_unless_cancelled(self) -> None:
        if not self.abort_signal.aborted or self._run.cancelled:
            return
        self._run.check()
        raise self._outbox.failure or Refused("A later attempt has taken over this step.")

    def _state(self) -> StepState | None:
        record = self._run.open_state
        return record.steps.get(self.id) if record else None

    def _is_complete(self) -> bool:
        state = self._state()
        replayable = self._start.rank and not self._start.seal
        return bool(replayable and state and state.rank and state.ending == "complete")

    def _watch(self, update: Update | None = None) -> None:
        if update and isinstance(update.event, Output):
            return
        state = self._state()
        if self._run.abort_signal.reason:
            self.abort_signal.abort(self._run.abort_signal.reason)
        elif not self.finished and not (state and state.start_serial == self._start.serial):
            self.abort_signal.abort("superseded")

    def _address(self, call_id: str | None) -> tuple[Output, bool]:
        transcript = self._run.record.transcript
        if call_id in transcript.calls:
            message_id = transcript.calls[call_id or ""].draft.key
        elif self._steers:
            message_id = f"{self.id}-reply"  # so that the reply shows below the steer
        else:
            message_id = self._run.reply_key
        output = self._run.event(
            Output,
            message_id=message_id,
            step_id=self.id,
            start_serial=self._start.serial,
            steers=self._steers,
        )
        return output, message_id not in transcript.drafts

    def _expect(self, phase: str, action: str) -> None:
        if self._phase != phase:
            state = {"new": "has not started", "open": "has started", "ended": "has ended"}
            raise InvalidInput(f"Cannot {action} step {self.id}: it {state[self._phase]}.")


class _Threaded(AsyncIterator[T]):
    """A source that may block, such as a sync SDK's stream, read and closed in its own thread."""

    def __init__(self, source: Iterable[T]) -> None:
        self._source = source
        self._items = iter(source)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="stepwire-source")
        self._context = copy_context()

    async def __anext__(self) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._context.run, self._take))

    async def aclose(self) -> None:
        """Does not wait: a source that is blocked can be closed only once it returns."""
        if close := getattr(self._source, "close", None):
            self._thread.submit(self._context.run, close)
        self._thread.shutdown(wait=False)

    def _take(self) -> T:
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None
