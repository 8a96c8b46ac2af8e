"""The C solver, on one core."""

import warptune as wt

from .problem import ITEM_BYTES, dtype_macros, has_dtype


def workspace(g: wt.Values, c: wt.Values) -> int:
    return 0 if g.dtype == "float32" else int(4 * (g.m * g.n + (g.m + g.n) * min(c.block_k, g.k)))


solver = wt.C(
    name="blocked",
    source="blocked.c",
    entry="blocked",
    applies=lambda g: has_dtype(g, *ITEM_BYTES),
    params={
        "vectors": [1, 2, 3, 4],
        "columns": [1, 2, 4, 6, 8, 12],
        "block_m": [64, 192],
        "block_k": [64, 192, 512],
    },
    default={"vectors": 2, "columns": 4, "block_m": 64, "block_k": 192},
    valid=lambda g, c: 2 <= c.vectors * c.columns <= 24 or wt.Skip("needs 2 to 24 vectors of sums"),
    defines=dtype_macros,
    workspace=workspace,
)
