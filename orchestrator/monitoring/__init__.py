"""The progress of a live run, for its own process and for `watch`."""
