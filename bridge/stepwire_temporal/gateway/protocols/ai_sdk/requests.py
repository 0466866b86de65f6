"""What a chat's POST asks of a session. Of all its messages, one is read, and only for what is new.

A request has no id of its own, so a repeat is known by what it would replace.
"""

from functools import partial
from itertools import pairwise, takewhile
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field

from stepwire.errors import InvalidInput, Refused
from stepwire.fold.run import Run
from stepwire.fold.tree import Node, Question
from stepwire.wire.identity import derive_id
from stepwire.wire.message import json_text
from stepwire.wire.ui import Part
from stepwire_temporal.gateway.caller_session import CallAnswer, CallerSession, IdTaken
from stepwire_temporal.gateway.events import InvocationHandle, pending_calls
from stepwire_temporal.gateway.files import FileLinks
from stepwire_temporal.gateway.http import Body
from stepwire_temporal.gateway.protocols.ai_sdk.messages import Json, Reply, browser_calls, turns


class _Approval(BaseModel):
    id: str
    approved: bool | None = Field(None, strict=True)
    reason: str | None = None


class _Part(BaseModel):
    """The fields that are read of any part."""

    model_config = ConfigDict(extra="allow")

    type: str
    id: Any = None
    text: str | None = None
    data: Any = None
    output: Any = None
    state: str | None = None
    approval: _Approval | None = None
    call_id: Annotated[str | None, Field(alias="toolCallId")] = None
    error: Annotated[str | None, Field(alias="errorText")] = None
    tool_metadata: Annotated[Any, Field(alias="toolMetadata")] = None


class ChatMessage(Body):
    """One of the messages in a chat's POST."""

    id: str
    role: Literal["user", "assistant"]
    parts: list[_Part]
    metadata: Any = None

    @property
    def content(self) -> list[Json]:
        return [part.model_dump(by_alias=True, exclude_unset=True) for part in self.parts]


class ChatRequest(Body):
    """A chat's POST. `message` is for a transport that sends only the last one."""

    id: str
    messages: list[Any] = Field([])
    message: Any = None
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: Annotated[str | None, Field(alias="messageId")] = None

    def subject(self) -> ChatMessage:
        """The message that the request is about: the one that it names, or else the last."""
        given = self.messages if self.message is None else [self.message]
        if not (given and all(isinstance(each, dict) for each in given)):
            raise InvalidInput("messages must be a list of one or more messages.")
        named = (each for each in given if self.message_id and each.get("id") == self.message_id)
        return ChatMessage.parse(next(named, given[-1]))


async def act(
    session: CallerSession, request: ChatRequest, links: FileLinks
) -> tuple[InvocationHandle, list[Json]]:
    """The invocation to follow, and the parts that the chat already has of its reply."""
    message, regenerates = request.subject(), request.trigger == "regenerate-message"
    if regenerates and isinstance(replaced := _find(session, request.message_id), Run):
        return await session.regenerate(replaced.id, key=replaced.first_id), []
    node = _find(session, message.id)
    if regenerates and node and (reply := _reply_after(session, node)):
        return await _regenerate(session, reply.run), []
    if message.role == "assistant":
        return await _answer(session, message), message.content
    is_edit = request.message_id == message.id and not regenerates
    parts = [links.stored(cast(Part, part)) for part in message.content]
    send = partial(
        session.send, parts, shown_id=message.id, metadata=message.metadata, creates=True
    )
    if not isinstance(node, Question):
        return await send(message_id=message.id), []
    if not (node.withdrawn and (is_edit or regenerates)):
        try:  # `sendMessage()` after a lost connection looks like an edit that changes nothing
            return await send(message_id=node.draft.key), []
        except IdTaken:
            if not is_edit:
                raise
    # An edit keeps its message's id in the chat, and needs one of its own in the log.
    return await send(message_id=derive_id(node.draft.key, json_text(parts)), edits=message.id), []


def _find(session: CallerSession, message_id: str | None) -> Node | None:
    try:
        return session.feed.conversation.tree.find(message_id)[0] if message_id else None
    except InvalidInput:
        return None


def _reply_after(session: CallerSession, node: Node) -> Reply | None:
    """The reply that follows a message, unless that message was turned away."""
    branch = turns(session.feed.conversation.tree.path(node))
    for turn, after in pairwise(branch):
        if (turn.run if isinstance(turn, Reply) else turn) is node and isinstance(after, Reply):
            return None if after.run.withdrawn else after
    return None


async def _regenerate(session: CallerSession, run: Run) -> InvocationHandle:
    """This is also how a chat tries again after an error, which must repeat nothing."""
    if run.status == "error":
        return await session.retry(run.id)
    if run.cancel_requested or (handle := session.invocation_of(run)).is_over:
        return await session.regenerate(run.id, key=run.first_id)
    return handle


async def _answer(session: CallerSession, message: ChatMessage) -> InvocationHandle:
    """Take what the chat says of the calls that wait. The stream puts the rest right."""
    branch = turns(session.feed.conversation.tree.path(_find(session, message.id)))
    reply = next((t for t in branch if isinstance(t, Reply) and t.id == message.id), None)
    if reply is None:
        raise InvalidInput(
            f"The session has no reply {message.id[:80]!r}. Only a user's message can be sent."
        )
    if answers := _new_answers(session, reply, message):
        try:
            return await session.answer(answers)
        except Refused:
            await session.feed.refresh()  # a repeat, or another tab, may have overtaken this
            if _new_answers(session, reply, message):
                raise
    return session.invocation_of(reply.run)


def _new_answers(
    session: CallerSession, reply: Reply, message: ChatMessage
) -> dict[str, CallAnswer]:
    waiting = {call["toolCallId"]: call for call in pending_calls(session.feed, reply.run)}
    asked_at, answers = browser_calls(session.feed, reply.run), {}
    for part in message.parts:
        if (call := waiting.get(call_id := part.call_id or "")) is None:
            continue
        if "approval" in call:
            given = part.approval if part.state == "approval-responded" else None
            if given and given.id == call["approval"]["id"] and given.approved is not None:
                answers[call_id] = CallAnswer(
                    "approved" if given.approved else "denied", given.reason
                )
        elif _answers_earlier_question(message, part, call, asked_at.get(call_id)):
            continue
        elif part.state == "output-available":
            answers[call_id] = CallAnswer("result", part.output)
        elif part.state == "output-error":
            answers[call_id] = CallAnswer("error", part.error or "")
    return answers


def _answers_earlier_question(
    message: ChatMessage, part: _Part, call: Part, asked_at: str | None
) -> bool:
    """A call may ask many questions, and the answer to one must not pass for that to the next.

    A stream can renew a call's metadata only in the chat's last step. Before that, the text tells.
    """
    if "question" not in call:
        return False
    last_step = takewhile(lambda each: each.type != "step-start", reversed(message.parts))
    if any(each is part for each in last_step):
        return bool(part.tool_metadata != {"askedAt": asked_at})
    return not any(
        (each.type, each.id, each.data) == ("data-question", part.call_id, call["question"])
        for each in message.parts
    )
