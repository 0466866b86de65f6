"""Runs and steps on Temporal: the two scopes, and what keeps their guarantees."""
