"""Every way a CUDA config can go wrong. With --timeout 5, the run ends with exit status 0 and selects mode 1.

0, 1: ok.  3, 5, 12: crashed.  4: timeout or too_slow.  6: compile_error.  2, 7, 8, 9, 10: wrong_result.
11, 13: launch_error.
"""

import numpy as np

import warptune as wt


def arguments(g, rng):
    y, x = (1 + rng.random(g.n, np.float32) for _ in range(2))
    return {"y": y, "x": x, "n": np.int32(g.n)}


def launch(g, c):
    threads = 2048 if c.mode == 11 else 256  # no GPU takes more than 1,024
    shared = 1 << 20 if c.mode == 13 else 0  # nor has this much
    return wt.Launch(grid=-(-g.n // threads), block=threads, shared=shared)


axpy = wt.Operation(
    name="axpy",
    fields={"n": int},
    arguments=arguments,
    reference=lambda g, a: {"y": a["y"] + 2 * a["x"]},
    shapes=[{"n": 100_000}],
    solvers=[
        wt.Cuda(
            name="traps",
            source="traps.cu",
            entry="axpy",
            params={"mode": list(range(14))},
            default={"mode": 0},
            launch=launch,
        ),
    ],
)
