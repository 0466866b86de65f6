"""The workflow that alternates model and tool activities, with all that any agent on it has."""
