"""Handlers of the commands on perf-dbs and published files."""
