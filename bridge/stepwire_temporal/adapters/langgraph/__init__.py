"""Runs a compiled LangGraph graph, unmodified, as a durable agent."""
