"""The CUDA solvers, from the most special to the most general: the first that applies gives the default."""

import math
from collections.abc import Callable
from typing import Any

import warptune as wt

from .geometry import (
    Verdict,
    ceil_div,
    defines,
    has_matrices,
    is_covered,
    is_depthwise,
    is_nhwc,
    is_pointwise,
    is_small,
    out_shape,
    out_size,
    products,
    reach,
)

HEADER_BYTES = 256  # as in splits.cuh
MOST_SPLIT_BYTES = 256 << 20
FEWEST_STEPS = 8  # of a split, or adding it up would cost more than it saves
TILED_DEFAULT = {"tile_m": 64, "tile_n": 64, "tile_k": 8, "thread_tile": 4, "blocks_per_sm": 2}
DEPTHWISE_DEFAULT = {"threads": 128, "rows": 1, "blocks_per_sm": 8}

FirstKernel = Callable[[wt.Values, wt.Values, wt.Device], wt.Launch]


def splits(g: wt.Values, blocks: int, steps: int, wanted_blocks: int) -> int:
    """Among how many blocks to share out each sum. Rounds down, since a few blocks more can cost a whole wave."""
    most_copies = MOST_SPLIT_BYTES // (4 * math.prod(out_shape(g)))
    return max(min(wanted_blocks // blocks, steps // FEWEST_STEPS, most_copies), 1)


def with_splits(first_kernel: FirstKernel) -> dict[str, Any]:
    """The settings of a solver whose first kernel may split its sums along the grid's y. See splits.cuh."""

    def launch(g: wt.Values, c: wt.Values, device: wt.Device) -> list[wt.Launch]:
        first = first_kernel(g, c, device)
        add = wt.Launch(grid=ceil_div(math.prod(out_shape(g)), 128), block=128, entry="add_splits")
        return [first, add] if first.grid[1] > 1 else [first]

    def workspace(g: wt.Values, c: wt.Values, device: wt.Device) -> int:
        copies = first_kernel(g, c, device).grid[1]
        return HEADER_BYTES + copies * 4 * math.prod(out_shape(g)) if copies > 1 else 0

    return {"entry": ["conv", "add_splits"], "launch": launch, "workspace": workspace}


def splits_anew(first_kernel: FirstKernel, g: wt.Values, c: wt.Values, device: wt.Device, least: int) -> Verdict:
    """Each value of blocks_per_sm is four times the one before."""
    fewer = wt.Values({**c, "blocks_per_sm": c.blocks_per_sm // 4})
    is_new = c.blocks_per_sm == least or first_kernel(g, c, device) != first_kernel(g, fewer, device)
    return is_new or wt.Skip("splits the sums as a smaller blocks_per_sm does")


def tile_threads(c: wt.Values) -> int:
    return int(c.tile_m * c.tile_n // c.thread_tile**2)


def tiled_kernel(g: wt.Values, c: wt.Values, device: wt.Device) -> wt.Launch:
    batch, rows, channels, depth = products(g)
    tiles = batch * ceil_div(rows, c.tile_m) * ceil_div(channels, c.tile_n)
    copies = splits(g, tiles, ceil_div(depth, c.tile_k), c.blocks_per_sm * device.units)
    return wt.Launch(grid=(tiles, copies), block=tile_threads(c), entry="conv")


def tile_is_sound(c: wt.Values) -> Verdict:
    threads = tile_threads(c)
    if not 8 * c.tile_k <= threads <= 256:
        return wt.Skip("needs from 8 threads for each step of tile_k to 256 in all")
    return c.tile_k * (c.tile_m + c.tile_n) <= 16 * threads or wt.Skip("a thread would fetch more than registers hold")


def tile_suits(g: wt.Values, c: wt.Values, device: wt.Device) -> Verdict:
    batch, rows, channels, depth = products(g)
    narrowest = 32 if c.tile_m == 32 else 16  # that still has two warps
    if c.tile_m >= 2 * max(rows, 32) or c.tile_n >= 2 * max(channels, narrowest) or c.tile_k >= 2 * max(depth, 8):
        return wt.Skip("the tile would be half empty")
    most_blocks = batch * ceil_div(rows, 128) * ceil_div(channels, 64) * ceil_div(depth, 512)
    if most_blocks >= 4 * device.units and (c.tile_m < min(rows, 64) or c.tile_n < min(channels / 2, 64)):
        return wt.Skip("larger tiles fill the GPU too")
    return splits_anew(tiled_kernel, g, c, device, least=2)


def tiled_solver(name: str, applies: Callable[[wt.Values], Verdict]) -> wt.Cuda:
    return wt.Cuda(
        name=name,
        source=f"{name}.cu",
        applies=lambda g: is_covered(g) and applies(g) and is_small(g),
        params={
            "tile_m": [32, 64, 128],
            "tile_n": [16, 32, 64, 128],
            "tile_k": [8, 16],
            "thread_tile": [4, 8],
            "blocks_per_sm": [2, 8],  # sums are split until there are about this many
        },
        default=TILED_DEFAULT,
        valid=lambda g, c, device: c == TILED_DEFAULT or (tile_is_sound(c) and tile_suits(g, c, device)),
        defines=defines,
        **with_splits(tiled_kernel),
    )


def pointwise_applies(g: wt.Values) -> Verdict:
    return (is_pointwise(g) or wt.Skip("needs a 1x1 filter with no stride and no padding")) and has_matrices(g)


def depthwise_unrolls(g: wt.Values) -> Verdict:
    if g.filter_h * g.filter_w > 81 or reach(g, "h") > 81 or g.stride_h > 4:
        return wt.Skip("is unrolled for at most 81 weights, over 81 rows, with stride_h up to 4")
    return True


def depthwise_kernel(g: wt.Values, c: wt.Values, device: wt.Device) -> wt.Launch:
    if g.direction == "backward_weights":
        lanes = 32 if is_nhwc(g, "x") else 1
        blocks, steps = ceil_div(g.c, lanes), g.n * out_size(g, "h") * out_size(g, "w") * lanes // c.threads
        return wt.Launch((blocks, splits(g, blocks, steps, c.blocks_per_sm * device.units)), c.threads, entry="conv")
    images, channels, height, width = out_shape(g)
    strips = ceil_div(height, c.rows if g.direction == "forward" else c.rows * g.stride_h)
    return wt.Launch(ceil_div(images * channels * strips * width, c.threads), c.threads, entry="conv")


def depthwise_valid(g: wt.Values, c: wt.Values, device: wt.Device) -> Verdict:
    if c == DEPTHWISE_DEFAULT:
        return True
    if g.direction != "backward_weights":
        if c.rows >= 2 * out_size(g, "h"):
            return wt.Skip("the strip would be half empty")
    elif c.rows > 1:
        return wt.Skip("backward_weights has no strips")
    elif is_nhwc(g, "x") and 4 * c.threads * g.filter_h * g.filter_w > 48 * 1024:
        return wt.Skip("the threads' filters would not fit in shared memory")
    return splits_anew(depthwise_kernel, g, c, device, least=8)


def direct_launch(g: wt.Values, c: wt.Values) -> wt.Launch:
    chunks = g.groups * ceil_div(products(g).channels, c.chunk)
    items, channels, height, width = out_shape(g)
    if g.direction == "backward_weights":
        return wt.Launch(grid=chunks * channels * height * width, block=c.threads)
    return wt.Launch(grid=ceil_div(items * chunks * height * width, c.threads), block=c.threads)


def direct_applies(g: wt.Values) -> Verdict:
    if g.k * (g.c // g.groups) * g.filter_h * g.filter_w >= 2**31 or math.prod(out_shape(g)) >= 2**37:
        return wt.Skip("needs under 2^31 weights and 2^37 outputs")
    return True


def direct_valid(g: wt.Values, c: wt.Values) -> Verdict:
    return c.chunk < 2 * products(g).channels or wt.Skip("the chunk would be half empty")


CUDA_SOLVERS = [
    wt.Cuda(
        name="depthwise",
        source="depthwise.cu",
        applies=lambda g: is_covered(g) and is_depthwise(g) and depthwise_unrolls(g) and is_small(g),
        params={"threads": [64, 128, 256], "rows": [1, 2, 4, 7, 8], "blocks_per_sm": [8, 32]},
        default=DEPTHWISE_DEFAULT,
        valid=depthwise_valid,
        defines=defines,
        **with_splits(depthwise_kernel),
    ),
    tiled_solver("pointwise", pointwise_applies),
    tiled_solver("implicit_gemm", has_matrices),
    wt.Cuda(
        name="direct",
        source="direct.cu",
        entry="conv",
        applies=lambda g: is_covered(g) and direct_applies(g),
        params={"threads": [128, 256], "chunk": [1, 4, 8]},
        valid=direct_valid,
        defines=defines,
        launch=direct_launch,
    ),
]
