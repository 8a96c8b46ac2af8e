"""Long sums that several blocks share out, as in splits.cuh."""

import math
from collections.abc import Callable
from typing import Any

import warptune as wt

from .geometry import ceil_div, out_shape

HEADER_BYTES = 256
MOST_SPLIT_BYTES = 256 << 20
FEWEST_STEPS = 8  # of a split, or adding it up would cost more than it saves

FirstKernel = Callable[[wt.Values, wt.Values, wt.Device], wt.Launch]


def splits(g: wt.Values, blocks: int, steps: int, wanted_blocks: int) -> int:
    """Among how many blocks to share out each sum. Rounds down, since a few blocks more can cost a whole wave."""
    most_copies = MOST_SPLIT_BYTES // (4 * math.prod(out_shape(g)))
    return max(min(wanted_blocks // blocks, steps // FEWEST_STEPS, most_copies), 1)


def with_splits(first_kernel: FirstKernel) -> dict[str, Any]:
    """The settings of a solver whose first kernel may split its sums along the grid's y."""

    def launch(g: wt.Values, c: wt.Values, device: wt.Device) -> list[wt.Launch]:
        first = first_kernel(g, c, device)
        add = wt.Launch(grid=ceil_div(math.prod(out_shape(g)), 128), block=128, entry="add_splits")
        return [first, add] if first.grid[1] > 1 else [first]

    def workspace(g: wt.Values, c: wt.Values, device: wt.Device) -> int:
        copies = first_kernel(g, c, device).grid[1]
        return HEADER_BYTES + copies * 4 * math.prod(out_shape(g)) if copies > 1 else 0

    return {"entry": ["conv", "add_splits"], "launch": launch, "workspace": workspace}


def splits_anew(first_kernel: FirstKernel, g: wt.Values, c: wt.Values, device: wt.Device, least: int) -> bool | wt.Skip:
    """Whether blocks_per_sm splits the sums differently from the value before it, which is a quarter of it."""
    fewer = wt.Values({**c, "blocks_per_sm": c.blocks_per_sm // 4})
    is_new = c.blocks_per_sm == least or first_kernel(g, c, device) != first_kernel(g, fewer, device)
    return is_new or wt.Skip("splits the sums as a smaller blocks_per_sm does")
