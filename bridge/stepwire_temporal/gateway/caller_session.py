"""What one caller can do in one session that is held open: send, answer, stop and follow."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, Literal, NamedTuple, Protocol, cast
from uuid import uuid4

from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from stepwire.errors import InvalidInput, Refused
from stepwire.fold import inputs
from stepwire.fold.content import inline_content
from stepwire.fold.conversation import Update
from stepwire.fold.rules import WITHDRAWN
from stepwire.fold.run import Run
from stepwire.ledger.conversations import THREAD_RECORD
from stepwire.sessions.agent.invocation import Plan, final_answer, find_input, plan
from stepwire.sessions.feeds.saved_feed import SavedFeed
from stepwire.wire.events import (
    Answer,
    Cancel,
    ClientEvent,
    Decision,
    Input,
    Output,
    Regenerate,
    UserPart,
)
from stepwire.wire.identity import MAX_NAME_LENGTH, Caller, Right, caller_id, derive_id
from stepwire.wire.message import json_text, well_formed
from stepwire.wire.ui import Part, UIMessage
from stepwire.wire.values import File, file_for
from stepwire_temporal.app import App
from stepwire_temporal.gateway.auth import Forbidden, NotFound, require
from stepwire_temporal.gateway.backend import Backend
from stepwire_temporal.gateway.events import MAX_TRANSIENTS, Followed, Follower, InvocationHandle
from stepwire_temporal.gateway.quotas import Quotas
from stepwire_temporal.loop import requests
from stepwire_temporal.loop.requests import checked_text, posted
from stepwire_temporal.runs.apps import find_workflow
from stepwire_temporal.runs.recovery import is_cancelled_early
from stepwire_temporal.runs.starter import RPC_TIMEOUT

Overlap = Literal["reject", "interrupt"]

_CANCELS_PER_PUBLISH = 50
_MAX_INLINE_URLS_LENGTH = 12_000
_LAUNCH_MS = 30_000
"""A message that is older than this, and has no workflow, was never brought to a gateway."""


class IdTaken(Refused):
    """Another message has the id that was given."""


class CallAnswer(NamedTuple):
    """An answer to a tool call. `value` is a result, an error's text, or a denial's reason."""

    decision: Decision
    value: Any = None


class ThreadInfo(NamedTuple):
    """A session that a caller created. `created_at` is in Unix milliseconds."""

    owner: str | None
    created_at: int
    metadata: dict[str, Any]


class SessionHost(Protocol):
    """The part of `Sessions` that an open session uses."""

    app: App
    backend: Backend
    quotas: Quotas
    checks_owners: bool

    async def admit(self, name: str, caller: Caller, *rights: Right) -> Caller: ...

    async def upload(self, name: str, caller: Caller, file: File) -> None: ...


class CallerSession:
    """One session, held open for one caller. `Sessions.open` makes it."""

    def __init__(self, sessions: SessionHost, feed: SavedFeed, caller: Caller) -> None:
        self.name = feed.name
        self.feed = feed
        self.caller = caller
        self._sessions = sessions
        self._backend = sessions.backend
        self._transients: deque[Output] = deque(maxlen=MAX_TRANSIENTS)

    @property
    def messages(self) -> list[UIMessage]:
        """The messages on the visible branch."""
        return self.feed.conversation.messages

    def notice(self, update: Update | None) -> None:
        """Keep transient data, which may come between `send` and `follow` and is never stored."""
        if update and isinstance(update.event, Output) and update.event.transient:
            self._transients.append(update.event)

    async def info(self) -> ThreadInfo | None:
        """Who created it, and when. None if nobody did, as when it began in the page."""
        record = await self.feed.ledger.records.get(self.name, THREAD_RECORD, "")
        return record and ThreadInfo(
            record.owner, record.created_at // 1000, record.value["metadata"]
        )

    async def belongs_to_another(self) -> bool:
        """Whether another created it, so that its metadata and state are not this caller's."""
        if self.caller.any_owner or not self._sessions.checks_owners:
            return False
        return bool((info := await self.info()) and info.owner != self.caller.id)

    async def exists(self) -> bool:
        """Whether it has a message or an owner."""
        return bool(self.feed.conversation.tree.siblings or await self.info())

    async def create(self, metadata: Mapping[str, Any]) -> bool:
        """Make the caller the owner of a new session. False if it exists."""
        if await self.exists():  # perhaps only since it was opened, and as another's
            await self._sessions.admit(self.name, self.caller)
            return False
        require(self.caller, "send")
        value = {"metadata": dict(metadata), "nonce": uuid4().hex}
        record = await self.feed.ledger.records.put_if_absent(
            self.name, THREAD_RECORD, "", value, owner=self.caller.id
        )
        # Another caller may have come first.
        await self._sessions.admit(self.name, self.caller)
        if record.value["nonce"] != value["nonce"]:
            return False
        await self.feed.ledger.conversations.create(self.name, self.caller.id)
        return True

    async def send(
        self,
        content: inputs.Content,
        *,
        message_id: str | None = None,
        edits: str | None = None,
        metadata: inputs.Metadata = None,
        overlap: Overlap | None = None,
        shown_id: str | None = None,
        creates: bool = False,
        after: str | None = None,
    ) -> InvocationHandle:
        """Send a message, or a new version of the message `edits`, and start its run.

        Sending it again under the same `message_id` gives the same invocation. `overlap` says
        what to do about unfinished work ahead of it. By default, the app decides.

        Args:
            shown_id: The id that viewers see, for a client whose edits keep a message's id.
            creates: Make the caller the owner, as `create` does, if the session is new.
            after: The id of a run whose branch it goes on, if not the visible one.
        """
        require(self.caller, "send")
        if message_id is not None:
            message_id = checked_text(message_id, "A message's id", MAX_NAME_LENGTH)
            await self.feed.recall([message_id])
        conversation = self.feed.conversation
        events = inputs.user_message(
            conversation,
            content,
            message_id=message_id,
            edits=edits,
            after=after,
            metadata=metadata,
        )
        for event in events:
            event.ui_id = shown_id or event.ui_id
        async with self._sessions.quotas.message(self.feed, self.caller, events[0].message_id):
            if creates:
                await self.create({})
            return await self._deliver(events, overlap)

    async def _deliver(
        self, events: Sequence[UserPart], overlap: Overlap | None
    ) -> InvocationHandle:
        urls_length = sum(len(e.part["url"]) for e in events if e.part["type"] == "file")
        for event in events:
            if "data" in event.part:
                event.part = {**event.part, "data": await self._inline(event.part["data"])}
            elif event.part["type"] == "file" and urls_length > _MAX_INLINE_URLS_LENGTH:
                event.part = await self._stored(event.part)
        if (message := self._sent_before(events)) is None:
            await self._in_the_way(overlap, None)
            try:
                message = cast(UserPart, await self._publish(events))
            except Refused:
                await self.feed.refresh()  # a repeat may have overtaken this
                if (message := self._sent_before(events)) is None:
                    raise
        check_not_withdrawn(self.feed, message)
        try:  # only the log's order tells which of two that raced is ahead
            in_the_way = await self._in_the_way(overlap, message)
        except Refused:
            await self.feed.publish(inputs.withdrawal(message.message_id, "busy"))
            raise
        await self._cancel(in_the_way)
        return await self._start(message)

    async def regenerate(
        self, message_id: str | None = None, *, key: str | None = None
    ) -> InvocationHandle:
        """Start a branch with a new reply in place of a message or a run, by default the last.

        Asking again under the same `key` gives the same invocation.
        """
        require(self.caller, "send")
        return await self._ask_once(inputs.regeneration(self.feed.conversation, message_id), key)

    async def retry(self, run_id: str, *, key: str | None = None) -> InvocationHandle:
        """Carry on from a failed or stopped run.

        Asking again for the same run, or else under the same `key`, gives the same invocation.
        """
        require(self.caller, "send")
        event = inputs.retry(self.feed.conversation, run_id)
        return await self._ask_once(event, key or f"retry {run_id}")

    async def _ask_once(self, event: Regenerate, key: str | None) -> InvocationHandle:
        def earlier() -> Input | None:
            return next((q for q in self._questions() if q.message_id == event.message_id), None)

        if key is not None:
            event.message_id = derive_id(self.name, "again", key)
        async with self._sessions.quotas.message(self.feed, self.caller, event.message_id):
            try:
                asked: ClientEvent | None = earlier() or await self._publish([event])
            except Refused:
                await self.feed.refresh()  # a repeat may have overtaken this
                if (asked := earlier()) is None:
                    raise
            question = cast(Input, asked)
            require_sender(self._sessions, self.feed, self.caller, question)
            return await self._start(question)

    async def answer(self, replies: Mapping[str, CallAnswer]) -> InvocationHandle:
        """Answer tool calls, by their ids. The invocation is pending while others still wait."""
        if not replies:
            raise InvalidInput("There is no answer to give.")
        await self.feed.recall([*map(str, replies)])
        conversation, answers = self.feed.conversation, []
        for call_id, reply in replies.items():
            answers.append(answer := inputs.answer(conversation, call_id, *reply))
            run = conversation.state.runs.get(answer.run_id)
            call = run.calls.get(call_id) if run else None
            if call and call.pending and call.approver not in (None, *self.caller.roles):
                raise Forbidden(f"Only a caller with the role {call.approver!r} may decide this.")
            if call and reply.decision in ("result", "error"):
                require(self.caller, "approve" if call.approver_only else "send")
            else:
                require(self.caller, right_for(answer, self.caller))
        for answer in answers:
            if answer.decision == "result":
                answer.value = await self._inline(answer.value)
        last = await self._publish(answers)
        for other in {a.run_id: a for a in answers if a.run_id != answers[-1].run_id}.values():
            await self._start(await find_input(self.feed, other.event_id))
        return await self._start(last)

    async def cancel(self, run_id: str | None = None) -> None:
        """Stop a run, started or not. By default, stop all that are open or about to start."""
        require(self.caller, "cancel")
        every = [*self.feed.conversation.state.stoppable, *await self._unopened(self._questions())]
        await self._cancel([run_id] if run_id else every)

    async def steer(
        self, text: str, *, run_id: str | None = None, message_id: str | None = None
    ) -> UserPart:
        """Add a message to a run in progress, and return once the run is bound to read it."""
        require(self.caller, "send")
        self._sessions.quotas.steer(self.caller, self.name)
        return await requests.steer(
            (await self._backend.starter()).temporal,
            self.feed,
            text,
            run_id=run_id,
            message_id=message_id,
            by=self.caller.client_id,
            app=self._sessions.app,
        )

    async def stop(
        self, reason: str, *, run_id: str | None = None, wait: bool = False
    ) -> tuple[str, str | None]:
        """Have a run stop and sum up. Returns its id and, with `wait`, its findings."""
        require(self.caller, "cancel")
        temporal, app = (await self._backend.starter()).temporal, self._sessions.app
        run, workflow_id = await requests.stop(
            temporal,
            self.feed,
            reason,
            run_id=run_id,
            by=self.caller.id,
            task_queue=app.task_queue,
            app=app,
        )
        findings = wait and await requests.findings_of(temporal, self.feed, run.id, workflow_id)
        return run.id, findings.text if findings else None

    def invocation(self, invocation_id: str) -> InvocationHandle:
        """An invocation by its id, whichever client asked for it, and started or not."""
        feed, conversation = self.feed, self.feed.conversation
        for run in reversed(conversation.runs_by_id.values()):
            if any(opening.invocation_id == invocation_id for opening in run.openings):
                return InvocationHandle(feed, invocation_id, run.id)
        open_runs = map(conversation.runs_by_id.__getitem__, conversation.state.runs)
        answers = filter(None, (final_answer(conversation, run) for run in open_runs))
        for event in (*answers, *self._questions()):
            if (planned := plan(feed, event)).invocation_id == invocation_id:
                return InvocationHandle(feed, invocation_id, planned.run_id, event.event_id, False)
        raise NotFound("This session has no such run.")

    def invocation_of(self, run: Run) -> InvocationHandle:
        """The invocation that a run's answers call for, or else its latest."""
        if answer := final_answer(self.feed.conversation, run):
            invocation_id = plan(self.feed, answer).invocation_id
            return InvocationHandle(self.feed, invocation_id, run.id, answer.event_id, False)
        return InvocationHandle(self.feed, run.invocation_id or "", run.id)

    async def in_progress(self) -> InvocationHandle | None:
        """What a client that has just loaded should follow: the visible run at work, or due."""
        conversation = self.feed.conversation
        visible = {run.id: run for run in conversation.runs}
        for run_id in (*conversation.state.queue, *conversation.state.runs):
            if run_id in visible and not (handle := self.invocation_of(visible[run_id])).is_over:
                return handle
        unopened = await self._unopened(self._questions())
        return self.invocation(unopened[0]) if unopened else None

    async def wait(self, handle: InvocationHandle) -> None:
        """Wait until an invocation is over."""
        self._backend.watch(handle)
        await self.feed.until(lambda: handle.is_over)

    async def wait_for_run(self, run_id: str) -> Run:
        """Wait through all of a run's invocations, until it has ended or needs an answer."""
        await self.wait(handle := self.invocation(run_id))
        await self.feed.until(lambda: not handle.run or self.feed.conversation.is_at_rest(run_id))
        if handle.run is None:
            raise NotFound("The session was deleted.")
        return handle.run

    async def follow(
        self, handle: InvocationHandle, after: str | None = None
    ) -> AsyncGenerator[Followed, None]:
        """An invocation's events until it is over: from its start, or from after a cursor."""
        async with aclosing(self.follow_batches(handle, after)) as batches:
            async for batch in batches:
                for followed in batch:
                    yield followed

    def follow_batches(
        self, handle: InvocationHandle, after: str | None = None
    ) -> AsyncGenerator[list[Followed], None]:
        """`follow`, with the events that are ready at once given together."""
        self._backend.watch(handle)
        return Follower(handle, after).batches(() if after else self._transients)

    async def _publish(self, events: Sequence[ClientEvent]) -> ClientEvent:
        return await self._backend.publish(self.feed, self.caller, events)

    async def _start(self, event: ClientEvent) -> InvocationHandle:
        planned = cast(Plan, await self._backend.act(self.feed, self.caller, event))
        return InvocationHandle(self.feed, planned.invocation_id, planned.run_id, event.event_id)

    async def _cancel(self, run_ids: Sequence[str]) -> None:
        if not run_ids:
            return
        # Newest first, so that no queued run gets its turn.
        cancels = [inputs.cancellation(run_id=run_id) for run_id in reversed(run_ids)]
        for start in range(0, len(cancels), _CANCELS_PER_PUBLISH):
            await self._publish(cancels[start : start + _CANCELS_PER_PUBLISH])
        self._backend.watcher.watch(self.name)
        await watch_stopped(self._backend, self.feed, run_ids)

    async def _inline(self, value: Any) -> Any:
        """`value` or, if it is too large for the channel, a reference to it in the ledger."""
        if (file := file_for(value, json_text(value))) is None:
            return value
        await self.feed.ledger.files.put(self.name, file, limits=self._sessions.quotas.limits)
        return file.reference

    async def _stored(self, part: Part) -> Part:
        """A file part, with the bytes of its data URL moved to the ledger."""
        if not part["url"].startswith("data:"):
            return part
        if (content := await asyncio.to_thread(inline_content, part["url"])) is None:
            raise InvalidInput("A file's data URL is malformed.")
        file = File(content, well_formed(part["mediaType"]))
        await self._sessions.upload(self.name, self.caller, file)
        return {**part, "url": file.url}

    def _sent_before(self, events: Sequence[UserPart]) -> UserPart | None:
        """The message that `events` repeat. Raises if another has their id."""
        message_id = events[0].message_id
        if (message := posted(self.feed, message_id)) is None:
            return None
        parts = self.feed.conversation.tree.owners[message_id].drafts[0].message["parts"]
        is_own = caller_id(message.sender) == self.caller.id and not message.run_id
        if not (is_own and parts == [event.part for event in events]):
            raise IdTaken(f"The message id {message_id!r} is taken.")
        return message

    def _questions(self) -> list[Input]:
        """The inputs that ask for a run of their own, oldest first."""
        return [
            event
            for event, verdict in self.feed.conversation.received.values()
            if verdict.kind == "count"
            and (
                isinstance(event, Regenerate) or (isinstance(event, UserPart) and not event.run_id)
            )
        ]

    async def _unopened(self, questions: Sequence[Input]) -> list[str]:
        """The runs that are about to start for `questions`."""
        state, run_ids = self.feed.conversation.state, []
        for question in (each for each in questions if each.message_id in state.waiting):
            planned = plan(self.feed, question)
            if is_cancelled_early(self.feed, planned):
                continue
            run_id = planned.run_id
            if question.timestamp < time.time() * 1000 - _LAUNCH_MS:
                workflow = await find_workflow((await self._backend.starter()).temporal, run_id)
                if not (workflow and workflow.status == WorkflowExecutionStatus.RUNNING):
                    continue
            run_ids.append(run_id)
        return run_ids

    async def _in_the_way(self, overlap: Overlap | None, message: Input | None) -> list[str]:
        """The runs that a message must interrupt. Raises `Refused` if it may not go ahead.

        A message overlaps with each run that is ahead of it in the log, and at work or about to
        be. One that waits for answers is in nobody's way.
        """
        conversation = self.feed.conversation
        state, runs = conversation.state, conversation.runs_by_id
        if overlap is None or (message and message.message_id in state.served):
            return []
        questions = self._questions()
        behind = [each for each in questions if message and each.serial >= message.serial]
        not_ahead = {state.served.get(each.message_id) for each in behind}
        ahead = [
            run_id
            for run_id, run in state.runs.items()
            if run_id not in not_ahead
            and not (run.awaits_approver or (run.requeued and overlap == "interrupt"))
            and (not run.suspension or final_answer(conversation, runs[run_id]))
        ]
        ahead += await self._unopened(questions[: len(questions) - len(behind)])
        if ahead and overlap == "reject":
            raise Refused("This session already has a run in progress.")
        if ahead:
            require(self.caller, "cancel")
        return ahead


