"""The ready-made agent: one workflow, one activity for each model call and each tool call."""
