"""NVIDIA GPUs, through NVRTC and CuPy."""
