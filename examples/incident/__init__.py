"""An investigation into an outage: `python -m examples.incident`."""
