"""What a run writes to the perf-db, and returns."""
