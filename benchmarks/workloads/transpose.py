"""Memory-bound transpose; the small shapes run for 2-10 microseconds, which tests the timer."""

import numpy as np

PARAMS = {
    "block_size_x": [8, 16, 32, 64, 128],
    "block_size_y": [1, 2, 4, 8, 16, 32],
    "tile_x": [1, 2, 4],
    "tile_y": [1, 2, 4, 8, 16],
    "use_shared": [0, 1],
    "pad": [0, 1],
}
RESTRICTIONS = [
    "32 <= block_size_x * block_size_y <= 1024",
    "use_shared == 1 or pad == 0",
    "use_shared * 4 * block_size_y * tile_y * (block_size_x * tile_x + pad) <= 49152",
]
GRID_DIV = [["block_size_x", "tile_x"], ["block_size_y", "tile_y"]]
GEOMETRIES = [
    {"rows": rows, "cols": cols}
    for rows, cols in [
        (128, 128),
        (256, 768),
        (512, 512),
        (1000, 1000),
        (64, 12544),
        (12544, 64),
        (3, 50176),
        (50176, 3),
        (2048, 2048),
        (768, 3072),
        (4096, 4096),
        (4097, 2049),
    ]
]


def defines(g):
    return {}


def problem_size(g):
    return g["cols"], g["rows"]


def arguments(g, rng):
    matrix = rng.standard_normal((g["rows"], g["cols"]), np.float32)
    return [np.zeros(matrix.shape[::-1], np.float32), matrix, np.int32(g["rows"]), np.int32(g["cols"])]


def reference(g, xp, out, matrix, *_):
    return matrix.T
