"""Handlers of the commands that come before a run."""
