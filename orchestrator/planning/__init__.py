"""From a spec, shapes and a perf-db to the problems that a run has to tune."""
