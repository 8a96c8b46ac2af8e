"""Questions that are asked of a perf-db, above all which config is selected."""
