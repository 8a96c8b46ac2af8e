"""A platform from another package: two accelerators, which are really the CPU. Put its folder on PYTHONPATH."""
