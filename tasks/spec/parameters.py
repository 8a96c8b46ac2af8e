"""What a kernel's arguments must be for one geometry, learnt from the spec's `arguments` without keeping any."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import ALIGNMENT
from warptune.tasks.core.dtypes import is_struct, kind_of
from warptune.tasks.core.errors import WarptuneError
from warptune.tasks.core.values import Values
from warptune.tasks.spec.dataset import make_dataset
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.shape_inference import ArraySpec, Specs, dataset_specs, infer_array_specs

_MOST_SEEDS = 8
_SEEDS_BYTES = 16 << 20  # past this, two seeds must do
_SMALL_FIELD = 16
_NUMBERS = {"b": "bi", "i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}  # the kinds that each kind accepts
_KINDS = {bool: "b", int: "i", float: "f", complex: "c"}


class ArgumentError(WarptuneError):
    """A callable kernel was given arguments that it cannot run on."""


@dataclass(frozen=True, slots=True)
class ScalarParameter:
    """A number, a struct or a None that a callable kernel takes."""

    name: str
    dtype: np.dtype[Any]
    value: Any = field(hash=False)  # as `arguments` gave it. A struct has no hash
    fixed: int | None = None  # its value, if it is a size or a flag that follows from the geometry

    def convert(self, given: Any) -> Any:
        if type(given) is int and given == self.fixed:
            return self.value
        if self.value is None:
            if given is not None:
                raise ArgumentError(f"{self.name} was tuned as None, and is given {describe(given)}.")
            return None
        if is_struct(self.value):
            return self._struct(given)
        kind = _KINDS.get(type(given)) or (kind_of(given.dtype) if isinstance(given, np.generic) else "?")
        if kind not in _NUMBERS[kind_of(self.dtype)]:
            raise ArgumentError(f"{self.name} must be a number that {self.dtype} can hold, not {describe(given)}.")
        if self.fixed is not None:
            if int(given) != self.fixed:
                raise ArgumentError(f"{self.name} is {self.value} for this geometry, not {given}.")
            return self.value
        try:
            converted = self.dtype.type(given)
        except OverflowError:
            converted = None
        if converted is None or (self.dtype.kind in "biu" and int(converted) != given):
            raise ArgumentError(f"{self.name} is {self.dtype}, which cannot hold {given}.")
        return converted

    def _struct(self, given: Any) -> Any:
        if isinstance(given, tuple) or (is_struct(given) and given.dtype == self.dtype):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                return np.array(given, self.dtype)[()]
        raise ArgumentError(f"{self.name} must be one record of {self.dtype}, or a tuple of its fields.")


@dataclass(frozen=True, slots=True)
class ArrayParameter:
    """An array that a callable kernel takes."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None  # None if it depends on the data
    is_fortran: bool
    is_output: bool
    strides: tuple[int, ...] | None = None  # in bytes, of a view that keeps them
    alignment: int = ALIGNMENT  # of its address when it was tuned

    def fit(self, array: Any) -> Any:
        """A view of a NumPy or CuPy array, in the spec's shape. It may be flat, or differ in axes of length 1."""
        if array.dtype != self.dtype:
            raise ArgumentError(f"{self.name} must be {self.dtype}, not {array.dtype}.")
        if self.strides is not None:
            return self._fit_view(array, self.strides)
        if not (array.flags.f_contiguous if self.is_fortran else array.flags.c_contiguous):
            order = "Fortran (column-major)" if self.is_fortran else "C (row-major)"
            raise ArgumentError(f"{self.name} must be contiguous in {order} order. Pass a copy that is.")
        if array.shape == self.shape or self.shape is None:
            return array
        if _squeezed(array.shape) != _squeezed(self.shape) and array.shape != (math.prod(self.shape),):
            raise ArgumentError(f"{self.name} must have the shape {self.shape}, not {array.shape}.")
        return array.T.reshape(self.shape[::-1]).T if self.is_fortran else array.reshape(self.shape)

    def _fit_view(self, array: Any, strides: tuple[int, ...]) -> Any:
        if self.shape not in (None, array.shape):
            raise ArgumentError(f"{self.name} must have the shape {self.shape}, not {array.shape}.")
        axes = zip(array.shape, array.strides, strides, strict=False)
        if self.shape is not None and any(length > 1 and given != wanted for length, given, wanted in axes):
            raise ArgumentError(f"{self.name} was tuned with strides of {strides} bytes, not {array.strides}.")
        return array


