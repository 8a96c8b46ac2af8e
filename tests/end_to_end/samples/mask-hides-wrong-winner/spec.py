import numpy as np

import warptune as wt


def arguments(g, rng):
    mask = np.zeros(g.n, np.float32)
    mask[g.n // 2 :] = g.fill
    return {"y": wt.Out(g.n, np.float32), "x": rng.standard_normal(g.n, np.float32), "mask": mask, "n": np.int32(g.n)}


scores = wt.Operation(
    name="scores",
    fields={"n": 1000, "fill": float},
    shapes=[{"fill": -1e4}],
    arguments=arguments,
    reference=lambda g, a: {"y": a["x"] + a["mask"]},
    solvers=[wt.C(name="c", source="scores.c", entry="scores", params={"SKIP": [0, 1]})],
)
