"""Tunes the block sizes of a Devito operator. Needs `pip install devito`.

    warptune tune examples/devito/spec.py

Block sizes are run-time arguments of Devito's operators, so one compile serves every config. To use the result, pass
`block_sizes(g, c)` to `operator.apply`.
"""

import numpy as np
import warptune as wt

from propagator import DT, STEPS, propagator

SIZES = [0, 4, 8, 16, 24, 32, 64, 96, 128]  # 0 leaves the axis whole
# Of the second derivative, from the centre outwards. Written out, so that the reference owes nothing to Devito.
WEIGHTS = {4: [-5 / 2, 4 / 3, -1 / 12], 8: [-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560]}


def arguments(g, rng):
    """Devito's layout: z is last, and `u` has a halo as wide as the order, which stays zero."""
    shape = (g.nx, g.ny, g.nz)
    u = np.pad(rng.standard_normal((3, *shape), np.float32), [(0, 0), *3 * [(g.order, g.order)]])
    return {"u": u, "m": 7 + 5 * rng.random(shape, np.float32)}  # the squared slowness: stable above 4.9


def reference(g, a):
    u, inside = a["u"], [slice(g.order, g.order + size) for size in (g.nx, g.ny, g.nz)]

    def level(time, axis=0, distance=0):
        moved = slice(inside[axis].start + distance, inside[axis].stop + distance)
        return u[time % 3, *inside[:axis], moved, *inside[axis + 1 :]]

    for time in range(1, STEPS + 1):
        laplacian = sum(
            WEIGHTS[g.order][abs(distance)] * sum(level(time, axis, distance) for axis in range(3))
            for distance in range(-g.order // 2, g.order // 2 + 1)
        )
        level(time + 1)[:] = 2 * level(time) - level(time - 1) + DT**2 / a["m"] * laplacian
    return {"u": u}


def block_sizes(g, c):
    return {"x0_blk0_size": c.block_x or g.nx, "y0_blk0_size": c.block_y or g.ny}


def call(g, c, u, m):
    propagator((g.nx, g.ny, g.nz), g.order).run(u, m, block_sizes(g, c))


acoustic = wt.Operation(
    name="acoustic",
    fields={
        **dict.fromkeys(("nx", "ny", "nz"), wt.Field(int, minimum=2)),
        "order": wt.Field(int, default=8, choices=list(WEIGHTS)),
    },
    shapes=[{"nx": 256, "ny": 256, "nz": 256}],
    arguments=arguments,
    reference=reference,
    work=lambda g: wt.Work(points=STEPS * g.nx * g.ny * g.nz),
    solvers=[
        wt.Python(
            name="devito",
            call=call,
            device="cpu",
            params={"block_x": SIZES, "block_y": SIZES},
            default={"block_x": 16, "block_y": 16},  # Devito's own
            valid=lambda g, c: c.block_x <= g.nx and c.block_y <= g.ny,
        )
    ],
)
