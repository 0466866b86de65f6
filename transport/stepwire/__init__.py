"""Resumable, stoppable AI streams on a pub/sub channel. For Temporal, see `stepwire_temporal`."""

from typing import TYPE_CHECKING

from stepwire.errors import (
    ChannelUnavailable,
    ConfigurationError,
    GatewayError,
    InvalidInput,
    LedgerUnavailable,
    Refused,
    RunCancelled,
    RunClosed,
    StepwireError,
    ToolError,
)
from stepwire.failures import report_failure
from stepwire.lazy import lazy_names

if TYPE_CHECKING:
    from stepwire.fold.conversation import Update
    from stepwire.fold.run import Run
    from stepwire.sessions.agent.abort import AbortSignal
    from stepwire.sessions.agent.invocation import Invocation
    from stepwire.sessions.agent.run import AgentRun
    from stepwire.sessions.agent.session import AgentSession
    from stepwire.sessions.agent.step import Outcome, Step, ToolCall
    from stepwire.sessions.client.session import ClientSession
    from stepwire.settings import Settings
    from stepwire.wire.chunks import Chunk
    from stepwire.wire.identity import Caller
    from stepwire.wire.ui import UIMessage
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "fold.conversation": ["Update"],
            "fold.run": ["Run"],
            "sessions.agent.abort": ["AbortSignal"],
            "sessions.agent.session": ["AgentSession"],
            "sessions.client.session": ["ClientSession"],
            "sessions.agent.invocation": ["Invocation"],
            "sessions.agent.run": ["AgentRun"],
            "sessions.agent.step": ["Outcome", "Step", "ToolCall"],
            "settings": ["Settings"],
            "wire.chunks": ["Chunk"],
            "wire.identity": ["Caller"],
            "wire.ui": ["UIMessage"],
        },
    )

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
    "LedgerUnavailable",
    "Outcome",
    "Refused",
    "Run",
    "RunCancelled",
    "RunClosed",
    "Settings",
    "Step",
    "StepwireError",
    "ToolCall",
    "ToolError",
    "UIMessage",
    "Update",
    "report_failure",
]
