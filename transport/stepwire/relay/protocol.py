"""Ably's protocol: frame kinds, flags, errors and the two formats."""

import base64
import json
from enum import Enum, IntEnum
from typing import Any

import msgpack
import orjson

Json = dict[str, Any]


class Op(IntEnum):
    """The `action` of a frame."""

    HEARTBEAT = 0
    ACK = 1
    NACK = 2
    CONNECTED = 4
    DISCONNECTED = 6
    CLOSE = 7
    CLOSED = 8
    ERROR = 9
    ATTACH = 10
    ATTACHED = 11
    DETACH = 12
    DETACHED = 13
    PRESENCE = 14
    MESSAGE = 15
    AUTH = 17
    OBJECT = 19
    ANNOTATION = 21


HAS_BACKLOG = 1 << 1
RESUMED = 1 << 2
ATTACH_RESUME = 1 << 5
MODE_PUBLISH = 1 << 17
MODE_SUBSCRIBE = 1 << 18
ALL_MODES = ~0xFFFF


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
    """How a client spells its frames and bodies. Inside the relay, messages take JSON's form."""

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
