import numpy as np

import warptune as wt


def arguments(g, rng):
    x = rng.random((8, 24), np.float32)[:, : g.n]  # rows padded to 24
    sizes = {"rows": 8, "cols": g.n, "ld": x.strides[0] // x.itemsize}
    return {"y": wt.Out(x.shape, np.float32), "x": x, **{k: np.int32(v) for k, v in sizes.items()}}


twice = wt.Operation(
    name="twice",
    fields={"n": int},
    shapes=[{"n": 20}],
    arguments=arguments,
    reference=lambda g, a: {"y": 2 * a["x"]},
    solvers=[wt.C(name="right", source="twice.c", entry="k")],
)
