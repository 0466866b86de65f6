"""Which transport header carries which field of an event, and how each is spelled."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple, get_args

from stepwire.wire.events import Event, WithdrawalReason
from stepwire.wire.message import Headers, json_text, parse_json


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
    "approvals": Header("step-approvals", _object_of(_is_text)),
    "stream_lengths": Header("stream-lengths", _object_of(_is_count)),
    "expires_at": Header("expires-at", _count),
    "withdrawn": Header("withdrawn", _withdrawal_reason),
    "retries": Header("retry-of"),
    "after_run": Header("after-run"),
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
