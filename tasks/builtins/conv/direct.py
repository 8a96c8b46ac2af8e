"""The GPU solver for any geometry, which sums as the definition does."""

import math

import warptune as wt

from .geometry import ceil_div, defines, is_covered, out_shape, products


def sizes_fit(g: wt.Values) -> bool | wt.Skip:
    if g.k * (g.c // g.groups) * g.filter_h * g.filter_w >= 2**31 or math.prod(out_shape(g)) >= 2**37:
        return wt.Skip("needs under 2^31 weights and 2^37 outputs")
    return True


def valid(g: wt.Values, c: wt.Values) -> bool | wt.Skip:
    return c.chunk < 2 * products(g).channels or wt.Skip("the chunk would be half empty")


def launch(g: wt.Values, c: wt.Values) -> wt.Launch:
    chunks = g.groups * ceil_div(products(g).channels, c.chunk)
    items, channels, height, width = out_shape(g)
    if g.direction == "backward_weights":
        return wt.Launch(grid=chunks * channels * height * width, block=c.threads)
    return wt.Launch(grid=ceil_div(items * chunks * height * width, c.threads), block=c.threads)


solver = wt.Cuda(
    name="direct",
    source="direct.cu",
    entry="conv",
    applies=lambda g: is_covered(g) and sizes_fit(g),
    params={"threads": [128, 256], "chunk": [1, 4, 8]},
    valid=valid,
    defines=defines,
    launch=launch,
)
