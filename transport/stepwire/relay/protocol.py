"""Ably's protocol: its flags, its errors, its two formats, and the socket that carries it."""

import base64
import json
from enum import Enum
from typing import Any, Protocol

import msgpack
import orjson

from stepwire.channel.link import Json as Json
from stepwire.channel.link import Op as Op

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
