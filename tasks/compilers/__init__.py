"""Turns source into binaries, on any machine, with no GPU."""
