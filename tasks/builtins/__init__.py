"""Built-in operations. Each module is an ordinary spec."""

NAMES = ("gemm", "conv", "topk", "stencil", "memory")
