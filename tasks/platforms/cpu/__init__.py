"""The host's cores, running C and NumPy."""
