"""What a geometry's fields mean: its tensors, and whether it can be computed."""

import itertools
import math
from typing import NamedTuple

import warptune as wt

COMPUTED = {"forward": "y", "backward_data": "x", "backward_weights": "filters"}
TENSORS = ("x", "filters", "y")
PLAIN_LAYOUTS = (
    *("NCHW", "NHWC"),
    *("-".join(three) for three in itertools.product(("NCHW", "NHWC"), repeat=3) if len(set(three)) > 1),
)
# All that logs may name, so that their geometries can be listed.
LAYOUTS = (*PLAIN_LAYOUTS[:2], "CHWN", "NCHWc", "CHWNc", "NCHWc-CHWNc-NCHWc", *PLAIN_LAYOUTS[2:])
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "float8_e4m3fnuz": 1, "float8_e5m2fnuz": 1}
SIZE_BITS = 28  # of one field, so that a few of them add up within an int


class Products(NamedTuple):
    """A convolution as `batch` matrix products of at most rows x channels x depth. See product.h."""

    batch: int
    rows: int
    channels: int
    depth: int


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def reach(g: wt.Values, axis: str) -> int:
    return int(g[f"dilation_{axis}"] * (g[f"filter_{axis}"] - 1) + 1)


def out_size(g: wt.Values, axis: str) -> int:
    """The size of y along an axis: zero if the filter does not fit."""
    return int(max((g[axis] + 2 * g[f"pad_{axis}"] - reach(g, axis)) // g[f"stride_{axis}"] + 1, 0))


def tap_step(g: wt.Values, axis: str) -> int:
    """How far apart the places in the filter are that meet the same pixel of x."""
    return int(g[f"stride_{axis}"] // math.gcd(g[f"stride_{axis}"], g[f"dilation_{axis}"]))


def tensor_shapes(g: wt.Values) -> dict[str, tuple[int, int, int, int]]:
    """The shapes of x, filters and y, in NCHW order."""
    return {
        "x": (g.n, g.c, g.h, g.w),
        "filters": (g.k, g.c // g.groups, g.filter_h, g.filter_w),
        "y": (g.n, g.k, out_size(g, "h"), out_size(g, "w")),
    }


def out_shape(g: wt.Values) -> tuple[int, int, int, int]:
    return tensor_shapes(g)[COMPUTED[g.direction]]


def is_nhwc(g: wt.Values, tensor: str) -> bool:
    layouts = g.layout.split("-")
    return bool(layouts[TENSORS.index(tensor) % len(layouts)] == "NHWC")


def is_pointwise(g: wt.Values) -> bool:
    return bool(g.filter_h == g.filter_w == g.stride_h == g.stride_w == 1 and g.pad_h == g.pad_w == 0)


def products(g: wt.Values) -> Products:
    pixels, taps = g.n * out_size(g, "h") * out_size(g, "w"), g.c // g.groups * g.filter_h * g.filter_w
    if g.direction == "forward":
        return Products(g.groups, pixels, g.k // g.groups, taps)
    if g.direction == "backward_weights":
        return Products(g.groups, taps, g.k // g.groups, pixels)
    return Products(
        batch=g.groups * min(g.stride_h, g.h) * min(g.stride_w, g.w),
        rows=g.n * ceil_div(g.h, g.stride_h) * ceil_div(g.w, g.stride_w),
        channels=g.c // g.groups,
        depth=g.k // g.groups * ceil_div(g.filter_h, tap_step(g, "h")) * ceil_div(g.filter_w, tap_step(g, "w")),
    )


def is_covered(g: wt.Values) -> bool | wt.Skip:
    """What every solver asks of a geometry."""
    if g.c % g.groups or g.k % g.groups:
        return wt.Skip("the groups must divide both c and k")
    if min(out_size(g, "h"), out_size(g, "w")) < 1:
        return wt.Skip("the dilated filter is larger than the padded image")
    if g.dtype not in ("float32", "float16"):
        return wt.Skip(f"needs float32 or float16, not {g.dtype}")
    if g.layout not in PLAIN_LAYOUTS:
        return wt.Skip(f"needs NCHW or NHWC, not {g.layout}")
    sizes = [value for value in vars(g).values() if isinstance(value, int)]
    return bool(max(sizes) < 2**SIZE_BITS) or wt.Skip(f"needs every size below 2^{SIZE_BITS}")


def is_small(g: wt.Values) -> bool | wt.Skip:
    """Whether 32-bit offsets will do."""
    return max(map(math.prod, tensor_shapes(g).values())) < 2**31 or wt.Skip("needs tensors of under 2^31 elements")


def is_depthwise(g: wt.Values) -> bool | wt.Skip:
    return g.groups == g.c == g.k > 1 or wt.Skip("needs groups = c = k, of 2 or more")


def has_matrices(g: wt.Values) -> bool | wt.Skip:
    return not is_depthwise(g) or wt.Skip("needs more than one channel in a group")


def defines(g: wt.Values) -> dict[str, int | str]:
    """The whole geometry, for tensors.h."""
    macros = {"BATCH": g.n, "IN_C": g.c, "OUT_C": g.k, "GROUPS": g.groups, "IS_HALF": g.dtype == "float16"}
    for axis in "hw":
        sizes = {name: g[f"{name}_{axis}"] for name in ("filter", "pad", "stride", "dilation")}
        sizes |= {"in": g[axis], "out": out_size(g, axis), "tap_step": tap_step(g, axis)}
        macros |= {f"{name}_{axis}".upper(): size for name, size in sizes.items()}
    return {
        **macros,
        **{f"{tensor.upper()}_IS_NHWC": is_nhwc(g, tensor) for tensor in TENSORS},
        "COMPUTED": f"TENSOR_{COMPUTED[g.direction].upper()}",
        "INDEX": "unsigned" if is_small(g) else "unsigned long long",
    }
