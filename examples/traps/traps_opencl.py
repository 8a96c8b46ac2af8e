"""Every way an OpenCL config can go wrong. With --timeout 5, the run ends with exit status 0 and selects mode 1.

0, 1: ok.  3: crashed.  4: timeout or too_slow.  6: compile_error.  2, 5, 7, 8, 9, 10: wrong_result.
11: launch_error.
"""

import numpy as np
import warptune as wt


def arguments(g, rng):
    y, x = (1 + rng.random(g.n, np.float32) for _ in range(2))
    return {"y": y, "x": x, "n": np.int32(g.n)}


def launch(g, c):
    size = 1 << 16 if c.mode == 11 else 64  # no device takes so many work-items in a group
    return wt.Launch(grid=-(-g.n // size), block=size)


axpy = wt.Operation(
    name="axpy",
    fields={"n": int},
    arguments=arguments,
    reference=lambda g, a: {"y": a["y"] + 2 * a["x"]},
    shapes=[{"n": 100_000}],
    solvers=[
        wt.OpenCL(
            name="traps",
            source="traps.cl",
            entry="axpy",
            params={"mode": list(range(12))},
            default={"mode": 0},
            launch=launch,
        ),
    ],
)
