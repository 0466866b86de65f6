"""Channel messages to typed events and back, and the header that carries each field."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple, get_args

from stepwire.wire.events import (
    AGENT_EVENT_TYPES,
    AgentEvent,
    Answer,
    Cancel,
    Event,
    Input,
    Malformed,
    Output,
    Regenerate,
    RunEnd,
    RunReason,
    StepEnd,
    StepReason,
    StepStart,
    UserPart,
    Withdrawal,
    WithdrawalReason,
)
from stepwire.wire.message import Action, Headers, Message, json_text, parse_json

_AGENT_TYPES = {event_type.NAME: event_type for event_type in AGENT_EVENT_TYPES}
_REQUIRED: dict[type[Event], tuple[str, ...]] = {
    StepStart: ("run_id", "step_id"),
    StepEnd: ("run_id", "step_id", "start_serial"),
    Output: ("run_id", "message_id"),
    UserPart: ("message_id",),
    Regenerate: ("message_id",),
    Answer: ("message_id", "run_id"),
    Cancel: (),
    Withdrawal: ("input_id",),
}
_APPROVAL, _RESULT, _FAILURE = "tool-approval-response", "tool-result", "tool-result-error"


class Header(NamedTuple):
    """A header's name, and how to read its text. A reader gives None for what makes no sense."""

    name: str
    read: Callable[[str], Any] = str


def _count(text: str) -> int | None:
    value = parse_json(text)
    return value if _is_count(value) else None


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _object_of(accept: Callable[[Any], bool]) -> Callable[[str], dict[str, Any] | None]:
    def read(text: str) -> dict[str, Any] | None:
        value = parse_json(text)
        if not isinstance(value, dict):
            return None
        return {key: item for key, item in value.items() if accept(item)}

    return read


def _texts(text: str) -> list[str] | None:
    value = parse_json(text)
    return list(filter(_is_text, value)) if isinstance(value, list) else None


def _withdrawal_reason(text: str) -> str:
    return text if text in get_args(WithdrawalReason) else "discarded"


HEADERS = {
    "event_id": Header("event-id"),
    "message_id": Header("codec-message-id"),
    "parent": Header("parent"),
    "fork_of": Header("fork-of"),
    "regenerates": Header("msg-regenerate"),
    "run_id": Header("run-id"),
    "invocation_id": Header("invocation-id"),
    "input_id": Header("input-codec-message-id"),
    "run_client_id": Header("run-client-id"),
    "input_client_id": Header("input-client-id"),
    "error_code": Header("error-code"),
    "error_message": Header("error-message"),
    "step_id": Header("step-id"),
    "start_serial": Header("step-start-serial"),
    "status": Header("status"),
    "stream_id": Header("stream-id"),
    "steers": Header("steer-codec-message-ids", _texts),
    # The rest are ours. Stock clients ignore them.
    "rank": Header("step-rank"),
    "seal": Header("step-seal", lambda text: text == "true"),
    "label": Header("step-label"),
    "call_id": Header("step-call"),
    "finish_reason": Header("step-finish-reason"),
    "usage": Header("step-usage", _object_of(_is_count)),
    "model": Header("step-model"),
    "approvals": Header("step-approvals", _object_of(_is_text)),
    "approvers": Header("step-approvers", _object_of(_is_text)),
    "retry_reason": Header("step-retry-reason"),
    "retry_after": Header("step-retry-after", _count),
    "shutdown": Header("step-shutdown", lambda text: text == "true"),
    "stream_lengths": Header("stream-lengths", _object_of(_is_count)),
    "expires_at": Header("expires-at", _count),
    "withdrawn": Header("withdrawn", _withdrawal_reason),
    "refusal": Header("refusal"),
    "metadata": Header("message-metadata", _object_of(lambda _: True)),
    "retries": Header("retry-of"),
    "after_run": Header("after-run"),
    "news": Header("news", lambda text: text == "true"),
    "asked_at": Header("asked-at"),
}


@cache
def _headers_of(event_type: Any) -> list[tuple[str, Header]]:
    return [(item.name, HEADERS[item.name]) for item in fields(event_type) if item.name in HEADERS]


