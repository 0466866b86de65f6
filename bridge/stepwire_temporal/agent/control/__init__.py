"""Steering and stopping a run, with an acknowledgement from its workflow."""
