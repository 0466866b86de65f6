"""`Format`: one way to ask a provider, and the steps of a call that all of them share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

from stepwire.wire.chunks import Chunk
from stepwire_temporal.models import ModelRequest
from stepwire_temporal.models.diagnosis import explain
from stepwire_temporal.models.endpoints import CONNECTION_OPTIONS, LOCAL_PROVIDERS, Endpoint
from stepwire_temporal.models.errors import ModelError, RequestRefused
from stepwire_temporal.models.reply import Event, Reply
from stepwire_temporal.models.state import for_provider, has_state, stored_state

MOST_PAUSES = 20
"""Anthropic pauses a long turn of its own tools, and goes on when it is sent back."""

_USAGE_WAIT = 2.0
_NOT_IN_BODY = {
    *CONNECTION_OPTIONS,
    "extra_body",
    *("model", "messages", "stream", "max_retries", "num_retries"),  # these are the agent's to set
}

Events = AsyncGenerator[Event, None]


class MissingKey(NamedTuple):
    """The variables that a call needs. It is not certain if a cloud's own log-in may do instead."""

    variables: str
    is_certain: bool = True


class Format(ABC):
    """How one model is asked, and how its replies are read."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    @property
    @abstractmethod
    def state_key(self) -> str:
        """A key that is the same for all the models that take each other's state."""

    @abstractmethod
    def takes(self, option: str, value: Any) -> bool:
        """Whether it gives an option the meaning that litellm does."""

    @abstractmethod
    async def load(self) -> None:
        """Import what it needs, off the event loop."""

    def missing_key(self) -> MissingKey | None:
        """What it lacks to sign a call, once it is loaded."""
        if self.endpoint.api_key or self.endpoint.provider in LOCAL_PROVIDERS:
            return None
        return MissingKey(f"{self.endpoint.provider.upper()}_API_KEY")

    @abstractmethod
    def reader(self, request: ModelRequest) -> Reply: ...

    @abstractmethod
    def events(self, request: ModelRequest, reply: Any, *, restart: bool) -> Events:
        """Send the request. The first event, which may be empty, says that it was accepted.

        Args:
            reply: What `reader` gave, which is being given these events.
            restart: The provider has just refused the state of earlier replies.
        """

    async def stream(self, request: ModelRequest) -> AsyncGenerator[Chunk, None]:
        """One reply. If the provider refuses the state of earlier ones, it is asked without it."""
        await self.load()
        for restart in (False, True):
            messages = for_provider(request.messages, None if restart else self.state_key)
            reply, streaming, has_yielded = self.reader(request), False, False
            try:
                events = self.events(replace(request, messages=messages), reply, restart=restart)
                async with aclosing(events):
                    while (event := await _next_event(events, reply)) is not None:
                        streaming = True
                        for chunk in reply.add(event):
                            has_yielded = True
                            yield chunk
                closing = list(
                    reply.finish(stored_state(reply.state(), self.state_key, restart=restart))
                )
            except ModelError:
                raise
            except Exception as error:
                secrets = {**request.options, "api_key": self.endpoint.api_key}
                failure = explain(error, secrets, streaming=streaming)
            else:
                for chunk in closing:
                    yield chunk
                return
            about = failure.about if isinstance(failure, RequestRefused) else "options"
            may_be_state = about == "state" or (about is None and any(map(has_state, messages)))
            has_replies = any(message["role"] == "assistant" for message in messages)
            if restart or has_yielded or not (may_be_state and has_replies):
                raise failure  # outside the handler, so that the original's secrets are not chained


def body_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are for the model, and not for the connection."""
    return {k: value for k, value in options.items() if k not in _NOT_IN_BODY and value is not None}


def _next_event(events: Events, reply: Reply) -> Awaitable[Event | None]:
    return anext(events, None) if reply.finish_reason is None else _event_after_end(events)


async def _event_after_end(events: Events) -> Event | None:
    """The reply is whole and only its usage may follow, which is not worth a retry or a wait."""
    try:
        async with asyncio.timeout(_USAGE_WAIT):
            return await anext(events, None)
    except Exception:
        return None