def read_headers(event_type: Any, transport: Headers) -> dict[str, Any]:
    """The fields of `event_type` that `transport` gives. An empty header counts as absent."""
    return {
        attribute: header.read(text)
        for attribute, header in _headers_of(event_type)
        if (text := transport.get(header.name))
    }


def write_headers(event: Event) -> Headers:
    """The transport headers for the fields that `event` has set."""
    event_type: Any = type(event)
    return {
        header.name: header_text(value)
        for attribute, header in _headers_of(event_type)
        if (value := getattr(event, attribute)) is not None and value is not False
    }


def header_text(value: Any) -> str:
    """A header's value: text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json_text(value)


class _Unreadable(Exception):
    pass


def decode(message: Message) -> Event | None:
    """The event in `message`: `Malformed` if it is broken, None if it is not ours to read."""
    event: Event | None
    try:
        if message.action in (Action.DELETE, Action.META) and message.name in _AGENT_TYPES:
            raise _Unreadable("it is not a create, an append or an update")
        if message.name == Input.NAME:
            event = _decode_input(message)
        elif message.name == Cancel.NAME:
            event = _build(Withdrawal if message.transport.get("withdrawn") else Cancel, message)
        elif message.name in _AGENT_TYPES:
            event = _decode_agent_event(_AGENT_TYPES[message.name], message)
        elif message.name is None and message.action is Action.APPEND:
            event = _decode_agent_event(Output, message)  # hosted Ably may leave the name off
        else:
            return None
    except _Unreadable as problem:
        event = Malformed(problem=f"Malformed {message.name}: {problem}.")
    if event is not None:
        event.serial, event.timestamp = message.serial, message.timestamp
        event.sender = message.client_id
    return event


def _build(event_type: type[Event], message: Message, **given: Any) -> Event:
    values = read_headers(event_type, message.transport) | given
    for attribute in _REQUIRED.get(event_type, ("run_id",)):
        if not values.get(attribute):
            raise _Unreadable(f"it has no {HEADERS[attribute].name} header")
    # Late joiners never see an ephemeral message, so it must not change the conversation.
    transient = event_type is Output and _is_transient(message.codec)
    if message.ephemeral and not transient:
        raise _Unreadable("only a transient data chunk may be ephemeral")
    return event_type(**values)


def _is_transient(codec: dict[str, str]) -> bool:
    return codec.get("transient") == "true" and codec.get("kind", "").startswith("data-")


def _decode_agent_event(event_type: type[AgentEvent], message: Message) -> Event:
    if event_type is Output:
        return _build(
            Output, message, codec=message.codec, data=message.data, action=message.action
        )
    if event_type is RunEnd:
        return _build(RunEnd, message, reason=_reason(message, "run-reason", RunReason))
    if event_type is StepEnd:
        return _build(StepEnd, message, reason=_reason(message, "step-reason", StepReason))
    return _build(event_type, message)


def _reason(message: Message, header: str, reasons: Any) -> str:
    reason = message.transport.get(header, "")
    return reason if reason in get_args(reasons) else "complete"


def _decode_input(message: Message) -> Event:
    kind = message.codec.get("kind")
    if kind in (_APPROVAL, _RESULT, _FAILURE):
        return _decode_answer(message)
    if "supersedes" in message.transport:
        raise _Unreadable("only an answer to a tool call may supersede a run")
    if kind == "regenerate":
        if not (message.transport.get("msg-regenerate") or message.transport.get("retry-of")):
            raise _Unreadable("it has no msg-regenerate header")
        return _build(Regenerate, message)
    if kind != "user-message":
        raise _Unreadable(f"{kind!r} is not a kind of input")
    if message.transport.get("role", "user") != "user":
        raise _Unreadable("a user's message must have the role 'user'")
    ui_id = message.codec.get("messageId") or message.transport.get("codec-message-id")
    return _build(UserPart, message, part=_decode_part(message), ui_id=ui_id)


def _decode_part(message: Message) -> dict[str, Any]:
    part_type, data = message.codec.get("partType", ""), message.data
    if part_type.startswith("data-"):
        part_id = message.codec.get("id")
        return {"type": part_type, "data": data} | ({"id": part_id} if part_id else {})
    if part_type == "text" and isinstance(data, str | None):
        return {"type": "text", "text": data or ""}
    if part_type == "file" and isinstance(data, str):
        part = {"type": "file", "mediaType": message.codec.get("mediaType", ""), "url": data}
        filename = message.codec.get("filename")
        return part | ({"filename": filename} if filename else {})
    raise _Unreadable("a part is text, a file's URL or data")


def _decode_answer(message: Message) -> Event:
    codec = message.codec
    data = message.data if isinstance(message.data, dict) else {}
    if not codec.get("toolCallId"):
        raise _Unreadable("it has no toolCallId header")
    if codec["kind"] == _APPROVAL:
        decision = "approved" if codec.get("approved") == "true" else "denied"
        value = codec.get("reason") or None
    elif codec["kind"] == _RESULT:
        decision, value = "result", data.get("output")
    else:
        decision, value = "error", text if isinstance(text := data.get("message"), str) else ""
    superseded = message.transport.get("supersedes")
    return _build(
        Answer,
        message,
        run_id=superseded or message.transport.get("run-id"),
        call_id=codec["toolCallId"],
        decision=decision,
        value=value,
        fork=bool(superseded),
        fork_ids=_seed_ids(data.get("forkSeed")),
    )


def _seed_ids(seed: Any) -> tuple[str, ...]:
    copies = seed.get("messages") if isinstance(seed, dict) else None
    if not isinstance(copies, list):
        return ()
    ids = (copy.get("codecMessageId") for copy in copies if isinstance(copy, dict))
    return tuple(copy_id for copy_id in ids if copy_id and isinstance(copy_id, str))


def encode(event: Event) -> Message:
    """The message that carries `event`."""
    message = Message(
        name=event.NAME,
        transport=write_headers(event),
        serial=event.serial,
        timestamp=event.timestamp,
        client_id=event.sender,
    )
    if isinstance(event, AgentEvent):
        _encode_agent_event(event, message)
    elif isinstance(event, Input):
        message.transport |= {"role": "user", "stream": "false"}
        _encode_input(event, message)
    return message


def _encode_agent_event(event: AgentEvent, message: Message) -> None:
    transport = message.transport
    transport.setdefault("run-client-id", "")
    if isinstance(event, StepStart | StepEnd | Output):
        transport["step-client-id"] = event.input_client_id or ""
    if isinstance(event, Output):
        transport |= {"role": "assistant", "stream": header_text(event.status is not None)}
        message.codec, message.data, message.action = event.codec, event.data, event.action
        message.ephemeral = _is_transient(event.codec)
    elif isinstance(event, RunEnd):
        transport["run-reason"] = event.reason
    elif isinstance(event, StepEnd):
        transport["step-reason"] = event.reason


def _encode_input(event: Input, message: Message) -> None:
    message.data = ""
    if isinstance(event, UserPart):
        part: dict[str, Any] = dict(event.part)
        message.transport["discrete"] = "true"
        message.codec = {"kind": "user-message", "messageId": event.ui_id, "partType": part["type"]}
        message.codec |= {key: part[key] for key in ("mediaType", "filename", "id") if key in part}
        message.data = part.get("text", part.get("url", part.get("data")))
    elif isinstance(event, Answer):
        _encode_answer(event, message)
    else:
        message.codec = {"kind": "regenerate"}


def _encode_answer(event: Answer, message: Message) -> None:
    message.codec = {"toolCallId": message.transport.pop(HEADERS["call_id"].name)}
    if event.decision == "result":
        message.codec["kind"], message.data = _RESULT, {"output": event.value}
    elif event.decision == "error":
        message.codec["kind"], message.data = _FAILURE, {"message": event.value}
    else:
        message.codec |= {"kind": _APPROVAL, "approved": header_text(event.decision == "approved")}
        if event.value:
            message.codec["reason"] = event.value
    if event.fork:
        message.transport |= {"supersedes": message.transport.pop("run-id"), "role": "assistant"}
