import numpy as np

import warptune as wt

T = np.dtype([("n", "i4"), ("a", "f4")])
o = wt.Operation(
    name="o",
    fields={"n": int},
    shapes=[{"n": 64}],
    arguments=lambda g, r: {
        "y": wt.Out(g.n, np.float32),
        "x": r.random(g.n, np.float32),
        "p": np.array([(g.n, 2)], T)[0],
    },
    reference=lambda g, a: {"y": 2 * a["x"]},
    solvers=[wt.C(name="s", source="sv.c", entry="k")],
)
