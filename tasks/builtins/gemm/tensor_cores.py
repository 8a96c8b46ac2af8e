"""The float16 and bfloat16 solver for a GPU."""

import warptune as wt

from . import common
from .problem import has_dtype, has_sizes_below

DEFAULT = {"tile_m": 64, "tile_n": 64, "tile_k": 32, "warp_m": 32, "warp_n": 32, "stages": 3, "split_k": 1}
# Tensor cores round their sums towards zero. Over more steps than this, the drift would outgrow float16's tolerance.
MOST_STEPS = 1 << 19


def applies(g: wt.Values, device: wt.Device) -> bool | wt.Skip:
    is_recent = common.has_ptx(device) and common.is_ampere_or_later(device)
    return has_dtype(g, "float16", "bfloat16") and is_recent and has_sizes_below(g, common.SIZE_BITS)


def warps(c: wt.Values) -> int:
    return int(c.tile_m // c.warp_m * (c.tile_n // c.warp_n))


def shared_bytes(g: wt.Values, c: wt.Values) -> int:
    """A block's shared memory, in which each contiguous line is padded by eight elements."""
    lines = (c.tile_m if g.a_t else c.tile_k) + (c.tile_k if g.b_t else c.tile_n)
    return int(2 * c.stages * (c.tile_k * (c.tile_m + c.tile_n) + 8 * lines))


def is_sound(c: wt.Values) -> bool | wt.Skip:
    if not min(c.tile_m * c.tile_n // 256, 4) <= warps(c) <= 8:
        return wt.Skip("needs 4 to 8 warps")
    # Otherwise it is bound by reads of shared memory.
    return bool(c.warp_n <= c.warp_m <= 2 * c.warp_n) or wt.Skip("a warp's outputs must be about square")


def valid(g: wt.Values, c: wt.Values, device: wt.Device) -> bool | wt.Skip:
    if g.k > c.split_k * MOST_STEPS:
        return wt.Skip(f"needs k / split_k of {MOST_STEPS:,} at most, to stay accurate")
    return c == DEFAULT or (
        is_sound(c)
        and (shared_bytes(g, c) <= device.shared_bytes or wt.Skip("needs too much shared memory"))
        and common.tile_suits(g, c)
        and common.split_suits(g, c, device, common.tile_count(g, c), 256)
    )


def launch(g: wt.Values, c: wt.Values) -> list[wt.Launch]:
    return common.launches(g, c, "tensor_cores", common.tile_count(g, c), 32 * warps(c), shared_bytes(g, c))


solver = wt.Cuda(
    name="tensor_cores",
    source="tensor_cores.cu",
    entry=["tensor_cores", "add_splits"],
    applies=applies,
    params={
        "tile_m": [16, 32, 64, 128, 256],
        "tile_n": [16, 32, 64, 128],
        "tile_k": [32, 64],
        "warp_m": [16, 32, 64],
        "warp_n": [16, 32, 64],
        "stages": [3, 4],
        "split_k": common.SPLITS,
    },
    default=DEFAULT,
    valid=valid,
    defines=common.defines,
    workspace=common.workspace,
    launch=launch,
)
