"""The built-in agent: a model, instructions and tools, run on the loop."""
