"""Views of OpenCL buffers, with the part of CuPy's interface that the shared code uses."""

import math
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np
import numpy.typing as npt


@dataclass(frozen=True, slots=True)
class Pointer:
    """A place in a buffer. OpenCL has no addresses, so `ptr` counts bytes from the buffer's start."""

    buffer: Any
    ptr: int = 0

    def __add__(self, offset: int) -> "Pointer":
        return Pointer(self.buffer, self.ptr + offset)


class BufferView:
    """An array in a buffer. Only a flat one can be sliced, and only a dense one seen in another dtype or shape."""

    __slots__ = ("data", "dtype", "shape", "strides")

    def __init__(
        self, shape: tuple[int, ...], dtype: npt.DTypeLike, data: Pointer, strides: tuple[int, ...] | None = None
    ) -> None:
        self.shape, self.dtype, self.data = tuple(shape), np.dtype(dtype), data
        self.strides = strides or tuple(accumulate(shape[::-1], mul, initial=self.dtype.itemsize))[-2::-1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> "BufferView":
        return BufferView(self.shape[::-1], self.dtype, self.data, self.strides[::-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, part: slice) -> "BufferView":
        start, stop, _ = part.indices(len(self))
        return BufferView((max(stop - start, 0),), self.dtype, self.data + start * self.itemsize)

    def view(self, dtype: npt.DTypeLike) -> "BufferView":
        return BufferView((self.nbytes // np.dtype(dtype).itemsize,), dtype, self.data)

    def reshape(self, shape: tuple[int, ...]) -> "BufferView":
        return BufferView(shape, self.dtype, self.data)

    def extent(self) -> tuple[int, int]:
        """Where its bytes start and end, counted from its first element."""
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(one, 0) for one in reaches), sum(max(one, 0) for one in reaches) + self.itemsize
        return (low, high) if self.size else (0, 0)
