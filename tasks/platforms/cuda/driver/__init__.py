"""What NVIDIA's driver tells of its GPUs, without a context."""
