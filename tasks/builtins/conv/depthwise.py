"""The solvers for one filter to each channel, on a GPU and on one core."""

import warptune as wt

from .geometry import ceil_div, defines, is_covered, is_depthwise, is_nhwc, is_small, out_shape, out_size, reach
from .splits import splits, splits_anew, with_splits

DEFAULT = {"threads": 128, "rows": 1, "blocks_per_sm": 8}
STATIC_SHARED_BYTES = 48 * 1024
WIDEST_VECTOR_BYTES = 64  # of a CPU


def unrolls(g: wt.Values) -> bool | wt.Skip:
    if g.filter_h * g.filter_w > 81 or reach(g, "h") > 81 or g.stride_h > 4:
        return wt.Skip("is unrolled for at most 81 weights, over 81 rows, with stride_h up to 4")
    return True


def first_kernel(g: wt.Values, c: wt.Values, device: wt.Device) -> wt.Launch:
    if g.direction == "backward_weights":
        lanes = 32 if is_nhwc(g, "x") else 1
        blocks, steps = ceil_div(g.c, lanes), g.n * out_size(g, "h") * out_size(g, "w") * lanes // c.threads
        return wt.Launch((blocks, splits(g, blocks, steps, c.blocks_per_sm * device.units)), c.threads, entry="conv")
    images, channels, height, width = out_shape(g)
    strips = ceil_div(height, c.rows if g.direction == "forward" else c.rows * g.stride_h)
    return wt.Launch(ceil_div(images * channels * strips * width, c.threads), c.threads, entry="conv")


def valid(g: wt.Values, c: wt.Values, device: wt.Device) -> bool | wt.Skip:
    if c == DEFAULT:
        return True
    if g.direction != "backward_weights":
        if c.rows >= 2 * out_size(g, "h"):
            return wt.Skip("the strip would be half empty")
    elif c.rows > 1:
        return wt.Skip("backward_weights has no strips")
    elif is_nhwc(g, "x") and 4 * c.threads * g.filter_h * g.filter_w > STATIC_SHARED_BYTES:
        return wt.Skip("needs too much shared memory")
    return splits_anew(first_kernel, g, c, device, least=8)


def cpu_workspace(g: wt.Values, c: wt.Values) -> int:
    return int(WIDEST_VECTOR_BYTES * (2 * g.filter_h * g.filter_w + (g.h + 2 * g.pad_h) * (g.w + 2 * g.pad_w)))


solver = wt.Cuda(
    name="depthwise",
    source="depthwise.cu",
    applies=lambda g: is_covered(g) and is_depthwise(g) and unrolls(g) and is_small(g),
    params={"threads": [64, 128, 256], "rows": [1, 2, 4, 7, 8], "blocks_per_sm": [8, 32]},
    default=DEFAULT,
    valid=valid,
    defines=defines,
    **with_splits(first_kernel),
)
cpu_solver = wt.C(
    name="depthwise_cpu",
    source="depthwise.c",
    entry="conv",
    flags=["-O2"],  # it is vectorised by hand, and -O3 only takes longer to compile
    applies=lambda g: is_covered(g) and is_depthwise(g),
    defines=defines,
    workspace=cpu_workspace,
)
