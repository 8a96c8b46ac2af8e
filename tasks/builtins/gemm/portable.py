"""The OpenCL solver, for any vendor's device."""

import warptune as wt

from .common import ceil_div
from .problem import ITEM_BYTES, dtype_macros, has_dtype, has_sizes_below

DEFAULT = {"tile_m": 32, "tile_n": 32, "tile_k": 16, "thread_m": 4, "thread_n": 4}


def group(c: wt.Values) -> tuple[int, int]:
    return c.tile_m // c.thread_m, c.tile_n // c.thread_n


def valid(g: wt.Values, c: wt.Values) -> bool | wt.Skip:
    if c != DEFAULT and (c.tile_m >= 2 * max(g.m, 16) or c.tile_n >= 2 * max(g.n, 16)):
        return wt.Skip("half of the tile or more would be empty")
    x, y = group(c)
    return 32 <= x * y <= 256 or wt.Skip("needs 32 to 256 work-items")


solver = wt.OpenCL(
    name="portable",
    source="portable.cl",
    entry="portable",
    applies=lambda g: has_dtype(g, *ITEM_BYTES) and has_sizes_below(g, 31),
    params={
        "tile_m": [16, 32, 64, 128],
        "tile_n": [16, 32, 64],
        "tile_k": [8, 16],
        "thread_m": [2, 4, 8],
        "thread_n": [2, 4],
    },
    default=DEFAULT,
    valid=valid,
    defines=lambda g: {"A_TRANSPOSED": g.a_t, "B_TRANSPOSED": g.b_t, **dtype_macros(g)},
    launch=lambda g, c: wt.Launch((ceil_div(g.m, c.tile_m), ceil_div(g.n, c.tile_n), g.batch), group(c)),
)
