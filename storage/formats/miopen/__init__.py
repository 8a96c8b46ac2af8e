"""MIOpen's perf-db and find-db."""
