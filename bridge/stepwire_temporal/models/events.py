"""Reads the provider's events from underneath litellm's stream wrapper.

The wrapper rebuilds and keeps every chunk, counts tokens, and makes up a finish reason and usage
when the provider gave none. The stream that it wraps does none of that, and is far cheaper to read.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from typing import Any

Event = dict[str, Any]

_END_OF_BODY_WAIT = 0.05


def provider_events(wrapper: Any) -> AsyncGenerator[Event, None]:
    """The events of an open `litellm.CustomStreamWrapper`, in the shape of OpenAI's chunks."""
    from openai import AsyncStream

    stream = wrapper.completion_stream
    if isinstance(stream, AsyncStream):
        return _server_sent(stream.response.aiter_bytes())
    return _translated(wrapper, stream if isinstance(stream, AsyncIterable) else _threaded(stream))


async def _server_sent(body: AsyncIterator[bytes]) -> AsyncGenerator[Event, None]:
    """Events that are in OpenAI's shape already."""
    rest = b""
    data: list[bytes] = []
    async for received in body:
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif data and not line.strip():
                payload, data = b"\n".join(data).strip(), []
                if payload == b"[DONE]":
                    await _read_to_end(body)
                    return
                if payload:
                    yield json.loads(payload)  # orjson refuses half of a surrogate pair


async def _read_to_end(body: AsyncIterator[bytes]) -> None:
    """Only a connection whose response was read in full is used again."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_END_OF_BODY_WAIT):
            async for _ in body:
                pass


async def _translated(wrapper: Any, stream: AsyncIterable[Any]) -> AsyncGenerator[Event, None]:
    """Events that one of litellm's provider adapters has translated."""
    from litellm.types.utils import ModelResponseStream

    in_openai_shape = False
    async for item in stream:
        if isinstance(item, ModelResponseStream):
            in_openai_shape = True
            yield item.model_dump()
        elif isinstance(item, dict):
            # Among chunks in OpenAI's shape, a "stop" of this older shape is made up from [DONE].
            finished = item.get("is_finished") and not in_openai_shape
            delta = {
                "content": item.get("text"),
                "tool_calls": [item["tool_use"]] if item.get("tool_use") else None,
            }
            reason = item.get("finish_reason") or "stop" if finished else None
            yield _event(delta, reason) | {"usage": dict(item.get("usage") or {})}
        elif item:
            # A few providers are understood by the wrapper alone.
            with contextlib.suppress(StopIteration):
                if chunk := wrapper.chunk_creator(item):
                    yield chunk.model_dump()
            yield _event({}, wrapper.received_finish_reason)


def _event(delta: dict[str, Any], finish_reason: str | None) -> Event:
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


async def _threaded(stream: Any) -> AsyncIterator[Any]:
    items, end = iter(stream), object()
    while (item := await asyncio.to_thread(next, items, end)) is not end:
        yield item
