"""The Parquet perf-db, snapshots, merging, selection, publishing and shape files."""
