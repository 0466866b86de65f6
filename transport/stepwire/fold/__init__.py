"""From events to a conversation. Nothing here does I/O."""
