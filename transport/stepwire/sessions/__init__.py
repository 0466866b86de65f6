"""Sessions: the agent's side and the client's side of one conversation."""
