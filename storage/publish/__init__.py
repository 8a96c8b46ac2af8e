"""From a perf-db to what programs use: the gate, fitted rules and generated code."""
