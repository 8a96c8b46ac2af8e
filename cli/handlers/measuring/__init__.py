"""Handlers of the commands that start, follow or replay a run."""
