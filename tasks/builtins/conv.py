"""2-D convolution of images x[n,c,h,w] with filters[k,c/groups,filter_h,filter_w], giving y[n,k,out_h,out_w].

The fields describe the forward problem, whatever the direction. Each direction computes one tensor, `out`, from the
other two: y, the gradient of x, or the gradient of the filters. Backwards, `y` is the gradient of the output.

In NHWC all three tensors have their second axis last. As in every deep-learning library, filters are not flipped.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import warptune as wt

COMPUTED = {"forward": "y", "backward_data": "x", "backward_weights": "filters"}
# All that logs may name, so that their geometries can be listed. A triple gives x's, the filters' and y's.
LAYOUTS = (
    *("NCHW", "NHWC", "CHWN", "NCHWc", "CHWNc", "NCHWc-CHWNc-NCHWc"),
    *("-".join(three) for three in itertools.product(("NCHW", "NHWC"), repeat=3) if len(set(three)) > 1),
)
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "float8_e4m3fnuz": 1, "float8_e5m2fnuz": 1}


def out_size(g: wt.Values, axis: str) -> int:
    reach = g[f"dilation_{axis}"] * (g[f"filter_{axis}"] - 1) + 1
    return int((g[axis] + 2 * g[f"pad_{axis}"] - reach) // g[f"stride_{axis}"] + 1)


def tensor_shapes(g: wt.Values) -> dict[str, tuple[int, ...]]:
    """In NCHW order."""
    return {
        "x": (g.n, g.c, g.h, g.w),
        "filters": (g.k, g.c // g.groups, g.filter_h, g.filter_w),
        "y": (g.n, g.k, out_size(g, "h"), out_size(g, "w")),
    }


def arguments(g: wt.Values, rng: np.random.Generator) -> dict[str, Any]:
    order = (0, 2, 3, 1) if g.layout == "NHWC" else (0, 1, 2, 3)
    shapes = {name: tuple(shape[axis] for axis in order) for name, shape in tensor_shapes(g).items()}
    out = wt.Out(shapes.pop(COMPUTED[g.direction]), np.dtype(g.dtype))
    return {"out": out} | {
        name: (rng.random(shape, np.float32) - 0.5).astype(g.dtype) for name, shape in shapes.items()
    }


def as_nchw(g: wt.Values, array: Any) -> Any:
    return array.transpose(0, 3, 1, 2) if g.layout == "NHWC" else array


def padded(g: wt.Values, images: Any) -> Any:
    return np.pad(images, [(0, 0), (0, 0), (g.pad_h, g.pad_h), (g.pad_w, g.pad_w)])


def unpadded(g: wt.Values, images: Any) -> Any:
    return images[..., g.pad_h : g.pad_h + g.h, g.pad_w : g.pad_w + g.w]


def taps(g: wt.Values) -> Iterator[tuple[int, int, slice, slice]]:
    """Each place in the filter, and the rows and columns of the padded image that it meets."""
    for row, column in itertools.product(range(g.filter_h), range(g.filter_w)):
        top, left = row * g.dilation_h, column * g.dilation_w
        rows = slice(top, top + (out_size(g, "h") - 1) * g.stride_h + 1, g.stride_h)
        yield row, column, rows, slice(left, left + (out_size(g, "w") - 1) * g.stride_w + 1, g.stride_w)


def reference(g: wt.Values, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Sums in float64, one place in the filter at a time."""
    computed = COMPUTED[g.direction]
    tensors = {
        name: np.zeros(shape) if name == computed else as_nchw(g, arrays[name]).astype(np.float64, order="C")
        for name, shape in tensor_shapes(g).items()
    }
    tensors["x"] = padded(g, tensors["x"])
    x, y = (tensors[name].reshape(g.n, g.groups, -1, *tensors[name].shape[2:]) for name in ("x", "y"))
    filters = tensors["filters"].reshape(g.groups, -1, *tensors["filters"].shape[1:])
    for row, column, rows, columns in taps(g):
        window, tap = x[..., rows, columns], filters[..., row, column]
        if computed == "y":
            y += np.einsum("gkc,ngchw->ngkhw", tap, window, optimize=True)
        elif computed == "x":
            window += np.einsum("gkc,ngkhw->ngchw", tap, y, optimize=True)
        else:
            tap += np.einsum("ngkhw,ngchw->gkc", y, window, optimize=True)
    out = unpadded(g, tensors["x"]) if computed == "x" else tensors[computed]
    return {"out": (out.transpose(0, 2, 3, 1) if g.layout == "NHWC" else out).astype(g.dtype, order="C")}


