"""Checks a spec's arguments, and converts them to a dataset's form and back."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import Array, into_buffers
from warptune.tasks.arrays.tensors import as_dtype, as_numpy, as_tensors, is_tensor
from warptune.tasks.core.dtypes import alignment_of, is_number, is_struct
from warptune.tasks.core.errors import SpecError, describe_exception
from warptune.tasks.spec.dataset.base import Dataset, size_of
from warptune.tasks.spec.operation import Operation, Out

_OVERLAP_WORK = 1_000_000  # for NumPy's exact test, which can take exponential time


def as_given(operation: Operation, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Arguments as the spec's functions get them."""
    return as_tensors(arguments) if operation.arrays == "torch" else arguments


def results_as_numpy(where: str, results: object) -> object:
    if not isinstance(results, Mapping):
        return results
    return {name: from_tensor(f"{where}: {name!r}", value) for name, value in results.items()}


def reference_arguments(dataset: Dataset) -> dict[str, Any]:
    """The arguments as a reference gets them, with zeros for the outputs."""
    views = {name: layout.on(dataset.buffers[layout.buffer]) for name, layout in dataset.layouts.items()}
    return {
        name: np.zeros(value.shape, value.dtype) if isinstance(value, Out) else value
        for name, value in {**dataset.arguments, **views}.items()
    }


def as_dataset(where: str, given: Mapping[str, Any], keep_strides: bool) -> Dataset:
    """Checks what a spec gave as arguments, and brings it into a dataset's form. `where` precedes a faulty name."""
    arguments: dict[str, Any] = {}
    kept: dict[str, Array] = {}
    others: dict[str, Array] = {}
    for name, value in given.items():
        is_output = isinstance(value, Out) and value.dtype is ...
        source = value.shape if is_output else value
        array = from_tensor(f"{where} {name!r}", source)
        if isinstance(array, np.ndarray):
            (kept if keep_strides or is_tensor(source) else others)[name] = np.asarray(array)
            array = Out(array.shape, array.dtype) if is_output else array
        arguments[name] = _argument(f"{where} {name!r}", array if is_tensor(source) or name in kept | others else value)
    # A dense wt.Out is in C order, so one in Fortran order counts as strided.
    outputs = {name: one for name, one in (kept | others).items() if isinstance(arguments[name], Out)}
    transposed = [name for name, one in outputs.items() if np.isfortran(one)]
    buffers, layouts = into_buffers(kept, transposed)
    for name, layout in layouts.items():
        if isinstance(arguments[name], Out):
            _require_own_elements(f"{where} {name!r}", name, kept)
            layout.raw().on(buffers[layout.buffer])[...] = np.zeros((), layout.raw().dtype)
    copied = []
    for number, (name, array) in enumerate(others.items()):
        if not array.flags.forc or name in transposed:
            arguments[name] = arguments[name] if isinstance(arguments[name], Out) else np.ascontiguousarray(array)
            copied.append(f"{name} is a strided view, and was repacked in C order")
        elif shared := [other for other in list(others)[:number] if _overlap(array, others[other])]:
            copied.append(f"{name} shares memory with {shared[0]}, and was given its own")
    return Dataset(arguments, layouts=layouts, copied=tuple(copied)).with_buffers(buffers)


def from_tensor(where: str, value: object) -> Any:
    try:
        return as_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpecError(
            f"{where} is a tensor that no kernel can take ({describe_exception(error)}). Give a dense one of numbers."
        ) from None


def _require_own_elements(where: str, name: str, arrays: Mapping[str, Array]) -> None:
    array = arrays[name]
    shared = [repr(other) for other in arrays if other != name and _overlap(array, arrays[other])]
    shared += ["itself" for size, stride in zip(array.shape, array.strides, strict=True) if size > 1 and not stride]
    if shared:
        raise SpecError(
            f"{where} is a wt.Out that overlaps {shared[0]}, so it cannot be poisoned. "
            "Give the view without wt.Out, as an argument that is updated in place."
        )


def _overlap(first: Array, second: Array) -> bool:
    with contextlib.suppress(np.exceptions.TooHardError):
        return bool(np.shares_memory(first, second, _OVERLAP_WORK))  # type: ignore[arg-type]
    return False


def _argument(where: str, value: object) -> Any:
    if value is None:
        return None
    if isinstance(value, Out):
        try:
            dtype = as_dtype(value.dtype)
            value = Out((*np.broadcast_shapes(value.shape), *dtype.shape), dtype.base)
        except (TypeError, ValueError) as error:
            raise SpecError(
                f"{where}: wt.Out takes a shape of whole numbers and a NumPy dtype, or one array ({error})."
            ) from None
        if size_of(value) > sys.maxsize:  # NumPy would raise a ValueError
            raise MemoryError(f"{where} alone takes {size_of(value):.3g} bytes")
    elif isinstance(value, np.ndarray):
        value = np.asarray(value)
    elif is_struct(value):
        _require_aligned(where, value.dtype)
        value = value.copy()  # it may be a view of an array
    elif not is_number(value):
        example = "np.float32(x)" if isinstance(value, float) else "np.int32(n)"
        raise SpecError(
            f"{where} is a Python {type(value).__name__}. Give a NumPy array, a tensor, wt.Out(shape, dtype), None, "
            f"one record of a structured dtype, or a sized scalar such as {example}."
        )
    if value.dtype.hasobject or not value.dtype.isnative:
        raise SpecError(f"{where} has the dtype {value.dtype}, which no kernel can take. Convert it with astype.")
    return value


def _require_aligned(where: str, dtype: np.dtype[Any]) -> None:
    """Raises SpecError if a compiler would put a struct's fields elsewhere than NumPy does."""
    for member, offset, *_ in (dtype.fields or {}).values():
        if offset % alignment_of(member) or dtype.itemsize % alignment_of(member):
            raise SpecError(f"{where} is a struct without C's padding. Make its dtype with np.dtype(..., align=True).")
        _require_aligned(where, member.base)
