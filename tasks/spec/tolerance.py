"""What counts as the right result, and how far from it another one is."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from warptune.tasks.arrays.layouts import Array, Bytes
from warptune.tasks.core.dtypes import is_bfloat16, limits_of, number_kind
from warptune.tasks.spec.scales import CHUNK, Scales, chunks, rounding_scale

Shifts = npt.NDArray[np.uint16]
# The reference's results for slightly different inputs, each with the relative size of that difference.
Perturbed = Callable[[], Sequence[tuple[Array, float]]]

# By bytes per real number. float32's is about five times the rounding error of a plain sum of 500,000 products,
# and a third of what one missing term does to it. float16's is two roundings.
_DEFAULT_TOLERANCE = {2: 2e-3, 4: 5e-4, 8: 1e-10, 16: 1e-13}
_BFLOAT16_TOLERANCE = 1.6e-2  # two roundings too
_COARSE_TOLERANCE = {0.5: 0.375, 1.0: 0.0}  # by eps, where one step would let nearly anything pass
_UPDATE_SLACK = 4
_FEWEST_ROUNDINGS = 32
_SAMPLED = 1 << 22  # elements


@dataclass(frozen=True, slots=True, eq=False)
class Tolerance:
    """An element passes if `abs(got - expected) <= atol * 2**shift + rtol * abs(expected)`."""

    rtol: float = 0.0
    atol: float = 0.0
    shifts: Shifts | None = None  # one for each of `as_reals(expected)`; None if all are 0
    scale: float | None = None  # the magnitude that `atol` was derived from, if it was
    fields: tuple["Tolerance", ...] = ()  # a struct has these instead, one for each of its `fields_of`

    @property
    def nbytes(self) -> int:
        return 0 if self.shifts is None else self.shifts.nbytes


class Accuracy(NamedTuple):
    """The largest `abs(got - expected) / (scale + abs(expected))`."""

    error: float = 0.0
    error_eps: float = 0.0  # the same in epsilons of each output's dtype, so that dtypes can be compared


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether devices compare it as floats. They compare other dtypes as bytes, and leave differences to the host."""
    return number_kind(dtype) in "fc" and limits_of(dtype).dtype.itemsize in (2, 4, 8)


def as_reals(array: Any) -> Any:
    """A NumPy or CuPy array, flat and in the order of its memory, with complex numbers as pairs."""
    flat = array.ravel(order="A")
    return flat.view(limits_of(flat.dtype).dtype) if number_kind(flat.dtype) == "c" else flat


def as_bytes(array: Array) -> Bytes:
    """A contiguous array's memory."""
    return array.ravel(order="A").view(np.uint8)


def fields_of(array: Array, name: str = "") -> Iterator[tuple[str, Array]]:
    """Named views of a struct's innermost fields, without its padding. Any other array is its own only field."""
    if array.dtype.names is None:
        yield name, array
    for field in array.dtype.names or ():
        yield from fields_of(array[field], f"{name}.{field}")


