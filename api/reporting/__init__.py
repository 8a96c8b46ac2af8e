"""`wt.report`: one self-contained page about a perf-db."""
