"""The `Model` for every name that litellm knows.

litellm takes seconds to load, so a worker does that before its first task.

The provider's events are read from underneath litellm's stream wrapper. The wrapper rebuilds and
keeps every chunk, counts tokens, and makes up a finish reason and usage when the provider gave
none. The stream that it wraps does none of that, and is far cheaper to read.
"""

import asyncio
import contextlib
import functools
import json
import logging
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import httpx
import httpx2

from stepwire.wire.chunks import Chunk
from stepwire_temporal.models import Model, ModelRequest, ToolSpec
from stepwire_temporal.models.errors import explain
from stepwire_temporal.models.reply import Reply

_IMPORT_SETTINGS = {
    "LITELLM_MODE": "PRODUCTION",  # or it would load a .env file into the process's environment
    # Each of these is otherwise downloaded.
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}

logger = logging.getLogger(__name__)
_loading = threading.Lock()
_litellm: ModuleType | None = None

Event = dict[str, Any]

_USAGE_WAIT = 2.0
_END_OF_BODY_WAIT = 0.05


async def load_litellm() -> ModuleType:
    """The litellm module, ready to stream. It is loaded off the event loop."""
    return _litellm or await asyncio.to_thread(preload)


@functools.cache
def preload() -> ModuleType:
    """Import litellm and load what its first call needs, with no network use. It blocks."""
    global _litellm
    with _loading, _import_settings():
        import litellm
        from litellm.anthropic_beta_headers_manager import reload_beta_headers_config

        reload_beta_headers_config()
    litellm.suppress_debug_info = True
    try:
        asyncio.run(_rehearse(litellm))
    except Exception:
        logger.warning("Could not warm litellm up, so its first call is slow", exc_info=True)
    _litellm = litellm
    return _litellm


@contextmanager
def _import_settings() -> Iterator[None]:
    """litellm takes these from the environment alone, so they are there only while it loads."""
    missing = {name: value for name, value in _IMPORT_SETTINGS.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)


async def _rehearse(litellm: ModuleType) -> None:
    """Make one call that is answered in memory, since litellm loads much of itself on first use."""
    from litellm.llms.custom_httpx.http_handler import get_ssl_configuration
    from openai import AsyncOpenAI

    get_ssl_configuration()  # reads the certificate store, once
    transport = httpx.MockTransport(lambda request: httpx.Response(200, text="data: [DONE]\n\n"))
    http: Any  # the SDK takes an httpx client, though its hints name another library
    async with httpx.AsyncClient(transport=transport) as http:
        stream = await litellm.acompletion(
            model="openai/warm-up",
            messages=[{"role": "user", "content": "Hello"}],
            stream=True,
            api_key="unused",
            client=AsyncOpenAI(api_key="unused", http_client=http),
            **{"no-log": True},
        )
        await stream.aclose()


@dataclass(frozen=True)
class LiteLLMModel(Model):
    """A model by its name in litellm, such as `openai/gpt-4.1`."""

    name: str

    @property
    def context_tokens(self) -> int | None:  # type: ignore[override]
        table = preload().model_cost
        facts = table.get(self.name) or table.get(self.name.partition("/")[2]) or {}
        return facts.get("max_input_tokens")

    async def prepare(self) -> None:
        await load_litellm()

    async def stream(self, request: ModelRequest) -> AsyncGenerator[Chunk, None]:
        litellm = await load_litellm()
        reply = Reply([tool.name for tool in request.tools])
        streaming = False
        try:
            wrapper = await litellm.acompletion(**self._arguments(request))
            async with aclosing(wrapper):
                await wrapper.fetch_stream()  # some providers send the request only now
                streaming = True
                async with _closing_body(wrapper), aclosing(_provider_events(wrapper)) as events:
                    while (event := await _next_event(events, reply)) is not None:
                        for chunk in reply.add(event):
                            yield chunk
            closing_chunks = reply.finish()
        except Exception as error:
            failure = explain(error, request.options, streaming=streaming)
        else:
            for chunk in closing_chunks:
                yield chunk
            return
        raise failure  # outside the handler, so that the original and its secrets are not chained

    def _arguments(self, request: ModelRequest) -> dict[str, Any]:
        arguments = {
            "stream_options": {"include_usage": True},
            "no-log": True,
            **request.options,
            "model": self.name,
            "messages": request.messages,
            "stream": True,
            # Retries belong to the caller, who can show them.
            "max_retries": 0,
            "num_retries": 0,
        }
        if request.tools:
            declared = map(_declaration, request.tools)
            arguments["tools"] = [*declared, *request.options.get("tools", ())]
            if request.tool_choice == "none":
                arguments["tool_choice"] = "none"
        return arguments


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


def _closing_body(wrapper: Any) -> contextlib.AbstractAsyncContextManager[object]:
    """Closes the Responses API's socket, which litellm leaves to the garbage collector."""
    body: Any = getattr(wrapper.completion_stream, "streaming_response", None)
    return aclosing(body) if hasattr(body, "aclose") else contextlib.nullcontext()


def _provider_events(wrapper: Any) -> AsyncGenerator[Event, None]:
    """The events of an open `litellm.CustomStreamWrapper`, in the shape of OpenAI's chunks."""
    from openai import AsyncStream

    stream = wrapper.completion_stream
    if isinstance(stream, AsyncStream):
        return _server_sent(stream.response)
    return _translated(wrapper, stream if isinstance(stream, AsyncIterable) else _threaded(stream))


async def _server_sent(response: httpx2.Response) -> AsyncGenerator[Event, None]:
    """Events that are in OpenAI's shape already."""
    response.headers["content-type"] = "text/event-stream"  # some servers mislabel their streams
    events = aiter(httpx2.EventSource(response, max_event_size=None))
    async for event in events:
        if (payload := event.data.strip()) == "[DONE]":
            await _read_to_end(events)
            return
        if payload:
            yield json.loads(payload)  # orjson refuses half of a surrogate pair


async def _read_to_end(body: AsyncIterator[object]) -> None:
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
