"""Turns what a reference returns into expected results and their tolerances."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import Array
from warptune.tasks.core.dtypes import limits_of, number_kind
from warptune.tasks.core.errors import SpecError, suggest
from warptune.tasks.core.values import Values
from warptune.tasks.spec.dataset.base import Dataset
from warptune.tasks.spec.dataset.checks import floats_in, non_finite_fault, weak_spots_of
from warptune.tasks.spec.operation import Operation, Out
from warptune.tasks.spec.scales import chunks
from warptune.tasks.spec.tolerance import Tolerance, as_reals, tolerance_for

_PERTURBATIONS = 3

Reference = Callable[["Dataset"], object]  # must leave the dataset as it is


def with_pooled_scales(dataset: Dataset, fetch_other: Callable[[], Dataset]) -> Dataset:
    """`dataset`, with the other's default `atol` for outputs of one or two numbers, where that is larger.

    A single sum may cancel to almost nothing by chance, and then says little of the size of its rounding errors.
    """
    tolerances = dict(dataset.tolerances)
    tiny = [name for name, own in tolerances.items() if own.scale is not None and dataset.expected[name].size <= 2]
    others = fetch_other().tolerances if tiny else {}
    for name in tiny:
        own, other = tolerances[name], others.get(name)
        if other and own.shifts is None and other.atol > own.atol:
            tolerances[name] = replace(own, atol=other.atol, scale=other.scale)
    return replace(dataset, tolerances=tolerances)


def with_results(operation: Operation, g: Values, dataset: Dataset, reference: Reference) -> Dataset:
    """`dataset` with what `reference` returns, or a SpecError if that does not fit the arguments."""
    flags: list[str] = []
    with np.errstate(over="call", call=lambda flag, _: flags.append(flag)):
        results: Any = reference(dataset)
    expected = _all_expected(operation, g, dataset, results)
    doubts = (
        non_finite_fault(name, np.asarray(results[name]), array, bool(flags), dataset)
        for name, array in expected.items()
    )
    fault = "" if operation.allow_non_finite or dataset.maker else next(filter(None, doubts), "")
    del results
    perturbed = cache(partial(_perturbed_results, operation, g, dataset, expected, reference))
    has_floats = any(True for array in expected.values() for _ in floats_in(array))

    def tolerance_of(name: str) -> Tolerance:
        before = None if isinstance(dataset.arguments[name], Out) else dataset.arguments[name]
        if not has_floats and expected[name].dtype.names is None:  # so `rtol` can be meant for nothing else
            return Tolerance(operation.rtol or 0.0, operation.atol or 0.0)
        return tolerance_for(
            expected[name], operation.rtol, operation.atol, before, lambda: [(one[name], by) for one, by in perturbed()]
        )

    tolerances = {name: Tolerance() if operation.check else tolerance_of(name) for name in expected}
    dataset = replace(dataset, expected=expected, tolerances=tolerances, reference_fault=fault)
    return dataset if dataset.maker else replace(dataset, weak_spots=tuple(weak_spots_of(operation, g, dataset)))


def _perturbed_results(
    operation: Operation, g: Values, dataset: Dataset, expected: Mapping[str, Array], reference: Reference
) -> list[tuple[dict[str, Array], float]]:
    """The results for inputs that differ by a few roundings, each with the relative size of that difference."""
    inputs = [value for value in dataset.arguments.values() if isinstance(value, np.ndarray)]
    floats = [one for array in (*inputs, *expected.values()) for one in floats_in(array)]
    step, rng = min(0.25, 8 * max(float(limits_of(one.dtype).eps) for one in floats)), np.random.default_rng(0)

    # Whole numbers may be flags or indices, which the reference tests for equality. They move only if nothing else can.
    parts = (part for array in inputs for one in floats_in(array) for part in chunks(as_reals(one)))
    has_fractions = any((part != np.rint(part)).any() for part in parts)

    def perturbed() -> Dataset:
        own = dataset.copy()
        for reals in (part for one in own.arguments.values() if isinstance(one, np.ndarray) for part in floats_in(one)):
            wide = reals.astype(np.float32) if reals.itemsize < 4 else reals
            moved = (wide + wide * (step * (2 * rng.random(wide.shape, np.float32) - 1))).astype(reals.dtype)
            is_data = wide != np.rint(wide) if has_fractions else np.abs(wide) > 1
            np.copyto(reals, moved, where=is_data & np.isfinite(moved))
        return own

    try:
        with np.errstate(all="ignore"):
            found = [_all_expected(operation, g, dataset, reference(perturbed())) for _ in range(_PERTURBATIONS)]
    except SpecError:  # it may insist on inputs that are, say, exactly symmetric
        return []
    return [(one, step) for one in found if one.keys() == expected.keys()]


def _all_expected(operation: Operation, g: Values, dataset: Dataset, results: object) -> dict[str, Array]:
    where = f"{operation.name}: the reference for {g!r}"
    arrays = {name: dataset.arguments[name] for name in dataset.arrays}
    if not isinstance(results, Mapping) or not results:
        raise SpecError(f"{where} must return a dict from the names of the outputs to their values.")
    for name in results:
        if name not in arrays:
            raise SpecError(f"{where} returns {name!r}, which is no array argument. {suggest(str(name), arrays)}")
    for name, value in arrays.items():
        if isinstance(value, Out) and name not in results:
            raise SpecError(f"{where} does not return the output {name!r}. Add it, so that it can be checked.")
    return {name: _expected(where, name, results[name], arrays[name]) for name in results}


def _expected(where: str, name: str, result: object, argument: Any) -> Array:
    try:
        array = np.asarray(result)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpecError(f"{where} gives {name!r} a value that is no NumPy array ({error}).") from None
    shape = tuple(argument.shape)
    if array.shape != shape and not (array.size == 1 and np.prod(shape) == 1):
        raise SpecError(f"{where} gives {name!r} the shape {array.shape}, but the argument has the shape {shape}.")
    fortran = isinstance(argument, np.ndarray) and np.isfortran(argument)
    kinds = number_kind(array.dtype) + number_kind(argument.dtype)
    whole = kinds[1] in "bi"
    if (
        array.dtype == argument.dtype
        or whole
        or kinds in ("ff", "if", "cc")
        or np.can_cast(array.dtype, argument.dtype, "same_kind")
    ):
        with np.errstate(all="ignore"):
            try:
                cast = array.reshape(shape).astype(argument.dtype, order="F" if fortran else "C")
            except (TypeError, ValueError):
                cast = None
        if cast is not None and (not whole or array.dtype == cast.dtype or np.array_equal(cast, array.reshape(shape))):
            return cast
    raise SpecError(f"{where} gives {name!r} {array.dtype} values that its dtype, {argument.dtype}, cannot hold.")
