"""What a running program reads: published files, their rules, and `perf_dispatch`'s file."""
