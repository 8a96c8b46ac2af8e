"""The two GPU solvers that are tiled matrix products, as in tiles.cuh."""

from collections.abc import Callable

import warptune as wt

from .geometry import ceil_div, defines, has_matrices, is_covered, is_pointwise, is_small, products
from .splits import splits, splits_anew, with_splits

DEFAULT = {"tile_m": 64, "tile_n": 64, "tile_k": 8, "thread_tile": 4, "blocks_per_sm": 2}


def threads(c: wt.Values) -> int:
    return int(c.tile_m * c.tile_n // c.thread_tile**2)


def first_kernel(g: wt.Values, c: wt.Values, device: wt.Device) -> wt.Launch:
    batch, rows, channels, depth = products(g)
    tiles = batch * ceil_div(rows, c.tile_m) * ceil_div(channels, c.tile_n)
    copies = splits(g, tiles, ceil_div(depth, c.tile_k), c.blocks_per_sm * device.units)
    return wt.Launch(grid=(tiles, copies), block=threads(c), entry="conv")


def is_sound(c: wt.Values) -> bool | wt.Skip:
    if not 8 * c.tile_k <= threads(c) <= 256:
        return wt.Skip("needs from 8 threads for each step of tile_k to 256 in all")
    fetched = c.tile_k * (c.tile_m + c.tile_n)
    return fetched <= 16 * threads(c) or wt.Skip("the next tile would not fit the registers")


def tile_suits(g: wt.Values, c: wt.Values, device: wt.Device) -> bool | wt.Skip:
    batch, rows, channels, depth = products(g)
    narrowest = 32 if c.tile_m == 32 else 16  # that still has two warps
    if c.tile_m >= 2 * max(rows, 32) or c.tile_n >= 2 * max(channels, narrowest) or c.tile_k >= 2 * max(depth, 8):
        return wt.Skip("half of the tile or more would be empty")
    most_blocks = batch * ceil_div(rows, 128) * ceil_div(channels, 64) * ceil_div(depth, 512)
    if most_blocks >= 4 * device.units and (c.tile_m < min(rows, 64) or c.tile_n < min(channels / 2, 64)):
        return wt.Skip("larger tiles fill the GPU too")
    return splits_anew(first_kernel, g, c, device, least=2)


def tiled_solver(name: str, applies: Callable[[wt.Values], bool | wt.Skip]) -> wt.Cuda:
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
        default=DEFAULT,
        valid=lambda g, c, device: c == DEFAULT or (is_sound(c) and tile_suits(g, c, device)),
        defines=defines,
        **with_splits(first_kernel),
    )


def pointwise_applies(g: wt.Values) -> bool | wt.Skip:
    return (is_pointwise(g) or wt.Skip("needs a 1x1 filter with no stride and no padding")) and has_matrices(g)


pointwise = tiled_solver("pointwise", pointwise_applies)
implicit_gemm = tiled_solver("implicit_gemm", has_matrices)
