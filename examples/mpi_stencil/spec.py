"""A five-point stencil on MPI ranks, tuned over its decomposition and block shape.

pip install mpich mpi4py
warptune tune examples/mpi_stencil/spec.py
"""

import sys

import numpy as np
import warptune as wt


def arguments(g, rng):
    return {"out": wt.Out((g.n, g.n), np.float32), "grid": rng.standard_normal((g.n, g.n), np.float32)}


def reference(g, a):
    u = a["grid"].astype(np.float64)
    for _ in range(g.steps):
        u = 0.2 * (u + sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)))
    return {"out": u}


def run(g, c):
    layout = ["--rank-rows", c.rank_rows, "--block", c.block_rows, c.block_columns]
    return [sys.executable, "stencil.py", "--n", g.n, "--steps", g.steps, *layout]


stencil = wt.Operation(
    name="stencil",
    fields={"n": wt.Field(int, minimum=4), "ranks": wt.Field(int, minimum=1), "steps": 8},
    shapes=[{"n": 1024, "ranks": 2}, {"n": 1024, "ranks": 4}],
    arguments=arguments,
    reference=reference,
    work=lambda g: wt.Work(flops=5 * g.steps * g.n**2, bytes=8 * g.steps * g.n**2, points=g.steps * g.n**2),
    solvers=[
        wt.Command(
            name="halo",
            sources=["stencil.py"],
            run=run,
            ranks=lambda g, c: g.ranks,
            params={"rank_rows": [1, 2, 4], "block_rows": [16, 128], "block_columns": [128, 1024]},
            valid=lambda g, c: g.ranks % c.rank_rows == 0 and g.ranks <= g.n,
        )
    ],
)
