"""Where an array's elements lie in flat bytes, so that views keep their places on any device."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from warptune.tasks.core.dtypes import limits_of, number_kind

Array = npt.NDArray[Any]
Bytes = npt.NDArray[np.uint8]

ALIGNMENT = 256  # bytes, of every buffer on a device
_PERIOD = 4099  # values after which a guard pattern repeats. A prime, so that no row is like the next


@dataclass(frozen=True, slots=True)
class Layout:
    """A view of flat bytes. `offset` and `strides` count bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int = 0
    buffer: int = 0  # which of a dataset's

    @staticmethod
    def of(array: Array) -> "Layout":
        return Layout(array.shape, array.strides, array.dtype)

    def on(self, data: Any) -> Any:
        """The view of a NumPy or CuPy array of bytes."""
        if isinstance(data, np.ndarray):
            return np.ndarray(self.shape, self.dtype, data, self.offset, self.strides)
        return type(data)(self.shape, self.dtype, data.data + self.offset, self.strides)

    def raw(self) -> "Layout":
        """The same elements as plain bits, so that copies and comparisons miss no padding and no NaN."""
        size = self.dtype.itemsize
        return replace(self, dtype=np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"))

    def offset_of(self, element: int) -> int:
        """Where an element starts, given its number in C order."""
        index = np.unravel_index(element, self.shape)
        return self.offset + sum(int(at) * stride for at, stride in zip(index, self.strides, strict=True))


def shaped(data: Any, like: Any) -> Any:
    """Flat bytes, seen with the dtype, shape and order of `like`."""
    typed = data.view(like.dtype)
    return (
        typed.reshape(like.shape[::-1]).T
        if isinstance(like, np.ndarray) and np.isfortran(like)
        else typed.reshape(like.shape)
    )


def address_of(array: Any) -> int:
    """Where a NumPy or CuPy array starts."""
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def guard_pattern(dtype: np.dtype[Any], seed: int, size: int) -> Bytes:
    """Bytes of ordinary numbers, since `y[n] += x[n]` would leave a NaN as it was, and a zero might be written."""
    rng = np.random.default_rng(seed)
    if number_kind(dtype) in "fc" and (real := limits_of(dtype).dtype).itemsize in (2, 4, 8):
        return np.resize(rng.uniform(1.1, 1.9, _PERIOD).astype(real).view(np.uint8), size)
    return np.resize(rng.integers(1, 255, _PERIOD, dtype=np.uint8), size)


def into_buffers(
    arrays: Mapping[str, Array], always: Container[str] = ()
) -> tuple[tuple[Bytes, ...], dict[str, Layout]]:
    """Copies views into new buffers, with the same strides, sharing and alignment, and guard values in the gaps.

    An array that is dense, aligned and alone in its allocation needs none of this, and is left out unless
    `always` names it.
    """
    buffers: list[Bytes] = []
    layouts: dict[str, Layout] = {}
    for origin, names in _by_allocation(arrays):
        first = arrays[names[0]]
        starts, ends = zip(*(_byte_bounds(arrays[name]) for name in names), strict=True)
        start = min(starts) - (min(starts) - origin) % ALIGNMENT
        if len(names) == 1 and first.flags.forc and start == address_of(first) and names[0] not in always:
            continue
        buffer = guard_pattern(first.dtype, len(arrays) + len(buffers), max(ends) - start)
        for name in names:
            array = arrays[name]
            layouts[name] = replace(Layout.of(array), offset=address_of(array) - start, buffer=len(buffers))
            raw = layouts[name].raw()
            raw.on(buffer)[...] = array.view(raw.dtype)
        buffers.append(buffer)
    return tuple(buffers), layouts


def _by_allocation(arrays: Mapping[str, Array]) -> list[tuple[int, list[str]]]:
    """Each allocation's address, and its views. Offsets count from there, since the address itself is chance."""
    groups: list[tuple[int, list[str]]] = []
    reach = 0
    for (start, end), name in sorted((_byte_bounds(_owner(one)), name) for name, one in arrays.items() if one.size):
        if start >= reach:
            groups.append((start, []))
        groups[-1][1].append(name)
        reach = max(reach, end)
    order = list(arrays).index
    return sorted(((start, sorted(names, key=order)) for start, names in groups), key=lambda one: order(one[1][0]))


def _byte_bounds(array: Array) -> tuple[int, int]:
    """The first address of its elements and the one past them. NumPy 1 and 2 share no name for this."""
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    start = address_of(array) + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _owner(array: Array) -> Array:
    owner, link = array, array.base
    while link is not None:  # `as_strided` puts an object that is no array into the chain
        owner, link = link if isinstance(link, np.ndarray) else owner, getattr(link, "base", None)
    return owner
