"""Other tools' results, in and out. docs/perf-db.md describes the formats and the rules."""
