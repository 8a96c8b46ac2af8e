"""Chooses the configs of a running program's Triton launches: for `record`, `run`, `wt.apply` and `@wt.tuned`."""
