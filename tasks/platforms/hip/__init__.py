"""AMD's GPUs. They have a compiler of their own, and are launched by the CUDA back end, through CuPy's ROCm build."""
