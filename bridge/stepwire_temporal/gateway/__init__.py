"""The HTTP side: the `Sessions` service, and the protocols that are built on it."""
