"""Sub-agents and background tools: work in a workflow and a channel of its own."""
