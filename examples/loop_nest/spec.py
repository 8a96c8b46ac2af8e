"""Tunes a C loop nest over tile sizes and compiler flags. program.c then builds and calls the winner. In this folder:

warptune tune spec.py
warptune publish perfdb -o tuned.h --format c-header
cc program.c -o program -ldl -lm && ./program 256
"""

import numpy as np
import warptune as wt


def arguments(g, rng):
    a, b = rng.standard_normal((2, g.n, g.n), np.float32)
    return {"c": wt.Out((g.n, g.n), np.float32), "a": a, "b": b, "n": np.int32(g.n)}


def flags(g, c):
    unrolling = [] if c.UNROLL is None else ["-funroll-loops", f"--param=max-unroll-times={c.UNROLL}"]
    return [f"-O{c.LEVEL}", *unrolling]


matmul = wt.Operation(
    name="matmul",
    fields={"n": int},
    shapes=[{"n": 96}, {"n": 256}],
    arguments=arguments,
    reference=lambda g, a: {"c": a["a"].astype(np.float64) @ a["b"]},
    work=lambda g: wt.Work(flops=2 * g.n**3, bytes=12 * g.n**2),
    solvers=[
        wt.C(
            name="tiled",
            source="matmul.c",
            entry="matmul",
            params={"TILE": [(16, 16, 16), (8, 128, 32), (32, 256, 16)], "LEVEL": [2, 3], "UNROLL": [None, 4]},
            flags=flags,
        )
    ],
)
