"""Calls a spec's `arguments` and `reference` on the host, within its memory."""

import itertools
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from warptune.tasks.arrays.tensors import is_tensor, load_torch, seeded_torch
from warptune.tasks.core.dtypes import is_array
from warptune.tasks.core.errors import SpecError, call_spec
from warptune.tasks.core.host import usable_memory_bytes
from warptune.tasks.core.values import Values
from warptune.tasks.spec.dataset.arguments import as_dataset, as_given, reference_arguments, results_as_numpy
from warptune.tasks.spec.dataset.base import RECHECK_SEED, Dataset
from warptune.tasks.spec.dataset.expected import with_results
from warptune.tasks.spec.operation import Operation, Out


def make_dataset(
    operation: Operation, g: Values, seed: int, with_reference: bool = True, room: float = math.inf
) -> Dataset:
    """Makes a geometry's dataset. Raises MemoryError as soon as its footprint is known to pass `room`."""
    dataset = _make(operation, g, "", operation.arguments, seed, with_reference, room)
    further = []
    for number, function in enumerate(operation.check_arguments if seed == RECHECK_SEED else ()):
        further.append(_make(operation, g, f"check_arguments[{number}]", function, seed, with_reference, room))
        _require_alike(operation, dataset, further[-1])
    return replace(dataset, further=tuple(further))


def _make(
    operation: Operation, g: Values, maker: str, function: Any, seed: int, with_reference: bool, room: float
) -> Dataset:
    where = f"{operation.name}: {maker or 'arguments'}"
    started = time.perf_counter()
    if operation.arrays == "torch":
        load_torch()
    with seeded_torch(seed):
        given = call_spec(where, function, g, np.random.default_rng(seed))
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise SpecError(
            f"{where} must return a dict from names to values, in call order, not a {type(given).__name__}."
        )
    for name, value in given.items():
        if is_tensor(tensor := value.shape if isinstance(value, Out) else value) and not tensor.is_cpu:
            raise SpecError(f"{where} makes {name!r} on {tensor.device}. Make it on the CPU: each rank gets a copy.")
    dataset = as_dataset(f"{operation.name}: argument", given, operation.keep_strides)
    del given
    for name, layout in dataset.layouts.items() if operation.arrays == "torch" else ():
        if any(stride < 0 or stride % layout.dtype.itemsize for stride in layout.strides):
            raise SpecError(f"{where} gives {name!r} strides of {layout.strides} bytes, which no tensor can have.")
    dataset = replace(dataset, maker=maker, making_s=time.perf_counter() - started)
    _require_room(dataset, room)
    return with_host_results(operation, g, dataset, room) if with_reference else dataset


def with_host_results(operation: Operation, g: Values, dataset: Dataset, room: float) -> Dataset:
    """`dataset` with what the operation's `reference` expects."""
    where = f"{operation.name}: reference{dataset.maker and f' on {dataset.maker}'}"
    dataset = with_results(operation, g, dataset, partial(_host_reference, where, operation, g))
    _require_room(dataset, room)  # only now is it known which arguments are updated in place
    return dataset


def _host_reference(where: str, operation: Operation, g: Values, dataset: Dataset) -> object:
    results = call_spec(where, operation.reference, g, as_given(operation, reference_arguments(dataset.copy())))
    return results_as_numpy(where, results)


def _require_alike(operation: Operation, dataset: Dataset, other: Dataset) -> None:
    """Raises SpecError unless two datasets have the same shapes and dtypes: one binary and launch serve both."""

    def outline(one: Dataset) -> list[str]:
        return [
            f"{name}: {'output' if isinstance(value, Out) else 'input'} {getattr(value, 'dtype', None)}"
            + (str(list(value.shape)) if is_array(value) else "")
            + (f" with strides {view.strides} at byte {view.offset}" if (view := one.layouts.get(name)) else "")
            for name, value in one.arguments.items()
        ]

    for ours, theirs in itertools.zip_longest(outline(dataset), outline(other), fillvalue="nothing"):
        if ours != theirs:
            raise SpecError(
                f"{operation.name}: {other.maker} gives ({theirs}) where arguments gives ({ours}). "
                "Give the same names, order, dtypes and shapes, with other values."
            )


def room_for_footprint() -> int:
    """The largest footprint that fits. A run needs 2.7 times one: two datasets in Ray, and their makers' copies."""
    return usable_memory_bytes() // 4


def _require_room(dataset: Dataset, room: float) -> None:
    if dataset.footprint > room:
        raise MemoryError(
            f"with the copies for checking it needs {dataset.footprint / 1e9:.3g} GB or more, "
            f"and one geometry may take {room / 1e9:.3g} GB of this machine's"
        )
