"""A run's data: its options, its problems and its result."""
