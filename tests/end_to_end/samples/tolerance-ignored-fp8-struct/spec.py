import ml_dtypes
import numpy as np

import warptune as wt

F8 = ml_dtypes.float8_e4m3fn
POINT = np.dtype([("x", "f4"), ("y", "f4")])


def via_half(g, c, y, x):  # right to one fp8 step
    y[...] = (x / 3).astype(np.float16).astype(F8)


def by_reciprocal(g, c, y, x):  # right to one float32 step
    y.view("f4")[...] = x.view("f4") * np.float32(1 / 3)


quantise = wt.Operation(
    name="quantise",
    fields={"n": int},
    shapes=[{"n": 1000}],
    rtol=0.2,
    atol=0.01,
    arguments=lambda g, rng: {"y": wt.Out(g.n, F8), "x": rng.standard_normal(g.n, np.float32)},
    reference=lambda g, a: {"y": (a["x"] / 3).astype(F8)},
    solvers=[wt.Python(name="s", call=via_half)],
)
points = wt.Operation(
    name="points",
    fields={"n": int},
    shapes=[{"n": 1000}],
    rtol=1e-3,
    atol=1e-3,
    arguments=lambda g, rng: {"y": wt.Out(g.n, POINT), "x": rng.random(2 * g.n, np.float32).view(POINT)},
    reference=lambda g, a: {"y": (a["x"].view("f4") / 3).view(POINT)},
    solvers=[wt.Python(name="s", call=by_reciprocal)],
)
