"""The shapes, dtypes and orders of a geometry's arguments, learnt with a generator whose arrays take no memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import ALIGNMENT
from warptune.tasks.arrays.tensors import as_dtype, is_tensor
from warptune.tasks.core.dtypes import is_array
from warptune.tasks.core.values import Values
from warptune.tasks.spec.dataset import Dataset
from warptune.tasks.spec.operation import Operation, Out

_ELEMENTWISE_DRAWS = ("random", "standard_normal", "normal", "uniform", "integers", "exponential", "lognormal")
_SIZE_POSITIONS = dict(zip(_ELEMENTWISE_DRAWS, (0, 0, 2, 2, 2, 1, 2), strict=True))


@dataclass(frozen=True, slots=True)
class ArraySpec:
    """An array argument, without its values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool = False
    is_output: bool = False
    strides: tuple[int, ...] | None = None  # in bytes, of a view that keeps them
    offset: int = 0  # bytes by which its address passes a multiple of ALIGNMENT


Specs = dict[str, ArraySpec | np.generic | None]


def array_specs(arguments: Mapping[str, Any]) -> Specs:
    """Dense arguments with an `ArraySpec` in place of each array."""
    return {name: _array_spec(value) if is_array(value) else value for name, value in arguments.items()}


def dataset_specs(dataset: Dataset) -> Specs:
    """A dataset's `array_specs`, with the strides and offsets of its views."""
    return array_specs(dataset.arguments) | {
        name: replace(_array_spec(dataset.arguments[name]), strides=layout.strides, offset=layout.offset % ALIGNMENT)
        for name, layout in dataset.layouts.items()
    }


def infer_array_specs(operation: Operation, g: Values) -> Specs | None:
    """A geometry's `dataset_specs`, or None if more than the arrays' values may depend on random numbers."""
    try:
        given = operation.arguments(g, FakeGenerator())
        return None if any(_needs_dataset(operation, value) for value in given.values()) else array_specs(given)
    except (NeedsValues, Exception, SystemExit):  # a fault of the spec shows again with a real generator
        return None


def _needs_dataset(operation: Operation, value: object) -> bool:
    """Whether it may be a view that keeps its strides, or come from PyTorch's generator."""
    if isinstance(value, Out):
        return value.dtype is ...
    return is_tensor(value) or (operation.keep_strides and isinstance(value, np.ndarray) and value.base is not None)


def _array_spec(array: Any) -> ArraySpec:
    if isinstance(array, Out):
        return ArraySpec(np.broadcast_shapes(array.shape), as_dtype(array.dtype), is_output=True)
    flags = (array.sample if isinstance(array, FakeArray) else array).flags
    return ArraySpec(array.shape, array.dtype, flags.f_contiguous and not flags.c_contiguous)


class NeedsValues(BaseException):
    """A spec read a `FakeArray`'s values. It is no Exception, so that the spec's own handlers let it through."""


def _refuse(*_: object, **__: object) -> Any:
    raise NeedsValues


class FakeArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array with no values. NumPy works out its dtype and order on `sample`, of at most two elements an axis."""

    def __init__(self, shape: tuple[int, ...], sample: Any) -> None:
        self.shape, self.sample, self.dtype = shape, sample, sample.dtype

    @property
    def T(self) -> "FakeArray":
        return FakeArray(self.shape[::-1], self.sample.T)

    def astype(self, *arguments: Any, **options: Any) -> "FakeArray":
        return FakeArray(self.shape, self.sample.astype(*arguments, **options))

    def copy(self, *arguments: Any, **options: Any) -> "FakeArray":
        return FakeArray(self.shape, self.sample.copy(*arguments, **options))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))[:1]
        is_known = all(isinstance(one, FakeArray) or np.isscalar(one) for one in inputs)
        if method != "__call__" or ufunc.signature or ufunc.nout > 1 or options or not is_known:
            raise NeedsValues
        if out is not None:
            return out if isinstance(out, FakeArray) else _refuse()
        shape = np.broadcast_shapes(*(one.shape for one in inputs if isinstance(one, FakeArray)))
        with np.errstate(all="ignore"):
            return FakeArray(shape, ufunc(*(one.sample if isinstance(one, FakeArray) else one for one in inputs)))

    __getattr__ = __array__ = __array_function__ = __getitem__ = __iter__ = __bool__ = _refuse


class FakeGenerator:
    """Stands in for NumPy's generator, and draws `FakeArray`s."""

    def __getattr__(self, name: str) -> Callable[..., FakeArray]:
        return partial(_draw, name) if name in _SIZE_POSITIONS else _refuse()


def _draw(name: str, *arguments: Any, size: Any = None, **options: Any) -> FakeArray:
    position = _SIZE_POSITIONS[name]
    size = arguments[position] if len(arguments) > position else size
    shape = () if size is None else np.broadcast_shapes(size)
    if not shape or "out" in options:
        raise NeedsValues
    draw, small = getattr(np.random.default_rng(0), name), tuple(min(length, 2) for length in shape)
    if len(arguments) > position:
        return FakeArray(shape, draw(*arguments[:position], small, *arguments[position + 1 :], **options))
    return FakeArray(shape, draw(*arguments, size=small, **options))
