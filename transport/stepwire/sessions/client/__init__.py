"""A client's side of a session."""
