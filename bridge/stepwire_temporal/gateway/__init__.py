"""The HTTP side: tokens for clients, and a workflow for each input."""
