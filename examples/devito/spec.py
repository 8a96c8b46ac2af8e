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
    u = np.zeros((3, *(size + 2 * g.order for size in shape)), np.float32)
    for level in u[:, *3 * [slice(g.order, -g.order)]]:
        for plane in level:
            plane[:] = 2 * rng.random(plane.shape, np.float32) - 1
    m = rng.random(shape, np.float32)
    m *= 5
    m += 7  # the squared slowness: stable above 4.9
    return {"u": u, "m": m}


def reference(g, a):
    """Goes plane by plane, so that NumPy's temporaries stay in the cache."""
    u, halo, (centre, *weights) = a["u"], g.order, WEIGHTS[g.order]

    def plane(time, x, y=0, z=0):
        return u[time % 3, halo + x, halo + y : halo + y + g.ny, halo + z : halo + z + g.nz]

    for time in range(1, STEPS + 1):
        for x in range(g.nx):
            laplacian = 3 * centre * plane(time, x)
            for distance, weight in enumerate(weights, 1):
                for d in (distance, -distance):
                    laplacian += weight * (plane(time, x + d) + plane(time, x, y=d) + plane(time, x, z=d))
            plane(time + 1, x)[:] = 2 * plane(time, x) - plane(time - 1, x) + DT**2 / a["m"][x] * laplacian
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
    rtol=1e-4,  # with both given, no seconds go into finding the scale of a large field
    atol=1e-4,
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
