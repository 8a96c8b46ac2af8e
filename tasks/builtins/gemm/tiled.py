"""The general float32 solver for a GPU."""

import warptune as wt

from . import common
from .problem import has_dtype, has_sizes_below

DEFAULT = {"tile_m": 64, "tile_n": 64, "tile_k": 16, "thread_m": 4, "thread_n": 4, "split_k": 1}


def threads(c: wt.Values) -> int:
    return int(c.tile_m // c.thread_m * (c.tile_n // c.thread_n))


def is_sound(c: wt.Values) -> bool | wt.Skip:
    """Whether the kernel makes good use of the shared memory and registers that every GPU has."""
    if not 64 <= threads(c) <= 256:
        return wt.Skip("needs 64 to 256 threads")
    if 2 * 4 * c.tile_k * (c.tile_m + c.tile_n + 8) > common.STATIC_SHARED_BYTES:
        return wt.Skip("needs too much shared memory")
    if c.tile_k * (c.tile_m + c.tile_n) > threads(c) * (16 if c.thread_m * c.thread_n == 64 else 24):
        return wt.Skip("the next tile would not fit the registers")
    # Otherwise it is bound by reads of shared memory.
    is_square = c.thread_n <= c.thread_m <= 2 * c.thread_n
    return bool(is_square) or wt.Skip("a thread's outputs must be about square")


def valid(g: wt.Values, c: wt.Values, device: wt.Device) -> bool | wt.Skip:
    if c == DEFAULT:
        return True
    if min(g.m, g.n) <= 4 and g.k >= 256:
        return wt.Skip("the solver skinny is for this shape")
    return is_sound(c) and common.tile_suits(g, c) and common.split_suits(g, c, device, common.tile_count(g, c), 64)


solver = wt.Cuda(
    name="tiled",
    source="tiled.cu",
    entry=["tiled", "add_splits"],
    applies=lambda g: has_dtype(g, "float32") and has_sizes_below(g, common.SIZE_BITS),
    params={
        "tile_m": [16, 32, 64, 128, 256],
        "tile_n": [16, 32, 64, 128],
        "tile_k": [8, 16, 32],
        "thread_m": [2, 4, 8, 16],
        "thread_n": [2, 4, 8],
        "split_k": common.SPLITS,
    },
    default=DEFAULT,
    valid=valid,
    defines=common.defines,
    workspace=common.workspace,
    launch=lambda g, c: common.launches(g, c, "tiled", common.tile_count(g, c), threads(c)),
)
