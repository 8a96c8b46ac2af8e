"""Single-threaded float32 matrix product in C; build with -O3 -march=native."""

import numpy as np

PARAMS = {
    "tile_m": [1, 2, 4, 6, 8, 12],
    "tile_n": [1, 2, 3, 4],
    "lanes": [4, 8, 16],
    "block_m": [2, 8, 64],
    "block_k": [16, 64, 256],
    "pack": [0, 1],
}
RESTRICTIONS = ["tile_m * tile_n <= 36"]
GEOMETRIES = [
    dict(zip("mnk", shape, strict=True))
    for shape in [
        (1, 1024, 512),
        (2, 768, 768),
        (4, 512, 1024),
        (12, 1024, 256),
        (512, 4, 512),
        (1024, 8, 256),
        (440, 16, 440),
        (512, 24, 128),
        (35, 700, 128),
        (49, 512, 128),
        (196, 96, 128),
        (784, 64, 27),
        (64, 64, 64),
        (128, 128, 128),
        (100, 100, 400),
        (256, 256, 64),
    ]
]


def arguments(g, rng):
    a = rng.standard_normal((g["m"], g["k"]), np.float32)
    b = rng.standard_normal((g["k"], g["n"]), np.float32)
    return [np.zeros((g["m"], g["n"]), np.float32), a, b, *(np.int32(g[d]) for d in "mnk")]


def reference(g, xp, c, a, b, *_):
    return a.astype("f8") @ b.astype("f8")