async def watch_stopped(backend: Backend, feed: SavedFeed, names: Collection[str]) -> None:
    """Have the stopped messages that are named, by their ids or their runs', end with no worker.

    One with no workflow was never accepted, or is about to be, by a gateway that will watch it.
    """
    conversation = feed.conversation
    waiting = {
        event.message_id: plan(feed, event)
        for event, verdict in conversation.received.values()
        if verdict.kind == "count"
        and isinstance(event, Input)
        and event.message_id in conversation.state.waiting
    }
    with suppress(RPCError):  # the log still stops them
        for message_id, planned in waiting.items():
            is_named = message_id in names or planned.run_id in names
            if is_named and not backend.watcher.awaits_run(feed.name, message_id):
                temporal = (await backend.starter()).temporal
                if await find_workflow(temporal, planned.run_id, rpc_timeout=RPC_TIMEOUT):
                    backend.watcher.watch(feed.name, planned)


def check_not_withdrawn(feed: SavedFeed, event: ClientEvent) -> None:
    if isinstance(event, Input) and event.message_id in feed.conversation.state.withdrawn:
        raise Refused(WITHDRAWN)


def require_sender(host: SessionHost, feed: SavedFeed, caller: Caller, question: Input) -> None:
    """A run gets the claims of whoever starts it. With no `authorize`, nobody has any."""
    is_new = question.message_id not in feed.conversation.state.served
    may_differ = host.checks_owners or caller.roles or caller.claims
    if is_new and may_differ and caller_id(question.sender) != caller.id:
        raise Refused("Only the sender of a message can start its run.")


def right_for(event: ClientEvent, caller: Caller) -> Right:
    if isinstance(event, Answer):
        # Which right a result takes depends on its call, and the rules see to that.
        is_result = event.decision in ("result", "error")
        return "send" if is_result and "approve" not in caller.rights else "approve"
    return "cancel" if isinstance(event, Cancel) else "send"