def work(g: wt.Values) -> wt.Work:
    shapes = tensor_shapes(g)
    return wt.Work(
        flops=2 * math.prod(shapes["y"]) * math.prod(shapes["filters"][1:]),
        bytes=ITEM_BYTES[g.dtype] * sum(map(math.prod, shapes.values())),
    )


def im2col_applies(g: wt.Values) -> bool:
    is_convolution = g.c % g.groups == g.k % g.groups == 0 and min(out_size(g, "h"), out_size(g, "w")) >= 1
    return bool(is_convolution and g.dtype in ("float32", "float16") and g.layout in ("NCHW", "NHWC"))


def im2col(g: wt.Values, c: wt.Values, out: Any, **given: Any) -> None:
    """Copies the windows of a few images at a time into columns, so that each group is one matrix product."""
    out, places = as_nchw(g, out), out_size(g, "h") * out_size(g, "w")
    tensors = {name: as_nchw(g, array).astype(np.float32, copy=False) for name, array in given.items()}
    per_group = (g.groups, g.k // g.groups, -1)
    total = np.zeros(out.shape, np.float32).reshape(per_group) if g.direction == "backward_weights" else None
    for start in range(0, g.n, c.images):
        some = slice(start, start + c.images)
        if g.direction == "forward":
            product = tensors["filters"].reshape(per_group) @ to_columns(g, tensors["x"][some])
            out[some] = product.reshape(out[some].shape)
            continue
        y = tensors["y"][some].reshape(-1, g.groups, g.k // g.groups, places)
        if total is None:
            out[some] = from_columns(g, tensors["filters"].reshape(per_group).swapaxes(1, 2) @ y)
        else:
            total += (y @ to_columns(g, tensors["x"][some]).swapaxes(2, 3)).sum(axis=0)
    if total is not None:
        out[...] = total.reshape(out.shape)


def to_columns(g: wt.Values, images: Any) -> Any:
    """Of the shape (images, groups, a filter's values, places in the output)."""
    images = padded(g, images)
    windows = np.stack([images[..., rows, columns] for _, _, rows, columns in taps(g)], axis=2)
    return windows.reshape(len(images), g.groups, -1, out_size(g, "h") * out_size(g, "w"))


def from_columns(g: wt.Values, columns: Any) -> Any:
    windows = columns.reshape(-1, g.c, g.filter_h, g.filter_w, out_size(g, "h"), out_size(g, "w"))
    images = np.zeros((len(windows), g.c, g.h + 2 * g.pad_h, g.w + 2 * g.pad_w), np.float32)
    for row, column, rows, across in taps(g):
        images[..., rows, across] += windows[:, :, row, column]
    return unpadded(g, images)


conv = wt.Operation(
    name="conv",
    fields={
        **dict.fromkeys(("n", "c", "h", "w", "k", "filter_h", "filter_w"), wt.Field(int, minimum=1)),
        **dict.fromkeys(("pad_h", "pad_w"), wt.Field(int, default=0, minimum=0)),
        **dict.fromkeys(
            ("stride_h", "stride_w", "dilation_h", "dilation_w", "groups"), wt.Field(int, default=1, minimum=1)
        ),
        "direction": wt.Field(str, default="forward", choices=tuple(COMPUTED)),
        "layout": wt.Field(str, default="NCHW", choices=LAYOUTS),
        "dtype": wt.Field(str, default="float32", choices=tuple(ITEM_BYTES)),
    },
    arguments=arguments,
    reference=reference,
    work=work,
    shapes=[  # from ResNet-50
        {"n": 8, "c": 64, "h": 56, "w": 56, "k": 256, "filter_h": 1, "filter_w": 1},
        {"n": 8, "c": 128, "h": 28, "w": 28, "k": 128, "filter_h": 3, "filter_w": 3, "pad_h": 1, "pad_w": 1},
        {"n": 8, "c": 512, "h": 7, "w": 7, "k": 512, "filter_h": 3, "filter_w": 3, "pad_h": 1, "pad_w": 1},
    ],
    solvers=[
        wt.Python(
            name="im2col",
            call=im2col,
            device="cpu",
            applies=im2col_applies,
            params={"images": [1, 2, 4, 8]},
            valid=lambda g, c: c.images <= g.n,
        )
    ],
)
