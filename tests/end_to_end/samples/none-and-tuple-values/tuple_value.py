import numpy as np

import warptune as wt

o = wt.Operation(
    name="o",
    fields={"n": int},
    shapes=[{"n": 64}],
    arguments=lambda g, r: {"y": wt.Out(g.n, np.float32), "x": r.random(g.n, np.float32), "n": np.int32(g.n)},
    reference=lambda g, a: {"y": 2 * a["x"]},
    solvers=[wt.C(name="s", source="tup.c", entry="k", params={"U": [(1, 2), (4, 4)]})],
)
