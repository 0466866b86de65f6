"""A graph that replies with what its store holds, and then adds the message to it."""

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore

notes = InMemoryStore()
notes.put(("notes",), "built in", {})


def note(state, *, store):
    known = sorted(item.key for item in store.search(("notes",)))
    said = state["messages"][-1].text
    (notes if said.startswith("direct") else store).put(("notes",), said, {})
    return {"messages": [("ai", ", ".join(known))]}


graph = StateGraph(MessagesState).add_node(note).add_edge(START, "note").compile(store=notes)
