"""The baseline: im2col, then cuBLAS on a GPU and NumPy's BLAS on a CPU. With PyTorch, a GPU uses cudnn.py."""

from typing import Any

import numpy as np

import warptune as wt
from warptune.tasks.builtins.torch_views import has_cuda_torch

from . import cudnn
from .geometry import is_covered, is_pointwise, out_size
from .problem import batches, by_group, interior, nchw_views, padded, padded_zeros, total, windows

CPU_BLOCK, GPU_BLOCK = 1 << 20, 1 << 27  # elements of one temporary: to stay in the cache, and to start few kernels


def convolve(g: wt.Values, c: wt.Values, **arrays: Any) -> None:
    """Copies the windows into columns, so that each group is one matrix product."""
    tensors = nchw_views(g, arrays)
    x, filters, y = tensors["x"], tensors["filters"], tensors["y"]
    block = CPU_BLOCK if isinstance(x, np.ndarray) else GPU_BLOCK
    columns_size = g.c * g.filter_h * g.filter_w * out_size(g, "h") * out_size(g, "w")
    if g.direction == "backward_weights":
        parts = (
            (by_group(g, as_float32(y[some])) @ to_columns(g, x[some]).swapaxes(2, 3)).sum(axis=0)
            for some in batches(g, block, max(columns_size, filters.size))
        )
        filters[...] = total(parts).reshape(filters.shape)
        return
    matrices = as_float32(filters).reshape(g.groups, g.k // g.groups, -1)
    for some in batches(g, block, columns_size):
        if g.direction == "forward":
            multiply_into(g, y[some], matrices, to_columns(g, x[some]))
        elif is_pointwise(g):
            multiply_into(g, x[some], matrices.swapaxes(1, 2), by_group(g, as_float32(y[some])))
        else:
            x[some] = from_columns(g, matrices.swapaxes(1, 2) @ by_group(g, as_float32(y[some])))


def as_float32(array: Any) -> Any:
    return array.astype(np.float32, copy=False)


def multiply_into(g: wt.Values, images: Any, matrices: Any, columns: Any) -> None:
    if images.flags.c_contiguous and images.dtype == np.float32:
        np.matmul(matrices, columns, out=by_group(g, images))
    else:
        images[...] = (matrices @ columns).reshape(images.shape)


def to_columns(g: wt.Values, images: Any) -> Any:
    views = list(windows(g, padded(g, images, np.float32)))
    return by_group(g, np.stack(views, axis=2) if len(views) > 1 else views[0])


def from_columns(g: wt.Values, columns: Any) -> Any:
    by_place = columns.reshape(len(columns), g.c, -1, out_size(g, "h"), out_size(g, "w"))
    sums = padded_zeros(g, columns, np.float32)
    for place, window in enumerate(windows(g, sums)):
        window += by_place[:, :, place]
    return sums[interior(g)]


solver = wt.Python(
    name="library", call=convolve, gpu_call=cudnn.convolve if has_cuda_torch() else None, applies=is_covered
)
