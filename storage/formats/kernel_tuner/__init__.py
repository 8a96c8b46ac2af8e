"""Kernel Tuner's caches."""
