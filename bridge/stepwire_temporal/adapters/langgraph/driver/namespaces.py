"""LangGraph's checkpoint namespaces, such as `tools:<task id>|1|model:<task id>`."""

from typing import Any


def tasks_in(details: dict[str, Any]) -> list[tuple[str, str]]:
    """The node and the id of each task around a run, outermost first, from a callback's details."""
    namespace = (details.get("metadata") or {}).get("langgraph_checkpoint_ns", "")
    levels = (level.rpartition(":") for level in namespace.split("|"))
    return [(node, task) for node, _, task in levels if node]


def place_of(namespace: str) -> tuple[str, str] | None:
    """The task that a subgraph runs in, and its position among that task's subgraphs."""
    levels = namespace.split("|")
    position = levels.pop() if len(levels) > 1 and levels[-1].isdigit() else "0"
    node, _, task = levels[-1].rpartition(":")
    return (task, position) if node else None
