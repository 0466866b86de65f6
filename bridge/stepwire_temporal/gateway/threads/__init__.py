"""Threads and runs over HTTP, as Agent Protocol and `langgraph-sdk` spell them.

A thread is a session. A run, here, is one invocation: the answer to an interrupt starts another.
"""
