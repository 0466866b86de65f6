"""The agent's side of a session: its runs and steps."""
