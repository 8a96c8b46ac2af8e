"""Register-tiled float32 matrix product on shapes from DeepBench and transformer layers."""

import numpy as np

PARAMS = {
    "block_size_x": [4, 8, 16, 32, 64],
    "block_size_y": [4, 8, 16, 32],
    "tile_m": [1, 2, 4, 8],
    "tile_n": [1, 2, 4, 8],
    "tile_k": [8, 16, 32],
    "pad": [0, 4],
    "strided": [0, 1],
}
RESTRICTIONS = [
    "32 <= block_size_x * block_size_y <= 1024",
    "4 * tile_k * (block_size_y * tile_m + pad + block_size_x * tile_n) <= 49152",
    "tile_n > 1 or strided == 0",
]
GRID_DIV = [["block_size_x", "tile_n"], ["block_size_y", "tile_m"]]
GEOMETRIES = [
    dict(zip("mnk", shape, strict=True))
    for shape in [
        (1760, 16, 1760),
        (1760, 128, 1760),
        (2048, 32, 2048),
        (2560, 64, 2560),
        (4096, 16, 4096),
        (35, 8457, 1760),
        (1024, 700, 512),
        (3072, 128, 1024),
        (128, 1500, 1280),
        (512, 1500, 1536),
        (176, 1500, 1408),
        (1024, 16, 512),
        (512, 768, 768),
        (128, 3072, 768),
        (256, 256, 256),
        (1024, 1024, 1024),
    ]
]


def defines(g):
    return {}


def problem_size(g):
    return g["n"], g["m"]


def arguments(g, rng):
    a = rng.standard_normal((g["m"], g["k"]), np.float32)
    b = rng.standard_normal((g["k"], g["n"]), np.float32)
    return [np.zeros((g["m"], g["n"]), np.float32), a, b, *(np.int32(g[d]) for d in "mnk")]


def reference(g, xp, c, a, b, *_):
    return a.astype("f8") @ b.astype("f8")
