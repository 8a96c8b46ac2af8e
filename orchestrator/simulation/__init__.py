"""The scheduler on a virtual clock, with no Ray."""
