"""Built-in operations. Each module is an ordinary spec, or has `load()` if it depends on what is installed."""

NAMES = ("gemm", "conv", "topk", "stencil", "memory", "moe")
