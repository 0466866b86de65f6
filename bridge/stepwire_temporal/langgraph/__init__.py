"""Runs a compiled LangGraph graph, unmodified, as a durable agent."""

from typing import TYPE_CHECKING

from stepwire.lazy import lazy_names

if TYPE_CHECKING:
    from stepwire_temporal.langgraph.app import durable
else:
    __getattr__ = lazy_names(__name__, {"app": ["durable"]})

__all__ = ["durable"]
