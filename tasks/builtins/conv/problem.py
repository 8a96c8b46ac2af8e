"""The inputs, the reference and the work."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import warptune as wt

from .geometry import COMPUTED, ITEM_BYTES, is_nhwc, out_size, tensor_shapes

# Images are taken a few at a time, so that no temporary has many more elements than this, or than one image needs.
REFERENCE_BLOCK = 1 << 22


def arguments(g: wt.Values, rng: np.random.Generator) -> dict[str, Any]:
    def centred(shape: tuple[int, ...]) -> Any:
        # Centred on zero, so that a dropped part of a long sum is not lost in its mean.
        values = rng.random(shape, np.float32)
        values -= 0.5
        return values.astype(g.dtype, copy=False)

    shapes = {
        name: (n, h, w, c) if is_nhwc(g, name) else (n, c, h, w) for name, (n, c, h, w) in tensor_shapes(g).items()
    }
    out = wt.Out(shapes.pop(COMPUTED[g.direction]), np.dtype(g.dtype))
    return {"out": out} | {name: centred(shape) for name, shape in shapes.items()}


def nchw_views(g: wt.Values, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """x, filters and y, one of which is `out`."""
    named = {COMPUTED[g.direction] if name == "out" else name: array for name, array in arrays.items()}
    return {name: array.transpose(0, 3, 1, 2) if is_nhwc(g, name) else array for name, array in named.items()}


def batches(g: wt.Values, block: int, per_image: int) -> list[slice]:
    """Splits the images into batches. `per_image` is the size of the largest temporary, other than x and y."""
    padded_size = g.c * (g.h + 2 * g.pad_h) * (g.w + 2 * g.pad_w)
    images = max(block // max(per_image, padded_size, math.prod(tensor_shapes(g)["y"][1:])), 1)
    return [slice(start, start + images) for start in range(0, g.n, images)]


def padded_zeros(g: wt.Values, like: Any, dtype: type[np.floating[Any]]) -> Any:
    return np.zeros_like(like, dtype, order="C", shape=(len(like), g.c, g.h + 2 * g.pad_h, g.w + 2 * g.pad_w))


def interior(g: wt.Values) -> tuple[slice, ...]:
    return np.s_[:, :, g.pad_h : g.pad_h + g.h, g.pad_w : g.pad_w + g.w]


def padded(g: wt.Values, images: Any, dtype: type[np.floating[Any]]) -> Any:
    if not g.pad_h and not g.pad_w:
        return images.astype(dtype, copy=False)
    whole = padded_zeros(g, images, dtype)
    whole[interior(g)] = images
    return whole


def windows(g: wt.Values, padded_images: Any) -> Iterator[Any]:
    """For each place in the filter, a view of the pixels that it meets."""
    for row, column in itertools.product(range(g.filter_h), range(g.filter_w)):
        corner = padded_images[:, :, row * g.dilation_h :: g.stride_h, column * g.dilation_w :: g.stride_w]
        yield corner[:, :, : out_size(g, "h"), : out_size(g, "w")]


def by_group(g: wt.Values, images: Any) -> Any:
    """Reshapes images to (images, groups, all else, pixels of y)."""
    return images.reshape(len(images), g.groups, -1, out_size(g, "h") * out_size(g, "w"))


def total(parts: Iterator[Any]) -> Any:
    whole = next(parts)
    for part in parts:
        whole += part
    return whole


def reference(g: wt.Values, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Sums in float64, one place in the filter at a time. Works on NumPy and on CuPy arrays."""
    out = np.empty_like(arrays["out"])
    tensors = nchw_views(g, {**arrays, "out": out})
    x, filters, y = tensors["x"], tensors["filters"], tensors["y"]
    by_place = filters.transpose(2, 3, 0, 1)
    taps = np.zeros_like(by_place, np.float64, order="C")
    if g.direction != "backward_weights":
        taps[...] = by_place
    taps = taps.reshape(-1, g.groups, g.k // g.groups, g.c // g.groups)
    for some in batches(g, REFERENCE_BLOCK, taps[0].size if g.direction == "backward_weights" else 0):
        if g.direction == "forward":
            pairs = zip(taps, windows(g, padded(g, x[some], np.float64)), strict=True)
            y[some] = total(tap @ by_group(g, window) for tap, window in pairs).reshape(y[some].shape)
            continue
        gradient = by_group(g, y[some].astype(np.float64, order="C"))
        if g.direction == "backward_data":
            sums = padded_zeros(g, x[some], np.float64)
            for tap, window in zip(taps, windows(g, sums), strict=True):
                window += (tap.swapaxes(1, 2) @ gradient).reshape(window.shape)
            x[some] = sums[interior(g)]
        else:
            for tap, window in zip(taps, windows(g, padded(g, x[some], np.float64)), strict=True):
                tap += (gradient @ by_group(g, window).swapaxes(2, 3)).sum(axis=0)
    if g.direction == "backward_weights":
        by_place[...] = taps.reshape(by_place.shape)
    return {"out": out}


def work(g: wt.Values) -> wt.Work:
    shapes = tensor_shapes(g)
    return wt.Work(
        flops=2 * math.prod(shapes["y"]) * math.prod(shapes["filters"][1:]),
        bytes=ITEM_BYTES[g.dtype] * sum(map(math.prod, shapes.values())),
    )
