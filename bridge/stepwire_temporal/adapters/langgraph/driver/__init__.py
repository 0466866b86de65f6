"""The graph's side of a run. It imports LangGraph, and neither Temporal nor a store.

It takes a JSON request and yields JSON events, so it can run in another process.
"""
