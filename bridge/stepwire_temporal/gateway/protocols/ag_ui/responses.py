"""An invocation's neutral events as AG-UI's, between two snapshots of the conversation."""

import json
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from ag_ui import core as ag
from pydantic import BaseModel, ValidationError

from stepwire.errors import InvalidInput
from stepwire.fold.parts import tool_name
from stepwire.fold.run import Run
from stepwire.pacing import let_others_run
from stepwire.sessions.agent.run import AgentRun
from stepwire.sessions.feeds.saved_feed import resolve_value
from stepwire.wire.message import json_text
from stepwire.wire.ui import Part
from stepwire.wire.values import referenced_id
from stepwire_temporal.gateway import events
from stepwire_temporal.gateway.caller_session import CallerSession
from stepwire_temporal.gateway.events import InvocationHandle, pending_calls
from stepwire_temporal.gateway.files import FileLinks
from stepwire_temporal.gateway.protocols.ag_ui.messages import (
    Placed,
    activity_of,
    awaits_result,
    interrupt_id,
    messages_of,
    outcome_of,
    place,
)
from stepwire_temporal.state import StateView

Events = Iterator[ag.BaseEvent]
Batches = AsyncGenerator[list[events.Followed], None]

_LAST_ID = "end"
_PLACEHOLDER = "stepwire-placeholder"
# Without this, the client keeps the activities that a snapshot leaves out.
_OWNS_ACTIVITIES = {"@ag-ui/client": {"authoritativeActivityTypes": None}}
_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
    "additionalProperties": False,
}


class Place(BaseModel):
    """Where a client is in a stream, and what it has open. Its JSON is an event's id."""

    invocation: str = ""
    cursor: str = ""
    parts: dict[int, dict[int, Placed]] = {}
    """By attempt and index. For a call, the id is the call's own."""
    latest: dict[int, Placed] = {}
    """Where each unfinished attempt's last part went."""
    subagents: list[str] = []

    @classmethod
    def parse(cls, last_event_id: str | None) -> Self | None:
        try:
            return cls.model_validate_json(last_event_id) if last_event_id else None
        except ValidationError:
            raise InvalidInput("Last-Event-ID names no place in a stream.") from None

    def __str__(self) -> str:
        fields = {name: value for name, value in vars(self).items() if value}
        return json.dumps(fields, separators=(",", ":"))  # in ASCII, as a header has to be


class _Waiting(NamedTuple):
    run: Run
    call: Part
    interrupt_id: str


