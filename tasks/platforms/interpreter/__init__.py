"""Triton's interpreter as a device."""
