"""An agent that lives in a session, and is woken by news and by time."""
