"""topk's solvers. A tile is what one block sorts: `items` pairs of a key and a place for each of its `threads`."""

from collections.abc import Callable
from typing import Any

import warptune as wt
from warptune.tasks.builtins.torch_views import as_tensor, has_cuda_torch, on_cupy_stream

from .problem import k_fits, partition_and_sort

PAIR_BYTES = 8
PROGRESS_BYTES = 24_640  # of one row, in multi_block.cu
SMALLEST_TILE, LARGEST_TILE = 128, 5120  # the latter takes 40 of the 48 KiB of static shared memory
WIDEST_GRID_Y = 2**15

SINGLE_BLOCK_DEFAULT = {"threads": 512, "items": 9, "digit_bits": 11}
MULTI_BLOCK_DEFAULT = {"threads": 512, "items": 5, "threads_per_sm": 1024}
WARP_DEFAULT = {"warps": 4, "items": 8}


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def tile(c: wt.Values) -> int:
    return int(c.threads * c.items)


def fits(g: wt.Values) -> bool | wt.Skip:
    """Whether places in a row fit 32 bits, and the grid 2^31 - 1 blocks. Offsets between rows have 64 bits."""
    is_small = g.length < 2**31 and g.rows * ceil_div(g.length, SMALLEST_TILE) < 2**31
    return k_fits(g) and (is_small or wt.Skip("needs rows shorter than 2^31, and fewer than 2^38 values"))


def k_up_to(most: int) -> Callable[[wt.Values], bool | wt.Skip]:
    return lambda g: fits(g) and (bool(g.k <= most) or wt.Skip(f"needs k of at most {most}"))


def tile_fits(c: wt.Values) -> bool | wt.Skip:
    return tile(c) <= LARGEST_TILE or wt.Skip("the tile does not fit shared memory")


def tile_suits(g: wt.Values, c: wt.Values) -> bool | wt.Skip:
    """Whether a tile suits k and the row. A roomy one saves passes of radix select, but has more to sort."""
    is_useful = tile(c) <= min(max(16 * g.k, 2048), max(4 * g.length, 512))
    return tile_fits(c) and (is_useful or wt.Skip("the tile is far larger than k or the row"))


def runs_bytes(g: wt.Values, c: wt.Values, count: int) -> int:
    return int(g.rows * 2 * ceil_div(count, tile(c)) * tile(c) * PAIR_BYTES)


def sorting(g: wt.Values, c: wt.Values, count: int) -> list[wt.Launch]:
    """The launches that sort `count` pairs of each row. A merge reads the width of its runs from the grid."""
    tiles = ceil_div(count, tile(c))
    launches = [wt.Launch(grid=g.rows * tiles, block=c.threads, entry="sort_tiles")]
    for width in (2 << merge for merge in range((tiles - 1).bit_length())):
        grid = (g.rows * ceil_div(tiles, width), min(width, WIDEST_GRID_Y), ceil_div(width, WIDEST_GRID_Y))
        launches.append(wt.Launch(grid=grid, block=c.threads, entry="merge_tiles"))
    return launches


def multi_block_launches(g: wt.Values, c: wt.Values, device: wt.Device) -> list[wt.Launch]:
    resident = device.units * c.threads_per_sm // c.threads
    blocks_per_row = max(1, min(resident // g.rows, g.length // (4 * c.threads)))
    passes = ("count_high", "count_middle", "count_low", "collect_best")
    return [
        wt.Launch(grid=g.rows, block=c.threads, entry="clear_counts"),
        *(wt.Launch(grid=(g.rows, blocks_per_row), block=c.threads, entry=entry) for entry in passes),
        *sorting(g, c, g.k),
    ]


def single_block_valid(g: wt.Values, c: wt.Values) -> bool | wt.Skip:
    if tile(c) < g.k:
        return wt.Skip("k does not fit the tile")
    return c == SINGLE_BLOCK_DEFAULT or tile_suits(g, c)


sort = wt.Cuda(
    name="sort",
    source="sort.cu",
    entry=["sort_tiles", "merge_tiles"],
    applies=fits,
    params={"threads": [128, 256, 512], "items": [3, 5, 9]},
    default={"threads": 256, "items": 9},
    workspace=lambda g, c: runs_bytes(g, c, g.length) if g.length > tile(c) else 0,
    launch=lambda g, c: sorting(g, c, g.length),
)

single_block = wt.Cuda(
    name="single_block",
    source="single_block.cu",
    entry="select_and_sort",
    applies=k_up_to(SINGLE_BLOCK_DEFAULT["threads"] * SINGLE_BLOCK_DEFAULT["items"]),
    params={"threads": [128, 256, 512, 1024], "items": [1, 3, 5, 9], "digit_bits": [8, 11]},
    default=SINGLE_BLOCK_DEFAULT,
    valid=single_block_valid,
    launch=lambda g, c: wt.Launch(grid=g.rows, block=c.threads),
)

multi_block = wt.Cuda(
    name="multi_block",
    source="multi_block.cu",
    entry=["clear_counts", "count_high", "count_middle", "count_low", "collect_best", "sort_tiles", "merge_tiles"],
    applies=lambda g: fits(g) and (g.length >= 4096 or wt.Skip("needs rows of 4096 or more, to share among blocks")),
    params={"threads": [256, 512, 1024], "items": [1, 3, 5], "threads_per_sm": [1024, 2048]},
    default=MULTI_BLOCK_DEFAULT,
    valid=lambda g, c: c == MULTI_BLOCK_DEFAULT or tile_suits(g, c),
    defines=lambda g: {"PROGRESS_BYTES": PROGRESS_BYTES},
    workspace=lambda g, c: g.rows * PROGRESS_BYTES + runs_bytes(g, c, g.k),
    launch=multi_block_launches,
)

warp = wt.Cuda(
    name="warp",
    source="warp.cu",
    entry="select_in_warp",
    applies=k_up_to(32),
    params={"warps": [1, 4, 8], "items": [2, 4, 8, 16, 32]},
    default=WARP_DEFAULT,
    valid=lambda g, c: c == WARP_DEFAULT or 16 * c.items < max(g.length, 64) or wt.Skip("most items would be empty"),
    launch=lambda g, c: wt.Launch(grid=ceil_div(g.rows, c.warps), block=32 * c.warps),
)

filtering = wt.C(
    name="filter",
    source="filter.c",
    entry="topk",
    applies=fits,
    params={"chunk": [8, 16, 32, 64, 128], "slack": [2, 4, 8]},
    default={"chunk": 32, "slack": 2},
    workspace=lambda g, c: PAIR_BYTES * min(c.slack * g.k + c.chunk, g.length),
)


def torch_topk(g: wt.Values, c: wt.Values, values: Any, indices: Any, x: Any, **sizes: Any) -> None:
    import torch

    with on_cupy_stream():
        torch.topk(as_tensor(x), g.k, largest=g.largest, out=(as_tensor(values), as_tensor(indices)))


library = wt.Python(
    name="library", call=partition_and_sort, gpu_call=torch_topk if has_cuda_torch() else None, applies=k_fits
)
