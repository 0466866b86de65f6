"""Resumable, stoppable AI streams on a pub/sub channel. For Temporal, see `stepwire_temporal`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepwire.errors import (
    ChannelUnavailable,
    ConfigurationError,
    GatewayError,
    InvalidInput,
    Refused,
    RunCancelled,
    RunClosed,
    StepwireError,
)

if TYPE_CHECKING:
    from stepwire.fold.conversation import Update
    from stepwire.fold.run import Run
    from stepwire.sessions.abort import AbortSignal
    from stepwire.sessions.agent import AgentSession
    from stepwire.sessions.client import ClientSession
    from stepwire.sessions.invocation import Invocation
    from stepwire.sessions.run import AgentRun
    from stepwire.sessions.step import Outcome, Step, ToolCall
    from stepwire.settings import Settings
    from stepwire.wire.chunks import Chunk
    from stepwire.wire.identity import Caller
    from stepwire.wire.ui import UIMessage

__all__ = [
    "AbortSignal",
    "AgentRun",
    "AgentSession",
    "Caller",
    "ChannelUnavailable",
    "Chunk",
    "ClientSession",
    "ConfigurationError",
    "GatewayError",
    "InvalidInput",
    "Invocation",
    "Outcome",
    "Refused",
    "Run",
    "RunCancelled",
    "RunClosed",
    "Settings",
    "Step",
    "StepwireError",
    "ToolCall",
    "UIMessage",
    "Update",
]

# Loaded on first use, so that the command line and the relay start without the channel's SDK.
_HOMES = {
    "AbortSignal": "sessions.abort",
    "AgentRun": "sessions.run",
    "AgentSession": "sessions.agent",
    "Caller": "wire.identity",
    "Chunk": "wire.chunks",
    "ClientSession": "sessions.client",
    "Invocation": "sessions.invocation",
    "Outcome": "sessions.step",
    "Run": "fold.run",
    "Settings": "settings",
    "Step": "sessions.step",
    "ToolCall": "sessions.step",
    "UIMessage": "wire.ui",
    "Update": "fold.conversation",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