Parameter = ScalarParameter | ArrayParameter


def describe(given: object) -> str:
    kind = type(given)
    return repr(given) if kind in _KINDS or given is None else f"a {kind.__module__}.{kind.__qualname__}"


@lru_cache(1024)
def parameters_of(operation: Operation, g: Values) -> tuple[Parameter, ...]:
    parameters, *others = _variants(operation, g)
    varying = {name for name, one in parameters.items() if any(_differ(other.get(name), one) for other in others)}
    whole = {
        name: one.value
        for name, one in parameters.items()
        if isinstance(one, ScalarParameter) and one.dtype.kind in "biu" and name not in varying
    }
    fixed = _following_geometry(operation, g, whole)
    return tuple(
        replace(one, fixed=int(one.value) if name in fixed else None)
        if isinstance(one, ScalarParameter)
        else replace(one, shape=None if name in varying else one.shape)
        for name, one in parameters.items()
    )


@lru_cache(1024)
def written_by(operation: Operation, g: Values) -> frozenset[str]:
    """The arguments that a kernel writes. Only the reference knows, so it is run, on a small geometry if it can be."""
    with contextlib.suppress(WarptuneError):
        return frozenset(make_dataset(operation, _resized(operation, g, _SMALL_FIELD), 0).expected)
    return frozenset(make_dataset(operation, g, 0).expected)


def _differ(first: Parameter | None, second: Parameter) -> bool:
    is_record = isinstance(second, ScalarParameter) and is_struct(second.value)  # NumPy compares few of those
    return is_record or first != second


def _following_geometry(operation: Operation, g: Values, whole: Mapping[str, Any]) -> set[str]:
    """The scalars that are fields, or that change with them. Others, such as a shift or a seed, are the caller's."""
    fixed = {name for name, value in whole.items() if name in g and g[name] == value}
    if unknown := whole.keys() - fixed:
        with contextlib.suppress(WarptuneError):
            other = next(_variants(operation, _resized(operation, g, None)))
            fixed |= {name for name in unknown if getattr(other.get(name), "value", whole[name]) != whole[name]}
    return fixed


def _resized(operation: Operation, g: Values, most: int | None) -> Values:
    """A geometry with each size cut to `most`, or else halved."""
    sizes = {
        name: int(max(min(g[name], most) if most else g[name] // 2 or g[name] + 1, one.minimum or 0))
        for name, one in operation.fields.items()
        if one.type is int and one.choices is None
    }
    return Values({name: sizes.get(name, g[name]) for name in g})


def _variants(operation: Operation, g: Values) -> Iterator[dict[str, Parameter]]:
    """Yields the parameters: once if nothing depends on random values, and otherwise for each of a few seeds."""
    if specs := infer_array_specs(operation, g):
        yield as_parameters(specs)
        return
    for seed in range(_MOST_SEEDS):
        dataset = make_dataset(operation, g, seed, with_reference=False)
        yield as_parameters(dataset_specs(dataset))
        if seed and seed * dataset.footprint > _SEEDS_BYTES:
            return


def as_parameters(specs: Specs) -> dict[str, Parameter]:
    return {
        name: ArrayParameter(
            name, one.dtype, one.shape, one.is_fortran, one.is_output, one.strides, math.gcd(one.offset, ALIGNMENT)
        )
        if isinstance(one, ArraySpec)
        else ScalarParameter(name, np.asarray(one).dtype, one)
        for name, one in specs.items()
    }


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
