"""A graph that replies with what its store holds, and then adds the message to it."""

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore

notes = InMemoryStore()
notes.put(("notes",), "built in", {})


def note(state, *, store):
    known = sorted(item.key for item in store.search(("notes",)))
    store.put(("notes",), state["messages"][-1].text, {})
    return {"messages": [("ai", ", ".join(known))]}


graph = StateGraph(MessagesState).add_node(note).add_edge(START, "note").compile(store=notes)
