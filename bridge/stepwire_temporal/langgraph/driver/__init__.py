"""The graph's side of a run. It imports only LangGraph and the standard library.

It takes a JSON request and yields JSON events, so it can run in another process.
"""
