"""Ably's protocol: its errors and formats, and the checks on what clients send.

Whatever passes the checks can be delivered in both JSON and msgpack.
"""

import base64
import json
import math
import re
from enum import Enum
from typing import Any, Protocol, TypeGuard

import msgpack
import orjson

from stepwire.channel.link import Json as Json
from stepwire.channel.link import Op as Op
from stepwire.relay.limits import MAX_BATCH_MESSAGES, MAX_DEPTH, MAX_NAME_LENGTH
from stepwire.wire.message import MAX_PUBLISH_BYTES, Action

_ACTIONS = (Action.CREATE, Action.APPEND, Action.UPDATE, Action.DELETE)
_NOT_TEXT = "Text, and the keys of objects, must be Unicode text with no lone surrogate."
_BINARY_ENCODING = re.compile(r"((json/)?(utf-8/)?cipher\+[a-z0-9-]{1,32}/)?base64")


class Rejection(Exception):
    """An error for the client, under one of Ably's codes. It never quotes a credential."""

    def __init__(self, code: int, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status or (code // 100 if code < 60000 else 400)

    @property
    def info(self) -> Json:
        return {"code": self.code, "statusCode": self.status, "message": str(self)}


class Format(Enum):
    """The encoding of a client's frames and bodies. Inside the relay, messages take JSON's form."""

    JSON = "application/json"
    MSGPACK = "application/x-msgpack"

    @classmethod
    def named_in(cls, text: str) -> "Format":
        return cls.MSGPACK if "msgpack" in text else cls.JSON

    def decode(self, raw: bytes) -> Any:
        """Parse leniently: a bad value should cost its own publish, not the connection."""
        try:
            if self is Format.JSON:
                return json.loads(raw)
            return msgpack.unpackb(raw, strict_map_key=False, unicode_errors="surrogateescape")
        except (ValueError, TypeError, RecursionError):
            raise Rejection(40000, f"This is not {self.value}, or it nests too deep.") from None

    def encode(self, value: Any) -> bytes:
        return orjson.dumps(value) if self is Format.JSON else msgpack.packb(value)

    def present(self, message: Json) -> Json:
        """A message as this format carries it: msgpack has bytes where JSON has base64."""
        if self is Format.JSON or not message.get("encoding", "").endswith("base64"):
            return message
        binary = {**message, "data": base64.b64decode(message["data"])}
        if encoding := binary.pop("encoding").rpartition("/")[0]:
            binary["encoding"] = encoding
        return binary


class Socket(Protocol):
    """What a connection needs of its WebSocket."""

    def write(self, frame: bytes) -> None:
        """Queue a frame. A client that falls too far behind is dropped."""

    async def drained(self) -> None:
        """Wait until the client has taken most of what was written."""

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def close(self, code: int) -> None:
        """Close after what was written."""

    def abort(self) -> None: ...


def is_name(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and value.isprintable()


def channel_name(value: Any) -> str:
    if not is_name(value) or value[0] in "[:":
        raise Rejection(
            40010,
            f"A channel name is 1 to {MAX_NAME_LENGTH} printable characters, "
            "and starts with neither [ nor a colon.",
        )
    return value


def read_batch(raw: Any) -> tuple[list[Json], int]:
    """The messages of one publish, with only the fields that a client may set, and their size."""
    if not isinstance(raw, list) or not 0 < len(raw) <= MAX_BATCH_MESSAGES:
        raise Rejection(40000, f"A publish holds 1 to {MAX_BATCH_MESSAGES} messages.")
    try:
        messages = [_read_message(each) for each in raw]
        size = sum(map(_size, messages))
    except (UnicodeError, orjson.JSONEncodeError):
        raise Rejection(40013, _NOT_TEXT) from None
    if size > MAX_PUBLISH_BYTES:
        raise Rejection(40009, f"A publish is at most {MAX_PUBLISH_BYTES} bytes; this is {size}.")
    if len(messages) > 1:
        if any(message["action"] for message in messages):
            raise Rejection(40000, "An append, update or delete must be published on its own.")
        if len({each["id"] for each in messages if "id" in each}) not in (0, len(messages)):
            raise Rejection(40031, "Give each message of a batch its own id, or give none an id.")
    return messages, size


def check_plain(value: Any) -> None:
    """Refuse a value that JSON and msgpack cannot both carry."""
    _check_shape(value, MAX_DEPTH)
    try:
        orjson.dumps(value)
    except orjson.JSONEncodeError:
        raise Rejection(40013, _NOT_TEXT) from None


def _check_shape(value: Any, depth: int) -> None:
    """What orjson would let through, or report without a cause. It checks text and keys itself."""
    kind = type(value)
    if kind is dict or kind is list:
        if not depth:
            raise Rejection(40013, f"A value nests at most {MAX_DEPTH} levels deep.")
        for item in value.values() if kind is dict else value:
            if type(item) is not str:
                _check_shape(item, depth - 1)
    elif kind is float:
        if not math.isfinite(value):
            raise Rejection(40013, "A number must be finite.")
    elif kind is int:
        if not -(2**63) <= value < 2**64:
            raise Rejection(40013, "An integer must fit in 64 bits.")
    elif not (value is None or kind is str or kind is bool):
        raise Rejection(40013, "Binary values can only be the whole of a message's data.")


def _read_message(raw: Any) -> Json:
    if not isinstance(raw, dict):
        raise Rejection(40013, "A message is an object.")
    action = raw.get("action") or 0
    if type(action) is not int or action not in _ACTIONS:
        raise Rejection(40013, "A message's action is 0, 1 (update), 2 (delete) or 5 (append).")
    message: Json = {"action": action}
    for field in ("clientId", "serial" if action else "id"):
        if (value := raw.get(field)) is not None:
            if not is_name(value):
                raise Rejection(40013, f"{field} is 1 to {MAX_NAME_LENGTH} printable characters.")
            message[field] = value
    if (name := raw.get("name")) is not None:
        if not isinstance(name, str):
            raise Rejection(40013, "A message's name is text.")
        message["name"] = name
    if (extras := raw.get("extras")) is not None:
        # An SDK that meets `delta` tries to patch the message, and re-attaches when it cannot.
        if not isinstance(extras, dict) or "delta" in extras:
            raise Rejection(40032, "A message's extras are an object, with no key named delta.")
        _check_shape(extras, MAX_DEPTH)
        message["extras"] = extras
    if (data := raw.get("data")) is not None:
        message.update(_read_data(data, raw.get("encoding")))
    if action:
        if "serial" not in message:
            raise Rejection(40003, "An append, update or delete needs its target's serial.")
        if version := raw.get("version"):
            message["version"] = _read_version(version)
    return message


def _read_data(data: Any, encoding: Any) -> Json:
    if not isinstance(encoding, str | None):
        raise Rejection(40013, "A message's encoding is text.")
    if isinstance(data, bytes):
        data = base64.b64encode(data).decode()
        encoding = f"{encoding}/base64" if encoding else "base64"
    elif not isinstance(data, str):
        _check_shape(data, MAX_DEPTH)
        data, encoding = orjson.dumps(data).decode(), encoding or "json"
    if not encoding or encoding == "utf-8":
        return {"data": data}
    try:
        if encoding == "json":
            _check_shape(orjson.loads(data), MAX_DEPTH)
        elif _BINARY_ENCODING.fullmatch(encoding):
            base64.b64decode(data, validate=True)
        else:
            raise Rejection(40013, "A message's encoding is json, base64 or a cipher.")
    except ValueError:
        raise Rejection(40013, f"The message's data is not valid {encoding}.") from None
    return {"data": data, "encoding": encoding}


def _read_version(raw: Any) -> Json:
    if not isinstance(raw, dict):
        raise Rejection(40013, "A message's version is an object.")
    version = {name: raw[name] for name in ("description", "metadata") if raw.get(name)}
    _check_shape(version, MAX_DEPTH)
    return version


def _size(message: Json) -> int:
    """Counted as Ably counts it, so that a publish fits on both or on neither."""
    size = len(message.get("data", "").encode())
    if message.get("encoding", "").endswith("base64"):
        size = size * 3 // 4 - message["data"].count("=")
    size += len(message.get("name", "").encode()) + len(message.get("clientId", ""))
    for field in ("extras", "version"):
        if message.get(field):
            size += len(orjson.dumps(message[field]))
    return size
