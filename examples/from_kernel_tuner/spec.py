import numpy as np

import warptune as wt

tiled = wt.C(
    name="tiled",
    entry="transpose",
    source="transpose.c",
    params={"tile_x": [4, 16, 64], "tile_y": [4, 16, 64]},
    valid=lambda g, c: c.tile_x * c.tile_y <= 256,
    flags=["-O3"],
)
transpose = wt.Operation(
    name="transpose",
    fields={"n": int},
    shapes=[{"n": 512}],
    arguments=lambda g, rng: {
        "out": wt.Out((g.n, g.n), np.float32),
        "x": rng.random((g.n, g.n), np.float32),
        "n": np.int32(g.n),
    },
    reference=lambda g, a: {"out": a["x"].T},
    work=lambda g: wt.Work(bytes=8 * g.n**2),
    solvers=[tiled],
)
