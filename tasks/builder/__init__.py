"""From a solver to binaries: its sources, its build's id, and its compile jobs."""
