"""A launch's tensors as plain data, and arrays with the same strides, sharing and alignment from that data."""

import ctypes
import io
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import ALIGNMENT, Array, Bytes, Layout
from warptune.tasks.arrays.tensors import is_tensor

MOST_SPANNED_BYTES = 16 << 30  # by the tensors of one launch
_EXACT_ELEMENTS = 1 << 16  # of a float tensor. tasks/runner/agreement.py assumes this number
_MASK_VALUES = 4  # a float tensor with no more distinct values is a mask
_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|float8_\w+")

Places = dict[str, dict[str, Any]]  # by argument: dtype, shape, strides, buffer and offset, in bytes


class NotRecordable(Exception):
    """A kernel or a launch cannot be recorded. The text is the reason."""


def save(tensors: Mapping[str, Any], is_on_host: bool) -> tuple[Places, dict[str, Array]]:
    """Where each tensor lies, and the bits of its values. Of a large float tensor, only the first are kept."""
    layouts = {name: _layout(name, tensor) for name, tensor in tensors.items()}
    if sum(map(_span, layouts.values())) > MOST_SPANNED_BYTES:
        raise NotRecordable(f"its tensors span over {MOST_SPANNED_BYTES >> 30} GiB")
    places: Places = {}
    values, buffer, origin, reach = {}, -1, 0, 0
    for name in sorted(tensors, key=lambda name: tensors[name].data_ptr()):
        tensor, layout = tensors[name], layouts[name]
        address = tensor.data_ptr()
        if address >= reach:
            buffer, origin = buffer + 1, address - address % ALIGNMENT
        reach = max(reach, address + _span(layout))
        place = {"dtype": dtype_name(tensor), "shape": layout.shape, "strides": layout.strides}
        places[name] = place | {"buffer": buffer, "offset": address - origin}
        bits = layout.on(_host_bytes(name, tensor, _span(layout), is_on_host))
        values[name] = _leading_part(bits) if "float" in dtype_name(tensor) else bits.flatten()
    return {name: places[name] for name in tensors}, values


def as_archive(values: Mapping[str, Array]) -> bytes:
    file = io.BytesIO()
    named: dict[str, Any] = {f"_{name}": bits for name, bits in values.items()}  # savez has parameters of its own
    np.savez_compressed(file, **named)
    return file.getvalue()


def layouts_of(places: Places) -> dict[str, Layout]:
    import ml_dtypes

    def layout(dtype: str, shape: list[int], strides: list[int], buffer: int, offset: int) -> Layout:
        if not _DTYPE.fullmatch(dtype):
            raise ValueError(f"there is no dtype {dtype!r}")
        return Layout(tuple(shape), tuple(strides), np.dtype(getattr(ml_dtypes, dtype, dtype)), offset, buffer)

    return {name: layout(**place) for name, place in places.items()}


def restore(layouts: Mapping[str, Layout], archive: bytes, rng: np.random.Generator) -> dict[str, Array]:
    """The arrays. The part of one that was kept is repeated, each time with a random factor."""
    sizes: dict[int, int] = {}
    for layout in layouts.values():
        sizes[layout.buffer] = max(sizes.get(layout.buffer, 0), layout.offset + _span(layout))
    buffers = {number: np.zeros(size, np.uint8) for number, size in sizes.items()}
    arrays = {name: layout.on(buffers[layout.buffer]) for name, layout in layouts.items()}
    with np.load(io.BytesIO(archive), allow_pickle=False) as stored:
        kept = {name: stored[f"_{name}"].view(array.dtype) for name, array in arrays.items()}
    for name in sorted(arrays, key=lambda name: kept[name].size == arrays[name].size):  # where they overlap, exact wins
        values, array = kept[name], arrays[name]
        if values.size < array.size:
            factors = rng.uniform(0.7, 1, (-(-array.size // values.size), 1)).astype(np.float32)
            with np.errstate(all="ignore"):
                wide = values.astype(np.float32) if values.itemsize < 4 else values
                values = (factors * wide).astype(array.dtype, copy=False).ravel()[: array.size]
        array[...] = values.reshape(array.shape)
    return arrays


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def _layout(name: str, tensor: Any) -> Layout:
    """A tensor as unsigned integers, from its own first byte."""
    if not _DTYPE.fullmatch(dtype_name(tensor)) or not hasattr(tensor, "shape"):
        raise NotRecordable(f"{name} is a {type(tensor).__name__} of {tensor.dtype}, which a recording cannot hold")
    shape, size = tuple(map(int, tensor.shape)), tensor.dtype.itemsize
    strides = tensor.stride() if hasattr(tensor, "stride") else [math.prod(shape[n + 1 :]) for n in range(len(shape))]
    if min(strides, default=0) < 0:
        raise NotRecordable(f"{name} has a negative stride")
    return Layout(shape, tuple(int(stride) * size for stride in strides), np.dtype(f"u{size}"))


def _span(layout: Layout) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    return reach + layout.dtype.itemsize if all(layout.shape) else 0


def _host_bytes(name: str, tensor: Any, size: int, is_on_host: bool) -> Bytes:
    if not size:
        return np.empty(0, np.uint8)
    if tensor.is_cpu if is_tensor(tensor) else is_on_host:
        return np.frombuffer(memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())), np.uint8)
    if not is_tensor(tensor):
        raise NotRecordable(f"{name} is a {type(tensor).__name__} on a GPU, where only PyTorch's tensors can be read")
    torch, start = sys.modules["torch"], tensor.storage_offset() * tensor.element_size()
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotRecordable("it was first launched during a CUDA graph's capture. Launch it once before that")
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    on_host: Bytes = storage[start : start + size].cpu().numpy()
    return on_host


def _leading_part(bits: Array) -> Array:
    """The first elements, in whole rows, which keeps such structure as running sums and triangles. A mask is whole."""
    if bits.size <= _EXACT_ELEMENTS:
        return bits.flatten()
    sample = bits.flat[np.random.default_rng(0).integers(bits.size, size=4096)]
    counts = np.unique(sample, return_counts=True)[1]
    is_constant = len(counts) == 1 and not (bits != sample[0]).any()
    if len(counts) <= _MASK_VALUES and not (is_constant and sample[0] == 0):
        return bits.flatten()
    rows = (math.prod(bits.shape[axis:]) for axis in range(bits.ndim + 1))
    row = next(size for size in rows if size <= _EXACT_ELEMENTS)
    part: Array = bits.flat[: row << (_EXACT_ELEMENTS // row).bit_length() - 1]
    return part if is_constant or part.any() else bits.flatten()