def tolerance_for(
    expected: Array, rtol: float | None, atol: float | None, before: Array | None = None, perturbed: Perturbed = tuple
) -> Tolerance:
    """An output's tolerance, with defaults for a missing `rtol` or `atol`. An in-place one starts as `before`."""
    if expected.dtype.names is not None:

        def of_field(field: str) -> tuple[Tolerance, ...]:
            start = None if before is None else before[field]
            own = tolerance_for(
                expected[field], rtol, atol, start, lambda: [(one[field], step) for one, step in perturbed()]
            )
            return own.fields if expected[field].dtype.names is not None else (own,)

        return Tolerance(fields=tuple(own for field in expected.dtype.names for own in of_field(field)))
    if number_kind(expected.dtype) not in "fc":
        return Tolerance(0.0, atol or 0.0)  # an rtol is meant for the floats: it must not excuse a wrong index
    if rtol is not None and (atol is not None or not rtol):
        return Tolerance(rtol, atol or 0.0)  # the scales take seconds for a gigabyte
    reals = as_reals(expected)
    shape = (*(expected.shape[::-1] if np.isfortran(expected) else expected.shape), reals.size // (expected.size or 1))
    scales, share = Scales(reals, shape), rtol
    if rtol is None:
        rtol = _default_rtol(reals, scales, None if before is None else as_reals(before))
        share = min(rtol, _BFLOAT16_TOLERANCE)  # FP8's steps are coarse, but its sums are made in a wider type
    if atol is not None or not share:
        return Tolerance(rtol, atol or 0.0)
    local, shifts = scales.of_elements(share), None
    lowest = scales.overall
    if local is not None:
        _allow_for_cancellation(local, reals, scales.overall, share, perturbed())
        lowest = float(local.min())
        shifts = np.rint(local - lowest).astype(np.uint16)
    atol = share * _power(lowest)
    if atol < (step := max(float(limits_of(reals.dtype).smallest_subnormal), 5e-324)):
        if shifts is not None:
            shifts -= np.minimum(shifts, round(math.log2(step) - math.log2(share) - lowest))
        atol = step
    return Tolerance(rtol, atol, shifts if shifts is not None and shifts.any() else None, atol / share)


def mismatched(got: Array, expected: Array, rtol: float, atol: float, shifts: Shifts | None = None) -> Array:
    """Which elements are wrong. NaN matches only NaN, and an infinity only itself."""
    kind = number_kind(got.dtype)
    with np.errstate(all="ignore"):
        differs: Array = got != expected
        if kind == "i" and rtol:
            differs = _distance(got, expected) > atol + rtol * np.abs(_wide(expected))
        elif kind == "i" and atol:
            return _distance(got, expected) > math.floor(min(atol, 2**64 - 1))
        if kind != "f":
            return differs
        wide_got, wide = _wide(got), _wide(expected)
        allowed = _shifted(wide, atol, shifts) + rtol * np.abs(wide)
        close = np.isfinite(wide) & (np.abs(wide_got - wide) <= allowed)
    differs &= ~(close | (np.isnan(wide_got) & np.isnan(wide)))
    return differs


def floats_match(got: Array, expected: Array, rtol: float, atol: float, shifts: Shifts | None = None) -> bool:
    """Whether nothing is `mismatched`: several times faster than that when every element is well inside `atol`."""
    with np.errstate(all="ignore"):
        for part, wanted, own in _together(got, expected, shifts):
            error = part - wanted
            is_near = float(np.abs(error, out=error).max()) <= atol / 2
            if not is_near and mismatched(part, wanted, rtol, atol, own).any():
                return False
    return True


def would_pass(got: Array, expected: Array, tolerance: Tolerance) -> bool:
    """Whether `got` is within the tolerance. Stops at the first chunk with a wrong element."""
    return not any(
        mismatched(part, wanted, own.rtol, own.atol, shifts).any()
        for _, ours, theirs, own in _by_field("", got, expected, tolerance)
        for part, wanted, shifts in _together(as_reals(ours), as_reals(theirs), own.shifts)
    )


def same_bytes(first: Array, second: Array) -> bool:
    """Whether two contiguous arrays of one size hold the same bytes. Needs no temporary of that size."""
    return all(map(np.array_equal, chunks(as_bytes(first)), chunks(as_bytes(second))))


def describe_mismatch(name: str, got: Array, expected: Array, tolerance: Tolerance, poison: Array | None) -> str:
    """The first wrong element and how many there are; empty if there is none."""
    poisons = {} if poison is None else dict(fields_of(poison, name))
    fields = _by_field(name, got, expected, tolerance)
    return next(filter(None, (_describe_field(*field, poisons.get(field[0])) for field in fields)), "")


def accuracy_of(got: Array, expected: Array, tolerance: Tolerance, whole: bool = True) -> Accuracy:
    """The error of the finite floats of an output that has passed its check. Unless `whole`, a large one is sampled."""
    worst = Accuracy()
    for _, ours, theirs, own in _by_field("", got, expected, tolerance):
        if number_kind(theirs.dtype) not in "fc":
            continue
        error, scale, reals = 0.0, own.scale, as_reals(theirs)
        step = 1 if whole else 1 + reals.size // _SAMPLED
        for part, wanted, shifts in islice(_together(as_reals(ours), reals, own.shifts), 0, None, step):
            if same_bytes(part, wanted):
                continue
            if scale is None:
                scale = _power(Scales(reals[::step]).typical) or 1.0
            with np.errstate(all="ignore"):
                wide = _wide(wanted)
                errors = np.abs(_wide(part) - wide) / (_shifted(wide, scale, shifts) + np.abs(wide))
            error = max(error, float(errors.max(where=np.isfinite(errors), initial=0)))
        worst = worse(worst, Accuracy(error, error / float(limits_of(reals.dtype).eps)))
    return worst


def worse(first: Accuracy, second: Accuracy) -> Accuracy:
    return Accuracy(*map(max, first, second))


def poison_for(expected: Array) -> Array:
    """An array in which no element would pass for `expected`'s."""
    poison = np.empty_like(expected)
    if expected.dtype.names is not None or not is_float(expected.dtype):
        np.bitwise_xor(as_bytes(expected), 0xA5, out=as_bytes(poison))
    for (_, ours), (_, theirs) in zip(fields_of(poison), fields_of(expected), strict=True):
        kind = number_kind(theirs.dtype)
        if kind == "b":
            np.logical_not(theirs, out=ours)
        elif kind in "fc":
            real = limits_of(theirs.dtype).dtype
            _poison_floats(ours[..., None].view(real), theirs[..., None].view(real))
    return poison


def _poison_floats(poison: Array, expected: Array) -> None:
    nan = np.array([np.nan]).astype(poison.dtype)
    if poison.itemsize == 16 and limits_of(poison.dtype).nmant == 63:
        as_bytes(nan)[10:] = 0  # x87's unused bytes: a poison must be the same every time
    if np.isnan(nan[0]):
        poison[...] = nan
        poison[np.isnan(expected)] = np.zeros(1, f"V{poison.itemsize}").view(poison.dtype)
    else:  # 4 and 6 bits leave no room for NaN
        poison[...] = np.where(_wide(expected) < 0, 1, -1) * float(limits_of(poison.dtype).max)


def _default_rtol(reals: Array, scales: Scales, before: Array | None) -> float:
    eps = float(limits_of(reals.dtype).eps)
    if reals.itemsize == 1:
        return _COARSE_TOLERANCE.get(eps, eps)  # the next value, to which a near tie may round
    rtol = _BFLOAT16_TOLERANCE if is_bfloat16(reals.dtype) else _DEFAULT_TOLERANCE[reals.itemsize]
    if before is None or scales.typical == -math.inf or rtol <= _FEWEST_ROUNDINGS * eps:
        return rtol
    # Or a small update, as in `w -= 1e-4 * gradient`, would pass without being made.
    with np.errstate(all="ignore"):
        share = _power(Scales(reals, minus=before).typical - scales.typical)
    return min(rtol, max(_UPDATE_SLACK * rtol * share, _FEWEST_ROUNDINGS * eps))


def _allow_for_cancellation(
    scales: Array, reals: Array, overall: float, rtol: float, perturbed: Sequence[tuple[Array, float]]
) -> None:
    """Raises the scales of small elements that are differences of large terms, as in the FFT of a pure tone.

    Only their sensitivity to the inputs tells those from the small values beside a mask.
    """
    unknown = min(overall, 0) + rounding_scale(reals.dtype, _FEWEST_ROUNDINGS, rtol)
    others = [(as_reals(one), step) for one, step in perturbed]
    for start in range(0, reals.size, CHUNK):
        part = slice(start, start + CHUNK)
        with np.errstate(all="ignore"):
            own, wide = scales[part], _wide(reals[part])
            terms = np.zeros_like(wide)
            for other, step in others:
                terms = np.fmax(terms, np.abs(_wide(other[part]) - wide) / step)
            cancels = terms > 2 * (np.abs(wide) + np.exp2(own.astype(wide.dtype)))
            needed = np.where(cancels, np.minimum(np.log2(terms) + 2, overall + 2), np.where(terms, -np.inf, unknown))
        np.maximum(own, needed, out=own, casting="same_kind")


def _describe_field(name: str, got: Array, expected: Array, tolerance: Tolerance, poison: Array | None) -> str:
    wrong = np.empty(as_reals(got).size, bool)
    parts = _together(as_reals(got), as_reals(expected), tolerance.shifts)
    for marks, (part, right, shifts) in zip(chunks(wrong), parts, strict=True):
        marks[:] = mismatched(part, right, tolerance.rtol, tolerance.atol, shifts)
    if wrong.size > got.size:
        wrong = wrong[::2] | wrong[1::2]
    if not wrong.any():
        return ""
    index = np.unravel_index(int(wrong.argmax()), got.shape, order="F" if np.isfortran(got) else "C")
    place = f"{name}[{', '.join(map(str, index))}]"
    count = f"{int(wrong.sum()):,} of {wrong.size:,} elements"
    if poison is not None and got[(*index, None)].tobytes() == poison[(*index, None)].tobytes():
        return f"{name} is not all written: {place} is untouched; {count} are wrong"
    return f"{name} differs from the reference: {place} is {got[index]!s}, not {expected[index]!s}; {count} are wrong"


def _by_field(
    name: str, got: Array, expected: Array, whole: Tolerance
) -> Iterator[tuple[str, Array, Array, Tolerance]]:
    tolerances = (whole,) if expected.dtype.names is None else whole.fields
    for (path, ours), (_, theirs), own in zip(fields_of(got, name), fields_of(expected), tolerances, strict=True):
        yield path, ours, theirs, own


def _together(got: Array, expected: Array, shifts: Shifts | None) -> Iterator[tuple[Array, Array, Shifts | None]]:
    for start in range(0, got.size, CHUNK):
        part = slice(start, start + CHUNK)
        yield got[part], expected[part], None if shifts is None else shifts[part]


def _wide(values: Array) -> Array:
    return values.astype(np.longdouble if values.itemsize > 8 else np.float64)


def _shifted(like: Array, amount: float, shifts: Shifts | None) -> Any:
    return amount if shifts is None else np.ldexp(like.dtype.type(amount), shifts)


def _distance(first: Array, second: Array) -> Array:
    """The exact distance between integers: float64 would round those beyond 2**53."""
    if first.itemsize < 8:
        first, second = first.astype(np.int64), second.astype(np.int64)
    distance: Array = (np.maximum(first, second) - np.minimum(first, second)).view(np.uint64)
    return distance


def _power(logarithm: float) -> float:
    return math.exp2(min(logarithm, 1023.0))
