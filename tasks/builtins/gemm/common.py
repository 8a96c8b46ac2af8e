"""What the CUDA solvers share, as in common.cuh: the operands' layout, and split-K."""

import math

import warptune as wt

from .problem import ITEM_BYTES, dtype_macros

SIZE_BITS = 30  # sizes are ints in the kernels, with room to step past the end; offsets have 64 bits
STATIC_SHARED_BYTES = 48 * 1024
SPLITS = [1, 2, 3, 4, 8, 16, 32, 64, 128, 256]
ADDING_THREADS = 256


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def widths(g: wt.Values) -> tuple[int, int]:
    """The widths of the vectors in which `a` and `b` can be read."""
    widest = 16 // ITEM_BYTES[g.dtype]
    return math.gcd(g.k if g.a_t else g.m, widest), math.gcd(g.n if g.b_t else g.k, widest)


def defines(g: wt.Values) -> dict[str, int]:
    a_width, b_width = widths(g)
    return {"A_TRANSPOSED": g.a_t, "B_TRANSPOSED": g.b_t, "A_WIDTH": a_width, "B_WIDTH": b_width, **dtype_macros(g)}


def has_ptx(device: wt.Device) -> bool | wt.Skip:
    return device.kind == "cuda" or wt.Skip("its 16-bit code is inline PTX, which only NVIDIA's GPUs have")


def is_ampere_or_later(device: wt.Device) -> bool | wt.Skip:
    return device.capability >= 80 or wt.Skip("needs compute capability 8.0 or later")


def tile_count(g: wt.Values, c: wt.Values) -> int:
    return ceil_div(g.m, c.tile_m) * ceil_div(g.n, c.tile_n) * int(g.batch)


def tile_suits(g: wt.Values, c: wt.Values) -> bool | wt.Skip:
    """Whether a tile suits the output. Small tiles are for small outputs: split-K is the cheaper way to more blocks."""
    if c.tile_m >= 2 * max(g.m, 16) or c.tile_n >= 2 * max(g.n, 16):
        return wt.Skip("half of the tile or more would be empty")
    side = 128 if g.batch * g.m * g.n > 1 << 19 else 64
    return bool(2 * c.tile_m >= min(g.m, side) and 2 * c.tile_n >= min(g.n, side)) or wt.Skip("the tile is too small")


def split_suits(g: wt.Values, c: wt.Values, device: wt.Device, tiles: int, least_steps: int) -> bool | wt.Skip:
    """Whether split_k about fills the GPU. `least_steps` of k make a block worth starting, and are a tile at least."""
    blocks, most_splits = tiles * c.split_k, min(max(g.k // least_steps, 1), SPLITS[-1])
    if tiles >= 2**31:
        return wt.Skip("there would be 2^31 blocks or more")
    if c.split_k > most_splits:
        return wt.Skip("k is too short for so many parts")
    if c.split_k > 1 and blocks > 6 * device.units:
        return wt.Skip("fewer parts of k already fill the GPU")
    # A short product may be over before a second kernel could start.
    is_short = c.split_k == 1 and g.k <= 16 * least_steps
    return bool(2 * blocks > device.units or 2 * c.split_k > most_splits or is_short) or wt.Skip("most SMs would idle")


def workspace(g: wt.Values, c: wt.Values) -> int:
    return int(4 * c.split_k * g.batch * g.m * g.n) if c.split_k > 1 else 0


def launches(g: wt.Values, c: wt.Values, entry: str, tiles: int, threads: int, shared: int = 0) -> list[wt.Launch]:
    product = wt.Launch(grid=(tiles, c.split_k), block=threads, shared=shared, entry=entry)
    if c.split_k == 1:
        return [product]
    sharers = max(c.split_k // 8, 1)  # so that all of a thread's loads are under way at once
    outputs = ADDING_THREADS // sharers
    return [product, wt.Launch(ceil_div(g.batch * g.m * g.n, outputs), (outputs, sharers), entry="add_splits")]