class EventWriter:
    """Writes one response. With a `resumed` place, it carries on where another broke off."""

    def __init__(
        self,
        given: ag.RunAgentInput,
        session: CallerSession,
        view: StateView,
        links: FileLinks,
        resumed: Place | None,
    ) -> None:
        self._ids: dict[str, Any] = {"thread_id": given.thread_id, "run_id": given.run_id}
        self._session = session
        self._view = view
        self._links = links
        self._is_resumed = resumed is not None
        self._place = resumed or Place()
        self._shown: dict[str, str] = {message.id: message.role for message in given.messages}
        """The role of each message that the client has, by id and in order."""
        self._may_have_more = self._is_resumed
        self._ended_subagents: set[str] = set()

    def stream(self, handle: InvocationHandle | None) -> AsyncGenerator[str, None]:
        """The response's events: an invocation's or, with no `handle`, only the conversation."""
        if handle is None:
            return self._conversation()
        # Here, a wrong cursor can still be refused with a status.
        return self._run(handle, self._session.follow_batches(handle, self._place.cursor or None))

    def _started(self) -> ag.BaseEvent:
        return ag.RunStartedEvent(**self._ids, protocol_version=ag.PROTOCOL_VERSION)

    async def _conversation(self) -> AsyncGenerator[str, None]:
        yield _frames([self._started(), *await self._ending(None)], _LAST_ID)

    async def _run(self, handle: InvocationHandle, batches: Batches) -> AsyncGenerator[str, None]:
        if not self._is_resumed:
            yield _frames([self._started(), *self._begin(handle)], str(self._place))
        while True:
            async with aclosing(batches):
                async for batch in batches:
                    if encoded := await self._encode_batch(batch, handle.run):
                        yield _frames(encoded, str(self._place))
            # Another tab may have answered before this one had heard that the run waits.
            later = self._session.invocation_of(handle.run) if handle.run else handle
            if handle.status != "suspended" or later.id == handle.id:
                break
            handle, batches = later, self._session.follow_batches(later)
            yield _frames(self._begin(handle), str(self._place))
        yield _frames(await self._ending(handle), _LAST_ID)

    def _begin(self, handle: InvocationHandle) -> list[ag.BaseEvent]:
        """Show the conversation as it was ahead of an invocation."""
        self._place.invocation, self._place.cursor = handle.id, ""
        return [*self._close_all(), *self._snapshots(self._messages(without=handle.id))]

    async def _encode_batch(
        self, batch: list[events.Followed], run: Run | None
    ) -> list[ag.BaseEvent]:
        is_over = isinstance(batch[-1].event, events.Suspended | events.Ended)
        is_stale = self._may_have_more or any(
            isinstance(event, events.StepWithdrawn | events.Steered) for _, event in batch
        )
        # Only until the next await is the fold at the batch's end.
        messages = self._messages() if is_stale and not is_over else None
        encoded: list[ag.BaseEvent] = []
        for _, event in batch:
            encoded += self._encode(event, run)
            await let_others_run()
        self._place.cursor = batch[-1].cursor
        return encoded if messages is None else [*encoded, *self._snapshots(messages)]

    def _encode(self, event: events.RunEvent, run: Run | None) -> Events:
        match event:
            case events.PartDelta():
                if opened := self._place.parts.get(event.attempt, {}).get(event.index):
                    yield _delta(opened, event.text)
            case events.PartStarted():
                yield from self._open(event.attempt, event.index, event.part, event.serial)
            case events.PartEnded():
                yield from self._close(event.attempt, event.index)
            case events.ToolCalled():
                yield from self._call(event)
                yield from self._result(event.call, run)
            case events.ToolResult():
                yield from self._result(event.call, run)
            case events.Data(transient=True):
                yield ag.CustomEvent(name=event.part["type"], value=event.part["data"])
            case events.Data():
                part = self._links.shown(event.part)
                if part["type"] == "data-child":
                    yield from self._subagent(part)
                yield self._activity(activity_of(part, event.serial, event.message_id))
            case events.StepEnded() | events.StepWithdrawn():
                yield from self._close_attempt(event.attempt)
                if isinstance(event, events.StepEnded) and (outage := event.outage):
                    value = {"reason": outage.reason, "retryAt": outage.retry_at}
                    yield ag.CustomEvent(name="outage", value=value)

    def _open(self, attempt: int, index: int, part: Part, serial: str) -> Events:
        if "toolCallId" in part and not self._view.is_tool_call(part):
            return
        latest = self._place.latest
        kind, message_id = latest[attempt] = place(part, serial, latest.get(attempt))
        opened = kind, part.get("toolCallId", message_id)
        was_open = self._is_open(opened)  # the parts of one message may overlap
        self._place.parts.setdefault(attempt, {})[index] = opened
        self._shown[message_id] = "reasoning" if kind == "reasoning" else "assistant"
        if was_open:
            return
        if kind == "text":
            yield ag.TextMessageStartEvent(message_id=message_id, role="assistant")
        elif kind == "reasoning":
            yield ag.ReasoningStartEvent(message_id=message_id)
            yield ag.ReasoningMessageStartEvent(message_id=message_id)
        else:
            yield ag.ToolCallStartEvent(
                tool_call_id=opened[1], tool_call_name=tool_name(part), parent_message_id=message_id
            )

    def _is_open(self, part: Placed) -> bool:
        return any(part in parts.values() for parts in self._place.parts.values())

    def _close(self, attempt: int, index: int) -> Events:
        part = self._place.parts.get(attempt, {}).pop(index, None)
        if part is None or self._is_open(part):
            return
        kind, key = part
        if kind == "text":
            yield ag.TextMessageEndEvent(message_id=key)
        elif kind == "reasoning":
            yield ag.ReasoningMessageEndEvent(message_id=key)
            yield ag.ReasoningEndEvent(message_id=key)
        else:
            yield ag.ToolCallEndEvent(tool_call_id=key)

    def _close_attempt(self, attempt: int) -> Events:
        for index in list(self._place.parts.get(attempt, ())):
            yield from self._close(attempt, index)
        self._place.parts.pop(attempt, None)
        self._place.latest.pop(attempt, None)

    def _close_all(self) -> Events:
        for attempt in list(self._place.parts):
            yield from self._close_attempt(attempt)

    def _call(self, event: events.ToolCalled) -> Events:
        is_streamed = event.index in self._place.parts.get(event.attempt, ())
        if not is_streamed and self._view.is_tool_call(call := event.call):
            yield from self._open(event.attempt, event.index, call, event.serial)
            yield _delta(("call", call["toolCallId"]), json_text(call.get("input", {})))
        yield from self._close(event.attempt, event.index)

    def _result(self, call: Part, run: Run | None) -> Events:
        slot = run.transcript.calls.get(call["toolCallId"]) if run else None
        outcome = outcome_of(call, slot) if slot and self._view.is_tool_call(call) else None
        if isinstance(outcome, ag.ActivityMessage):
            yield self._activity(outcome)
        elif outcome:
            self._shown[outcome.id] = outcome.role
            yield ag.ToolCallResultEvent(
                message_id=outcome.id,
                tool_call_id=outcome.tool_call_id,
                content=outcome.content,
                metadata=outcome.metadata,
                role="tool",
            )

    def _activity(self, activity: ag.ActivityMessage) -> ag.BaseEvent:
        self._shown[activity.id] = activity.role
        return ag.ActivitySnapshotEvent(
            message_id=activity.id, activity_type=activity.activity_type, content=activity.content
        )

    def _subagent(self, part: Part) -> Events:
        """A child goes by the name of its session, to which a client can connect."""
        child, running = part["data"], self._place.subagents
        name, status = child["session"], child["status"]
        may_have_ended = name in self._ended_subagents or (self._is_resumed and status != "running")
        if name not in running and not may_have_ended:
            running.append(name)
            yield ag.SubagentStartedEvent(
                subagent_run_id=name, name=child["name"], parent_tool_call_id=part["id"]
            )
        if name in running and status != "running":
            running.remove(name)
            self._ended_subagents.add(name)
            if status in ("complete", "stopped"):
                yield ag.SubagentFinishedEvent(subagent_run_id=name)
            else:
                message = child["latest"] if status == "error" else "It was cancelled."
                yield ag.SubagentErrorEvent(subagent_run_id=name, message=message, code=status)

    def _messages(self, without: str | None = None) -> list[ag.Message]:
        return messages_of(self._session.feed.conversation, self._view, self._links, without)

    def _snapshots(self, messages: list[ag.Message]) -> Events:
        """Leave the client with exactly `messages`.

        It takes a snapshot as a merge: what it has stays in place, what it lacks goes last, and
        its reasoning stays unless the snapshot has some. So it may first have to be cut back.
        """
        wanted = {message.id: message.role for message in messages}
        had = [key for key in self._shown if key in wanted]
        same = 0
        kept: list[ag.Message] = []
        for message in messages:
            if had[same : same + 1] == [message.id]:
                same += 1
            elif message.role != "activity" or message.id in self._shown:  # requests list none
                break
            kept.append(message)
        is_in_order = same == len(had) and not self._may_have_more
        base = messages if is_in_order else kept
        has_reasoning = self._may_have_more or "reasoning" in self._shown.values()
        if has_reasoning and all(message.role != "reasoning" for message in base):
            yield _snapshot([*base, ag.ReasoningMessage(id=_PLACEHOLDER, content="")])
            yield _snapshot([*base, ag.AssistantMessage(id=_PLACEHOLDER)])
        elif not is_in_order:
            yield _snapshot(base)
        yield _snapshot(messages)
        self._shown, self._may_have_more = dict(wanted), False

    async def _ending(self, handle: InvocationHandle | None) -> list[ag.BaseEvent]:
        """Close what is open, show the conversation as the log has it, and say how it stands."""
        status = handle.status if handle else "complete"
        ending = [*self._close_all()]
        ending += (_unfinished_subagent(name, status) for name in self._place.subagents)
        messages, waiting = self._messages(), self._waiting()
        await self._load_arguments(messages, [each.call for each in waiting])
        ending += self._snapshots(messages)
        if handle and status == "error":
            return [*ending, ag.RunErrorEvent(message=handle.error or "The run failed.")]
        is_cancelled = status == "cancelled"
        outcome = ag.RunFinishedCancelledOutcome() if is_cancelled else await self._outcome(waiting)
        output = handle.run.output if handle and handle.run else None
        result = await resolve_value(self._session.feed, output)
        return [*ending, ag.RunFinishedEvent(**self._ids, outcome=outcome, result=result)]

    async def _outcome(self, waiting: list[_Waiting]) -> ag.RunFinishedOutcome:
        """An outcome has interrupts or calls to run, so the calls wait for a later response."""
        if asking := [each for each in waiting if not awaits_result(each.call, self._view)]:
            interrupts = [await self._interrupt(*each) for each in asking]
            return ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        to_run = [each.call["toolCallId"] for each in waiting]
        return ag.RunFinishedSuccessOutcome(pending_tool_call_ids=to_run or None)

    def _waiting(self) -> list[_Waiting]:
        """The calls that wait for this caller. One for another role must not block them."""
        feed, roles = self._session.feed, (None, *self._session.caller.roles)
        return [
            _Waiting(run, call.copy(), interrupt_id(feed.conversation, run, call["toolCallId"]))
            for run in feed.conversation.runs
            if feed.conversation.is_at_rest(run.id)
            for call in pending_calls(feed, run)
            if call.get("approval", {}).get("approver") in roles
        ]

    async def _load_arguments(self, messages: list[ag.Message], calls: list[Part]) -> None:
        """Whoever is to run or approve a call needs its arguments, and not a preview."""
        large = {each["toolCallId"]: each for each in calls if referenced_id(each.get("input"))}
        for message in messages if large else ():
            for shown in getattr(message, "tool_calls", None) or ():
                if call := large.get(shown.id):
                    whole = await resolve_value(self._session.feed, call["input"])
                    shown.function.arguments = json_text(whole)

    async def _interrupt(self, run: Run, call: Part, key: str) -> ag.Interrupt:
        feed, call_id = self._session.feed, call["toolCallId"]
        interrupt = ag.Interrupt(id=key, reason="input_required")
        state = feed.conversation.state.runs.get(run.id)
        if state and state.suspension and (expires_at := state.suspension.expires_at):
            interrupt.expires_at = datetime.fromtimestamp(expires_at / 1000, UTC).isoformat()
        if self._view.is_tool_call(call):
            interrupt.tool_call_id, value = call_id, call.get("question")
        else:
            readable = AgentRun(feed, run.id, run.invocation_id)
            value = (await self._view.interrupt(readable, call)).get("value")
        if call["state"] == "approval-requested":
            interrupt.reason, interrupt.response_schema = "tool_call", _APPROVAL_SCHEMA
            interrupt.message = f"Allow {tool_name(call)}?"
        elif isinstance(value, str):
            interrupt.message = value
        interrupt.metadata = None if value is None else {"value": value}
        return interrupt


def _delta(part: Placed, text: str) -> ag.BaseEvent:
    kind, key = part
    if kind == "text":
        return ag.TextMessageContentEvent(message_id=key, delta=text)
    if kind == "reasoning":
        return ag.ReasoningMessageContentEvent(message_id=key, delta=text)
    return ag.ToolCallArgsEvent(tool_call_id=key, delta=text)


def _unfinished_subagent(name: str, status: str) -> ag.BaseEvent:
    if status == "suspended":
        suspended = ag.SubagentFinishedSuspendedOutcome()
        return ag.SubagentFinishedEvent(subagent_run_id=name, outcome=suspended)
    return ag.SubagentErrorEvent(subagent_run_id=name, message="Its run ended.", code="cancelled")


def _snapshot(messages: list[ag.Message]) -> ag.BaseEvent:
    return ag.MessagesSnapshotEvent(messages=messages, metadata=_OWNS_ACTIVITIES)


def _frames(encoded: Iterable[ag.BaseEvent], event_id: str) -> str:
    """Only the last has an id, since that stands after all of them."""
    frames = (f"data: {event.model_dump_json(by_alias=True)}\n" for event in encoded)
    return "\n".join(frames) + f"id: {event_id}\n\n"
