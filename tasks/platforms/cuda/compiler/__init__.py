"""Compiles for NVIDIA's GPUs and reads the cubins. Needs no GPU."""
