"""The proxy that swaps a guest's placeholders for real credentials."""
