"""`durable`: a compiled LangGraph graph as an app, with settings."""

from stepwire_temporal.adapters.langgraph.app import durable

__all__ = ["durable"]
