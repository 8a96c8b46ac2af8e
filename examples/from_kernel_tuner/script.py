import numpy as np
from kernel_tuner import tune_kernel

n = 512
x = np.random.rand(n, n).astype(np.float32)

tune_kernel(
    "transpose",
    "transpose.c",
    n,
    [np.zeros_like(x), x, np.int32(n)],
    {"tile_x": [4, 16, 64], "tile_y": [4, 16, 64]},
    restrictions=["tile_x * tile_y <= 256"],
    answer=[x.T.copy(), None, None],
    metrics={"GB/s": lambda p: 8 * n**2 / p["time"] / 1e6},
    compiler_options=["-O3"],
    lang="C",
    cache="cache.json",
)
