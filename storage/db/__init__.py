"""The perf-db's Parquet files: their schema, and how they are written, read and kept few."""
