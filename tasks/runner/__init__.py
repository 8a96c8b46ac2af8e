"""A rank's work on any device: checking, timing and finals."""
