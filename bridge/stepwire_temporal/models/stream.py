"""One request to a model, through litellm."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing
from types import MappingProxyType
from typing import Any

from stepwire.wire.chunks import Chunk
from stepwire_temporal.models.errors import explain
from stepwire_temporal.models.events import Event, provider_events
from stepwire_temporal.models.loading import load_litellm
from stepwire_temporal.models.reply import Reply
from stepwire_temporal.models.tool_calls import ToolSpec

_USAGE_WAIT = 2.0


async def stream_reply(
    model: str,
    messages: list[dict[str, Any]],
    tools: Sequence[ToolSpec],
    *,
    taken_ids: Collection[str] = (),
    options: Mapping[str, Any] = MappingProxyType({}),
) -> AsyncGenerator[Chunk, None]:
    """Make exactly one request, and yield the reply as UI chunks.

    No tool call gets an id from `taken_ids`. `options` go to litellm. Closing or cancelling the
    generator closes the provider's socket. Every failure is a `ModelError`.
    """
    litellm = await load_litellm()
    reply = Reply(tools, taken_ids)
    streaming = False
    try:
        wrapper = await litellm.acompletion(**_request(model, messages, tools, options))
        async with aclosing(wrapper):
            await wrapper.fetch_stream()  # some providers send the request only now
            streaming = True
            async with aclosing(provider_events(wrapper)) as events:
                while (event := await _next_event(events, reply)) is not None:
                    for chunk in reply.add(event):
                        yield chunk
        closing_chunks = reply.finish()
    except Exception as error:
        failure = explain(error, options, streaming=streaming)
    else:
        for chunk in closing_chunks:
            yield chunk
        return
    raise failure  # outside the handler, so that the original and its secrets are not chained


def _request(
    model: str,
    messages: list[dict[str, Any]],
    tools: Sequence[ToolSpec],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    request = {
        "stream_options": {"include_usage": True},
        "no-log": True,
        **options,
        "model": model,
        "messages": messages,
        "stream": True,
        # Retries belong to the caller, who can show them.
        "max_retries": 0,
        "num_retries": 0,
    }
    if tools:
        request["tools"] = [*map(_declaration, tools), *options.get("tools", ())]
    return request


def _declaration(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


async def _next_event(events: AsyncGenerator[Event, None], reply: Reply) -> Event | None:
    if reply.finish_reason is None:
        return await anext(events, None)
    # The reply is whole and only its usage may follow, which is not worth a retry or a long wait.
    try:
        async with asyncio.timeout(_USAGE_WAIT):
            return await anext(events, None)
    except Exception:
        return None
