"""The GPU solver for a matrix times a few vectors, which is bound by bandwidth."""

from typing import NamedTuple

import warptune as wt

from . import common
from .problem import ITEM_BYTES, has_dtype, has_sizes_below

MOST_THIN = 8
DEFAULT = {"threads": 256, "line_threads": 8, "loads": 4, "split_k": 1}


class Layout(NamedTuple):
    """How a block covers the wide operand: see skinny.cu."""

    k_is_contiguous: bool
    lines: int
    steps: int
    tiles: int


def layout(g: wt.Values, c: wt.Values) -> Layout:
    a_width, b_width = common.widths(g)
    k_is_contiguous, width = (not g.b_t, b_width) if g.m < g.n else (g.a_t, a_width)
    thread_lines, thread_steps = (c.loads, width) if k_is_contiguous else (width, c.loads)
    lines, steps = c.line_threads * thread_lines, c.threads // c.line_threads * thread_steps
    return Layout(k_is_contiguous, lines, steps, common.ceil_div(max(g.m, g.n), lines) * g.batch)


def applies(g: wt.Values, device: wt.Device) -> bool | wt.Skip:
    is_thin = bool(min(g.m, g.n) <= MOST_THIN) or wt.Skip(f"needs m or n of {MOST_THIN} at most")
    can_round = g.dtype != "bfloat16" or common.is_ampere_or_later(device)
    can_convert = g.dtype == "float32" or common.has_ptx(device)
    return has_dtype(g, *ITEM_BYTES) and is_thin and can_convert and can_round and has_sizes_below(g, common.SIZE_BITS)


def valid(g: wt.Values, c: wt.Values, device: wt.Device) -> bool | wt.Skip:
    if c == DEFAULT:
        return True
    block, slices = layout(g, c), c.threads // c.line_threads
    if block.k_is_contiguous and slices < 32:
        return wt.Skip("a warp must lie along k")
    if c.loads * min(g.m, g.n) > 32:
        return wt.Skip("needs too many registers")
    warps_per_line = (slices if block.k_is_contiguous else c.threads) // 32
    if 4 * warps_per_line * min(g.m, g.n) * block.lines > common.STATIC_SHARED_BYTES:
        return wt.Skip("needs too much shared memory")
    if block.lines >= 2 * max(g.m, g.n, 16) or block.steps >= 2 * max(g.k, 256):
        return wt.Skip("half of the threads or more would idle")
    return common.split_suits(g, c, device, block.tiles, 2 * block.steps)


solver = wt.Cuda(
    name="skinny",
    source="skinny.cu",
    entry=["skinny", "add_splits"],
    applies=applies,
    params={"threads": [128, 256, 512], "line_threads": [2, 4, 8, 16, 32], "loads": [4, 8], "split_k": common.SPLITS},
    default=DEFAULT,
    valid=valid,
    defines=lambda g: common.defines(g) | {"THIN": min(g.m, g.n), "M_IS_THIN": g.m < g.n},
    workspace=common.workspace,
    launch=lambda g, c: common.launches(g, c, "skinny", layout(g, c).tiles, c.threads),
)
