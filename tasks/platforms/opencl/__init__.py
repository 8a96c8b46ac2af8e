"""Devices of any vendor, through OpenCL."""
