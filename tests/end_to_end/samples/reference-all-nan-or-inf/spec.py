import numpy as np

import warptune as wt


def constant(value):  # reads no input
    return [wt.Python(name="constant", call=lambda g, c, y, x: y.fill(value))]


row_sums = wt.Operation(  # the reference is finite (about 5e5), and overflows when cast to float16
    name="row_sums",
    fields={"n": int},
    shapes=[{"n": 1000}],
    arguments=lambda g, rng: {"y": wt.Out(4, np.float16), "x": (1000 * rng.random((4, g.n))).astype(np.float16)},
    reference=lambda g, a: {"y": a["x"].astype(np.float32).sum(1)},
    solvers=constant(np.inf),
)
normalise = wt.Operation(  # a negative input makes the whole reference NaN
    name="normalise",
    fields={"n": int},
    shapes=[{"n": 1000}],
    arguments=lambda g, rng: {"y": wt.Out(g.n, np.float32), "x": rng.standard_normal(g.n, np.float32)},
    reference=lambda g, a: {"y": np.sqrt(a["x"]) / np.sqrt(a["x"]).sum()},
    solvers=constant(np.nan),
)
