"""The graph behind the page's tests. It calls no model."""

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt


def open_door() -> str:
    """Find out who knocks."""
    return interrupt("Who is there?")


def greet(state):
    last = state["messages"][-1]
    if last.text == "Say nothing":
        return {}
    if last.type == "tool":
        return {"messages": [AIMessage(f"Hello, {last.text}.")]}
    return {"messages": [AIMessage("", tool_calls=[{"name": "open_door", "args": {}, "id": "1"}])]}


graph = (
    StateGraph(MessagesState)
    .add_node(greet)
    .add_node("tools", ToolNode([open_door]))
    .add_edge(START, "greet")
    .add_conditional_edges("greet", tools_condition)
    .add_edge("tools", "greet")
    .compile()
)
