import numpy as np

import warptune as wt

o = wt.Operation(
    name="o",
    fields={"n": int},
    shapes=[{"n": 64}],
    arguments=lambda g, r: {"y": wt.Out(g.n, np.float32), "x": r.random(g.n, np.float32), "n": np.int32(g.n)},
    reference=lambda g, a: {"y": 2 * a["x"]},
    solvers=[wt.C(name="s", source="comma.c", entry="k", params={"F": ["fmaf(2,x[i],0)", "2*x[i]"]})],
)
