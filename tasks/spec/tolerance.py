"""What counts as the right result."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from warptune.tasks.core.dtypes import is_bfloat16, kind_of, limits_of

Array = npt.NDArray[Any]

# By bytes per real number. float32's is about five times the rounding error of a plain sum of 500,000 products,
# and a third of what one missing term does to it. float16's is two roundings.
_DEFAULT_TOLERANCE = {2: 2e-3, 4: 5e-4, 8: 1e-10}
_BFLOAT16_TOLERANCE = 1.6e-2  # two roundings too
_UPDATE_SLACK = 4
_FEWEST_ROUNDINGS = 32
_MASK, _HALF_MASK = 1e9, 1e4  # the usual stand-ins for infinity
_CHUNK = 1 << 16  # elements: temporaries stay in the cache


@dataclass(frozen=True, slots=True)
class Tolerance:
    rtol: float = 0.0
    atol: float = 0.0


def is_float(dtype: np.dtype[Any]) -> bool:
    return kind_of(dtype) in "fc" and dtype.itemsize // (2 if dtype.kind == "c" else 1) in _DEFAULT_TOLERANCE


def as_reals(array: Any) -> Any:
    """A contiguous NumPy or CuPy array, flat, with complex numbers as pairs."""
    flat = array.ravel(order="A")
    return flat.view(f"f{flat.dtype.itemsize // 2}") if flat.dtype.kind == "c" else flat


def tolerance_for(expected: Array, rtol: float | None, atol: float | None, before: Array | None = None) -> Tolerance:
    """`atol` follows the output's RMS, since an element near zero may be the sum of large terms.

    `before` is what an in-place argument starts with.
    """
    if not is_float(expected.dtype):
        # An rtol is meant for the floats: it must not excuse a wrong index beside them.
        return Tolerance(0.0 if expected.dtype.kind in "biu" else rtol or 0.0, atol or 0.0)
    if rtol is not None and (atol is not None or not rtol):
        return Tolerance(rtol, atol or 0.0)  # the RMS takes seconds for a gigabyte
    reals = as_reals(expected)
    limits, scale = limits_of(reals.dtype), _rms(reals)
    if rtol is None:
        rtol = _BFLOAT16_TOLERANCE if is_bfloat16(reals.dtype) else _DEFAULT_TOLERANCE[reals.itemsize]
        if before is not None and scale:
            # Or a small update, as in `w -= 1e-4 * gradient`, would pass without being made.
            share = _rms_of_change(as_reals(before), reals) / scale
            rtol = min(rtol, max(_UPDATE_SLACK * rtol * share, _FEWEST_ROUNDINGS * float(limits.eps)))
    if atol is None:
        atol = rtol and max(rtol * scale, float(limits.smallest_subnormal))
    return Tolerance(rtol, atol)


def mismatched(got: Array, expected: Array, rtol: float, atol: float) -> npt.NDArray[np.bool_]:
    """Which elements are wrong. NaN matches only NaN, and an infinity only itself."""
    kind = kind_of(got.dtype)
    with np.errstate(all="ignore"):
        differs: npt.NDArray[np.bool_] = got != expected
        if kind not in "fiu" or (kind != "f" and not (rtol or atol)):
            return differs
        wide_got, wide = got.astype(np.float64), expected.astype(np.float64)
        close = np.isfinite(wide) & (np.abs(wide_got - wide) <= atol + rtol * np.abs(wide))
    differs &= ~(close | (np.isnan(wide_got) & np.isnan(wide)))
    return differs


def floats_match(got: Array, expected: Array, rtol: float, atol: float) -> bool:
    """`not mismatched(...).any()`, several times faster when every element is well inside `atol`."""
    with np.errstate(all="ignore"):
        for start in range(0, got.size, _CHUNK):
            part, wanted = got[start : start + _CHUNK], expected[start : start + _CHUNK]
            error = part - wanted
            if not float(np.abs(error, out=error).max()) <= atol / 2 and mismatched(part, wanted, rtol, atol).any():
                return False
    return True


def same_bytes(first: Array, second: Array) -> bool:
    """Of two contiguous arrays of one size, with no temporary of that size."""
    return all(map(np.array_equal, _chunks(as_bytes(first)), _chunks(as_bytes(second))))


def describe_mismatch(name: str, got: Array, expected: Array, tolerance: Tolerance, poison: Array | None) -> str:
    """The first wrong element and how many there are; empty if there is none."""
    wrong = np.empty(as_reals(got).size, bool)
    for marks, part, right in zip(*map(_chunks, (wrong, as_reals(got), as_reals(expected))), strict=True):
        marks[:] = mismatched(part, right, tolerance.rtol, tolerance.atol)
    if got.dtype.kind == "c":
        wrong = wrong[::2] | wrong[1::2]
    if not wrong.any():
        return ""
    first = int(wrong.argmax())
    value, wanted = got.ravel(order="A")[first : first + 1], expected.ravel(order="A")[first]
    index = np.unravel_index(first, got.shape, order="C" if got.flags.c_contiguous else "F")
    place = f"{name}[{', '.join(map(str, index))}]"
    count = f"{int(wrong.sum()):,} of {wrong.size:,} elements"
    if poison is not None and value.tobytes() == poison.ravel(order="A")[first : first + 1].tobytes():
        return f"{name} is not all written: {place} is untouched; {count} are wrong"
    return f"{name} differs from the reference: {place} is {value[0]!s}, not {wanted!s}; {count} are wrong"


def poison_for(expected: Array) -> Array:
    """An array in which no element would pass for `expected`'s."""
    poison = np.empty_like(expected)
    if is_float(expected.dtype):
        reals = as_reals(poison)
        reals.fill(np.nan)
        reals[np.isnan(as_reals(expected))] = 0
    elif expected.dtype.kind == "b":
        np.logical_not(expected, out=poison)
    else:
        np.bitwise_xor(as_bytes(expected), 0xA5, out=as_bytes(poison))
    return poison


def as_bytes(array: Array) -> npt.NDArray[np.uint8]:
    """A contiguous array's memory."""
    return array.ravel(order="A").view(np.uint8)


def _rms(values: Array) -> float:
    """Of the finite values. A huge peak is left out: a mask such as -1e9 would excuse anything in the rest."""
    mask = float(values.dtype.type(_HALF_MASK)) if values.itemsize == 2 else _MASK  # bfloat16 rounds it down
    with np.errstate(invalid="ignore"):  # a signalling NaN
        peaks = (float(part.max(where=np.isfinite(part), initial=0)) for part in map(np.abs, _chunks(values)))
        peak = max(peaks, default=0)
        limit = peak if peak >= mask else np.inf
        magnitudes = (np.abs(part, dtype=np.float64) for part in _chunks(values))
        return _root_mean_square(part[part < limit] for part in magnitudes)


def _rms_of_change(before: Array, after: Array) -> float:
    """Over the elements that change."""
    pairs = zip(_chunks(before), _chunks(after), strict=True)
    with np.errstate(all="ignore"):
        changes = (np.abs(new.astype(np.float64) - old) for old, new in pairs)
        return _root_mean_square(part[(part > 0) & (part < np.inf)] for part in changes)


def _chunks(values: Array) -> Iterator[Array]:
    return (values[start : start + _CHUNK] for start in range(0, values.size, _CHUNK))


def _root_mean_square(magnitudes: Iterable[Array]) -> float:
    total, count = np.longdouble(0), 0
    for part in magnitudes:
        count += part.size
        if part.size and (scale := part.max()) > 0:
            total += np.longdouble(scale) ** 2 * np.square(part / scale).sum()
    return float(np.sqrt(total / count)) if count else 0.0
