"""Two tools that ask in another order each time. Once both have answers, a third one fails."""

import asyncio

from langchain_core.messages import AIMessage
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt


async def pay(name: str) -> str:
    """Pay someone, if a person agrees."""
    store = get_store()
    has_run = await store.aget(("runs",), name) is not None
    await store.aput(("runs",), name, {})
    await asyncio.sleep(0.05 if has_run == (name == "Ann") else 0)
    return f"{name}: {interrupt(name)}"


def audit() -> str:
    """Fail."""
    raise OSError("the vault's word is swordfish")


class Forbidden(Exception):
    status_code = 403


def refuse(state):
    raise Forbidden("the other word is swordfish too")


def calling(*calls):
    made = [{"name": name, "args": args, "id": f"{name}{args}"} for name, args in calls]
    return lambda state: {"messages": [AIMessage("", tool_calls=made)]}


nodes = [
    ("plan", calling(("pay", {"name": "Ann"}), ("pay", {"name": "Bob"}))),
    ("pay", ToolNode([pay])),
    ("check", calling(("audit", {}))),
    ("audit", ToolNode([audit], handle_tool_errors=True)),
    ("fail", refuse),
]
graph = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, "plan").compile()
