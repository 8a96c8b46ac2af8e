"""Runs an operation's own `check`, and finds out where a check could not tell right from wrong."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from warptune.tasks.arrays.layouts import Array
from warptune.tasks.arrays.tensors import as_numpy
from warptune.tasks.core.dtypes import limits_of, number_kind
from warptune.tasks.core.errors import SpecError, describe_exception
from warptune.tasks.core.values import Values
from warptune.tasks.spec.dataset.arguments import as_given
from warptune.tasks.spec.dataset.base import Dataset
from warptune.tasks.spec.operation import Operation, Out
from warptune.tasks.spec.scales import chunks
from warptune.tasks.spec.tolerance import as_reals, fields_of, is_float, would_pass


def floats_in(array: Array) -> Iterator[Array]:
    """Views of its real floats: the array, or a struct's fields, with a last axis for a complex number's parts."""
    for _, one in fields_of(array):
        if number_kind(one.dtype) in "fc":
            yield one[..., None].view(limits_of(one.dtype).dtype)


def _count_finite(reals: Array) -> int:
    with np.errstate(invalid="ignore"):
        return sum(int(np.count_nonzero(np.isfinite(part))) for part in chunks(as_reals(reals)))


def non_finite_fault(name: str, result: Array, expected: Array, overflowed: bool, dataset: Dataset) -> str:
    """Why a reference's result cannot tell right from wrong; empty if it can. `overflowed`: NumPy saw it do so."""
    for (path, field_), (_, raw) in zip(fields_of(expected, name), fields_of(result), strict=False):
        if number_kind(field_.dtype) not in "fc" or not field_.size:
            continue
        reals, limits = as_reals(field_), limits_of(field_.dtype)
        finite, overflows = _count_finite(reals), f"the reference for {path} overflows {field_.dtype}"
        if finite < reals.size or reals.itemsize == 1:  # 4 and 6 bits saturate
            with np.errstate(all="ignore"):
                infinity, nan = np.array([np.inf, np.nan]).astype(reals.dtype)
                has_infinity, has_nan = np.isinf(infinity), np.isnan(nan)
                largest = np.longdouble(limits.max) * (1 if has_nan else 1 + float(limits.eps))
                sizes = (np.abs(part.astype(np.longdouble)) for part in chunks(as_reals(raw)))
                is_beyond = any(((size > largest) & (size < np.inf)).any() for size in sizes)
                if (is_beyond and (finite < reals.size or not has_nan)) or (overflowed and np.isinf(reals).any()):
                    return overflows
            if finite < reals.size and not np.isfinite(field_).any():
                return f"the reference for {path} has no finite value"
            inputs = (one for a in dataset.arguments.values() if isinstance(a, np.ndarray) for one in floats_in(a))
            may_be_overflow = finite < reals.size and raw.dtype == field_.dtype and not has_infinity
            if may_be_overflow and all(_count_finite(one) == one.size for one in inputs):
                return overflows  # such a type overflows to NaN
    return ""


def weak_spots_of(operation: Operation, g: Values, dataset: Dataset) -> Iterator[str]:
    def passes(name: str, got: Array) -> bool:
        if operation.check is None:
            return would_pass(got, dataset.expected[name], dataset.tolerances[name])
        with np.errstate(all="ignore"):
            return not custom_verdict(
                operation, g, {**dataset.arguments, **dataset.expected, name: got}, dataset.expected
            )

    for name, expected in dataset.expected.items():
        # A poison fails the comparison by design, unless it is an integer's and `atol` is large.
        may_pass = operation.check or not isinstance(dataset.arguments[name], Out) or not is_float(expected.dtype)
        if expected.size and may_pass and passes(name, dataset.initial(name)):
            yield f"a kernel that leaves {name} untouched would pass the check"
        elif expected.size and passes(
            name, np.zeros(expected.shape, expected.dtype, "F" if np.isfortran(expected) else "C")
        ):
            yield f"a kernel that fills {name} with zeros would pass the check"


def custom_verdict(operation: Operation, g: Values, after: Mapping[str, Any], expected: Mapping[str, Array]) -> str:
    """Why the operation's own `check` rejects a result; empty if it accepts it."""
    assert operation.check is not None
    try:
        verdict = as_numpy(operation.check(g, as_given(operation, after), as_given(operation, expected)))
        if isinstance(verdict, str):
            return verdict and f"check failed: {verdict}"
        return "" if verdict is None or np.all(np.asarray(verdict)) else "check failed: it returned False"
    except (Exception, SystemExit) as error:  # poisoned outputs make honest checks raise
        return f"check failed: {describe_exception(error)}"


def require_working_check(operation: Operation, g: Values, dataset: Dataset) -> None:
    """Raises SpecError unless `check` accepts the reference's own results, and rejects a kernel that does nothing."""
    if operation.check is None:
        return
    before = {name: dataset.initial(name) for name in dataset.arguments}
    if verdict := custom_verdict(operation, g, {**before, **dataset.expected}, dataset.expected):
        raise SpecError(
            f"{operation.name}: check(g, a, expected) rejects the reference's own results for {g!r} ({verdict})."
        )
    unchanged = all(before[name].tobytes() == array.tobytes() for name, array in dataset.expected.items())
    if not unchanged and not custom_verdict(operation, g, before, dataset.expected):
        raise SpecError(
            f"{operation.name}: check accepts a kernel that does nothing, for {g!r}. Make it return False or "
            "raise for a wrong result; unwritten floats are NaN."
        )
